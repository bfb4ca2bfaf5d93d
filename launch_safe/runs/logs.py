"""Reads a run's output back from the files that its `output` events name."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from launch_safe.protocol import events
from launch_safe.protocol.events import Output
from launch_safe.runs.state_folder import Entry
from launch_safe.util import streams
from launch_safe.util.messages import say

_CHUNK, _HEAD = 1 << 20, 256
_LAST_WORDS = 5.0  # how long a run may still write after its last event
_NOT_KEPT = {
    streams.TERMINAL: "went to a terminal, and was not kept. Next time, add `2>&1 | tee FILE`",
    streams.NOWHERE: f"went to {os.devnull}, and was not kept",
    streams.UNKNOWN: "went where launch-safe could not follow it: to another program, or to an "
    "srun or mpirun on another host. Look where that one's output went",
    "": "is in a file that its record does not name. Look in the job's own log",
}


@dataclass
class Place:
    """Where the output of some attempts went."""

    output: Output
    attempts: list[int] = field(default_factory=list)
    is_overwritten: bool = False  # by a later launch of the run
    is_current: bool = False  # the latest launch writes to it

    @property
    def title(self) -> str:
        first, last = self.attempts[0], self.attempts[-1]
        return f"attempt {first}" if first == last else f"attempts {first} to {last}"


def places_of(entries: Sequence[Entry]) -> list[Place]:
    """List them in the order in which the run has first written to each."""
    launches: list[tuple[list[Output], list[int]]] = []
    for entry in entries:
        if not launches or (isinstance(entry.event, events.Plan) and not entry.event.new_step):
            launches.append(([], []))
        outputs, attempts = launches[-1]
        attempts.append(entry.attempt)
        if isinstance(entry.event, Output):
            outputs.append(entry.event)
    places: list[Place] = []
    known: dict[object, Place] = {}
    for outputs, attempts in launches:
        is_last = attempts is launches[-1][1]
        distinct = {(each.to, each.inode, each.path): each for each in outputs or [Output("", "")]}
        for key, output in distinct.items():
            if key in known and output.appends is False:
                known.pop(key).is_overwritten = True
            if key not in known:
                places.append(known.setdefault(key, Place(output)))
            known[key].attempts += dict.fromkeys(attempts)
            known[key].is_current = is_last
    return places


def _present_name(path: str, inode: int | None) -> str | None:
    """Find a file that a requeue may have renamed to `LOG.1`, `LOG.2` and so on."""

    def names() -> Iterator[str]:
        yield path
        yield from glob.iglob(glob.escape(path) + ".[0-9]*")

    for name in names():
        with contextlib.suppress(OSError, ValueError), open(name, "rb", opener=_at_once) as file:
            if os.fstat(file.fileno()).st_ino == inode:
                return name
    return None


def _at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # A named pipe may have taken the file's place.


class LogCopier:
    """Copies what is new in the runs' files, as bytes. What is missing, it says on stderr."""

    def __init__(self, target: BinaryIO) -> None:
        self._target = target
        self._copied: dict[tuple[int, int], tuple[int, bytes]] = {}  # each file's size and start
        self._complete: set[Output] = set()
        self._current: tuple[int, int] | None = None
        self._names: dict[Output, str] = {}
        self._said: set[str] = set()
        self._ends_line = True

    @property
    def has_found_any(self) -> bool:
        return bool(self._copied)

    def copy(self, run: str, entries: Sequence[Entry], is_starting: bool = False) -> None:
        """`is_starting`: the latest launch may yet say where its output goes."""
        places = places_of(entries)
        for place in places:
            output, whose = place.output, f"{place.title} of run {run}"
            if not output.path:
                if output.to or not (is_starting and place.is_current):
                    others = (p for p in places if p.output.path and p.attempts == place.attempts)
                    text = _NOT_KEPT.get(output.to, _NOT_KEPT[streams.UNKNOWN])
                    part = "a part of " if any(others) else ""
                    self._note(f"{part}the output of {whose} {text}.", f"{run} {output.to}")
            elif place.is_overwritten:
                self._note(
                    f"the output of {whose} is lost: the next launch has overwritten "
                    f"{output.path}. Use `#SBATCH --open-mode=append`, `>>` and `tee -a`."
                )
            elif place.is_current or output not in self._complete:
                self._copy_place(output, output.path, whose, place.is_current)

    def _copy_place(self, output: Output, path: str, whose: str, is_current: bool) -> None:
        name = _present_name(path, output.inode)
        try:
            if not name and os.path.isfile(path) and output not in self._names:
                self._note(
                    f"warning: the file of {whose} is gone, or its file system numbers files "
                    f"differently here. {path} may hold other output."
                )
            self._names[output] = name = name or path
            self._copy_file(name, f"{name}, from {whose}:")
            (self._complete.discard if is_current else self._complete.add)(output)
            if (
                is_current and name != path and os.path.isfile(path)
            ):  # A launch may fail before its record.
                self._copy_file(path, f"{path}, since {whose}:")
        except BrokenPipeError:
            raise
        except OSError as error:
            self._note(
                f"cannot read the output of {whose}, which went to {path} on {output.host}: "
                f"{error.strerror}.",
                f"unread {output}",
            )

    def _copy_file(self, path: str, title: str) -> None:
        with open(path, "rb", opener=_at_once) as file:  # Anew each time, which NFS needs.
            found, head = os.fstat(file.fileno()), file.read(_HEAD)
            key = found.st_dev, found.st_ino
            offset, earlier = self._copied.get(key, (0, b""))
            if found.st_size < offset or not head.startswith(earlier):
                offset, self._current = 0, None  # It has been overwritten.
            if found.st_size > offset and key != self._current:
                self._end_line()
                say(title)
                self._current = key
            file.seek(offset)
            while offset < found.st_size and (data := file.read(_CHUNK)):
                self._target.write(data)
                self._target.flush()
                offset, self._ends_line = offset + len(data), data.endswith(b"\n")
            self._copied[key] = offset, head

    def _end_line(self) -> None:
        if not self._ends_line:
            self._target.write(b"\n")
            self._target.flush()
            self._ends_line = True

    def _note(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self._end_line()
            say(text)

    def warn_of_later_writes(self, records: Iterable[Sequence[Entry]]) -> None:
        """Called if all the runs have ended: another job may since have used their files."""
        last = max((entry.time for entries in records for entry in entries), default=0)
        for name in dict.fromkeys(self._names.values()):
            with contextlib.suppress(OSError):
                if (changed := os.path.getmtime(name)) > last + _LAST_WORDS:
                    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(changed))
                    self._note(
                        f"{name} was last written at {when}, after the run's end. So it may hold "
                        "other output, beside the run's or in its place."
                    )
