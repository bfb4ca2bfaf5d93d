"""Groups the ranks by their stacks, and describes each group."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launch_safe.protocol import shm
from launch_safe.protocol.attempt import ProcessState, RankStatus
from launch_safe.protocol.shm import Phase
from launch_safe.util import stacks
from launch_safe.util.messages import listed
from launch_safe.util.stacks import Frame

_MOST_GROUPS, _INNER_FRAMES = 4, 6
_COMM = re.compile("/torch/distributed/|/deepspeed/comm/")
# What one rank is, and what several are.
_STATES = {
    ProcessState.UNREACHABLE: ("is on a node that is silent", "are on a node that is silent"),
    ProcessState.SUSPENDED: ("is a stopped process (SIGSTOP)", "are stopped processes (SIGSTOP)"),
    ProcessState.EXITED: ("has exited", "have exited"),
    ProcessState.RUNNING: ("gives no stack: a disk or driver may hold it", "give no stack"),
}


@dataclass
class StackGroup:
    state: ProcessState
    frames: list[Frame]
    members: list[RankStatus]
    is_ahead: bool = False  # it has entered a collective that another group has not

    @property
    def phase(self) -> Phase:
        return self.members[0].phase

    @property
    def is_running(self) -> bool:
        return self.state == ProcessState.RUNNING

    @property
    def is_stalled(self) -> bool:
        return self.is_running and self.members[0].stalled

    @property
    def in_collective(self) -> bool:
        return self.is_ahead or self.is_stalled or stacks.in_collective(self.frames)

    @property
    def waits(self) -> bool:
        return self.in_collective or stacks.may_wait(self.frames)

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for other ranks beyond doubt, so that it cannot be doing slow work."""
        if self.is_stalled or stacks.in_collective(self.frames):
            return not stacks.waits_for_disk(self.frames)
        return stacks.may_wait(self.frames) and (self.is_ahead or self.phase == Phase.TRAINING)

    @property
    def is_importing(self) -> bool:
        """Whether it is at its first imports, which a cold file system can drag out for minutes."""
        joined = any(each.collectives or each.call for each in self.members)
        return not joined and any("importlib" in frame.file for frame in self.frames)

    @property
    def names(self) -> str:
        hosts = listed(dict.fromkeys(each.host for each in self.members), limit=4)
        numbers = listed(each.rank for each in self.members)
        return f"rank{'s' * (len(self.members) > 1)} {numbers} ({hosts})"

    @property
    def doing(self) -> str:
        several = len(self.members) > 1
        if not self.frames:
            return _STATES[self.state][several]
        if self.is_importing:
            return f"{'are' if several else 'is'} importing"
        if not self.waits:
            return f"{'are' if several else 'is'} in `{self._scripts_function}`"
        when = f" while {self.phase}" if self.phase in shm.LONG_PHASES else ""
        return f"{'wait' if several else 'waits'} {self._wait}{when}"

    @property
    def _scripts_function(self) -> str:
        own = [frame for frame in self.frames if frame.is_scripts and frame.function != "<module>"]
        return (own or _shown(self.frames))[-1].function

    @property
    def _wait(self) -> str:
        frames = self.frames
        if stacks.waits_for_disk(frames):
            return "for a disk to answer"
        if frames[-1].is_ours:
            return "for other ranks"
        if self.is_stalled and not stacks.in_collective(frames):
            return f"for a queued collective in `{_shown(frames)[-1].function}`"
        inner = itertools.takewhile(lambda f: f.is_ours or _COMM.search(f.file), frames[::-1])
        calls = [f.function for f in inner if "wrapper" not in f.function and not f.is_ours]
        name = calls[-1] if calls else _shown(frames)[-1].function
        return f"in `{name.replace('_engine_run_', '')}`"


def _shown(frames: list[Frame]) -> list[Frame]:
    """Keep the script's own frames, the library calls that they make, and the innermost few."""
    theirs = [frame for frame in frames if not frame.is_ours] or frames
    return [
        frame
        for n, frame in enumerate(theirs)
        if frame.is_scripts or theirs[max(n - 1, 0)].is_scripts or n >= len(theirs) - _INNER_FRAMES
    ]


def group_by_stack(
    statuses: Sequence[RankStatus], found: Mapping[int, list[Frame]]
) -> list[StackGroup]:
    """Return the groups, first the one that the others are most likely waiting for."""
    by_key: dict[object, StackGroup] = {}
    live = [each.collectives for each in statuses if not each.has_exited]
    fewest = min(live, default=0)
    for each in sorted(statuses, key=lambda each: each.rank):
        frames = found.get(each.rank, []) if each.is_running else []
        frames = stacks.without_polling(frames)
        ahead = bool(frames) and each.collectives > fewest
        places = ((f.file, f.function, f.is_scripts and f.line) for f in frames)
        key = each.state, ahead, each.stalled, each.phase, *places
        by_key.setdefault(key, StackGroup(each.state, frames, [], ahead)).members.append(each)
    return sorted(by_key.values(), key=lambda g: (g.is_ahead, g.waits, len(g.members)))


def headline(found: Sequence[StackGroup]) -> str:
    parts = [f"{group.names} {group.doing}" for group in found[:_MOST_GROUPS]]
    rest = sum(len(group.members) for group in found[_MOST_GROUPS:])
    return "; ".join(parts + [f"{rest} more elsewhere"] * bool(rest))


def details(found: Sequence[StackGroup]) -> str:
    lines = []
    for group in found[:_MOST_GROUPS]:
        if group.frames:
            lines += [f"{group.names}:", *(f"  {frame}" for frame in _shown(group.frames))]
    return "\n".join(lines)
