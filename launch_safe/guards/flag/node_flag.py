"""The value of `save_on_each_node` that fits the disk at a path."""

from __future__ import annotations

import os
import weakref
from typing import Any

from launch_safe import variables
from launch_safe.checkpoint import storage
from launch_safe.coordination import job as jobs
from launch_safe.guards import rank
from launch_safe.paths import absolute

_REASONS = {
    "shared": "all nodes share {path}, so one rank writes",
    "private": "each node has its own {path}, so each writes",
    "partly shared": "some nodes share {path}, and their leaders would write the same files",
}


# For each object that has the flag, by id: what the script asked for, and what we set. It is
# kept apart from the object, which upstream pickles and prints.
_flags: dict[int, tuple[bool, bool]] = {}


def asked_for(holder: Any) -> bool:
    """The script's own `save_on_each_node`, also if it has set the field since we did."""
    now = bool(holder.save_on_each_node)
    asked, ours = _flags.get(id(holder), (now, now))
    return asked if now == ours else now


def apply(holder: Any, asked: bool, value: bool) -> None:
    if id(holder) not in _flags:
        weakref.finalize(holder, _flags.pop, id(holder), None)
    _flags[id(holder)] = asked, value
    holder.save_on_each_node = value


def forced() -> bool | None:
    return {"true": True, "false": False}.get(os.environ.get(variables.SAVE_ON_EACH_NODE, ""))


def settle(name: str, asked: bool, path: str | os.PathLike[str], sharded: bool = False) -> bool:
    """The value to use in place of `asked`. Any one rank may call this.

    `sharded`: only rank 0 gets the whole model, so other writers would save empty tensors.
    """
    value, reason = forced(), f"{variables.SAVE_ON_EACH_NODE} says so"
    if value is None:
        value, reason = _measure(asked, absolute(path), sharded)
    if value != asked:
        text = f"{name} is {str(value).lower()} in place of the script's {str(asked).lower()}"
        rank.say_once(f"{text}: {reason}", topic=text)
    return value


def _measure(asked: bool, path: str, sharded: bool) -> tuple[bool, str]:
    job = jobs.current()
    if not job or job.ticket.groups == 1 or not (groups := storage.ask(job, path)):
        return asked, ""
    # Upstream makes a writer of each rank whose LOCAL_RANK is 0. Each needs a disk of its own.
    fits = groups.count == job.ticket.groups
    if fits and sharded:
        return asked, ""
    kind = "partly shared" if groups.kind == "private" and not fits else groups.kind
    return fits, _REASONS[kind].format(path=path)
