"""Puts the ranks' stacks into groups, and the group that the others wait for first."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launch_safe.coordination import stacks
from launch_safe.coordination.stacks import Frame
from launch_safe.launcher.watch import ranks
from launch_safe.launcher.watch.ranks import Sign
from launch_safe.messages import listed

_MOST_GROUPS, _INNER_FRAMES = 4, 6
# What one rank is, and what several are.
_STATES = {
    ranks.IS_SILENT: ("is on a node that is silent", "are on a node that is silent"),
    ranks.IS_STOPPED: ("is a stopped process (SIGSTOP)", "are stopped processes (SIGSTOP)"),
    ranks.HAS_EXITED: ("has exited", "have exited"),
    ranks.RUNS: ("gives no stack: a disk or driver may hold it", "give no stack"),
}


@dataclass
class Group:
    state: str
    frames: list[Frame]
    members: list[Sign]
    is_ahead: bool = False  # it has entered a collective that another group has not

    @property
    def in_collective(self) -> bool:
        return self.is_ahead or bool(self.frames and stacks.in_collective(self.frames[-1].file))

    @property
    def waits(self) -> bool:
        last = self.frames[-1:]
        return self.in_collective or any(stacks.may_wait(f.file, f.function) for f in last)

    @property
    def is_importing(self) -> bool:
        """From a cold network disk, that can take many minutes."""
        joined = any(sign.collectives or sign.call for sign in self.members)
        return not joined and any("importlib" in frame.file for frame in self.frames)

    @property
    def names(self) -> str:
        hosts = listed(dict.fromkeys(sign.host for sign in self.members), limit=4)
        numbers = listed(sign.rank for sign in self.members)
        return f"rank{'s' * (len(self.members) > 1)} {numbers} ({hosts})"

    @property
    def doing(self) -> str:
        several = len(self.members) > 1
        if not self.frames:
            return _STATES[self.state][several]
        if self.is_importing:
            return f"{'are' if several else 'is'} importing"
        if self.waits:
            inner = itertools.takewhile(lambda f: stacks.in_collective(f.file), self.frames[::-1])
            calls = [f.function for f in inner if "wrapper" not in f.function and not f.is_ours]
            if self.frames[-1].is_ours:
                return f"{'wait' if several else 'waits'} for other ranks"
            name = calls[-1] if calls else _shown(self.frames)[-1].function
            return f"{'wait' if several else 'waits'} in `{name.replace('_engine_run_', '')}`"
        own = [frame for frame in self.frames if frame.is_scripts and frame.function != "<module>"]
        return f"{'are' if several else 'is'} in `{(own or _shown(self.frames))[-1].function}`"


def _shown(frames: list[Frame]) -> list[Frame]:
    """The script's own frames, and the innermost few of the libraries'."""
    theirs = [frame for frame in frames if not frame.is_ours] or frames
    return [f for n, f in enumerate(theirs) if f.is_scripts or n >= len(theirs) - _INNER_FRAMES]


def groups(signs: Sequence[Sign], found: Mapping[int, list[Frame]]) -> list[Group]:
    by_key: dict[object, Group] = {}
    live = [sign.collectives for sign in signs if sign.state != ranks.HAS_EXITED]
    fewest = min(live, default=0)
    for sign in sorted(signs, key=lambda sign: sign.rank):
        frames = found.get(sign.rank, []) if sign.state == ranks.RUNS else []
        # A wait of ours polls, so its inner frames differ from moment to moment.
        ours = next(
            (n for n, f in enumerate(frames) if f.is_ours and stacks.in_collective(f.file)), None
        )
        frames = frames if ours is None else frames[: ours + 1]
        ahead = bool(frames) and sign.collectives > fewest
        key = sign.state, ahead, *((f.file, f.function, f.is_scripts and f.line) for f in frames)
        by_key.setdefault(key, Group(sign.state, frames, [], ahead)).members.append(sign)
    return sorted(by_key.values(), key=lambda g: (g.is_ahead, g.waits, len(g.members)))


def headline(found: Sequence[Group]) -> str:
    parts = [f"{group.names} {group.doing}" for group in found[:_MOST_GROUPS]]
    rest = sum(len(group.members) for group in found[_MOST_GROUPS:])
    return "; ".join(parts + [f"{rest} more elsewhere"] * bool(rest))


def details(found: Sequence[Group]) -> str:
    lines = []
    for group in found[:_MOST_GROUPS]:
        if group.frames:
            lines += [f"{group.names}:", *(f"  {frame}" for frame in _shown(group.frames))]
    return "\n".join(lines)
