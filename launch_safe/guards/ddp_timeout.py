"""The `ddp_timeout` guard: the user's value reaches every process group that was given none.

transformers 4.36 to 5.27 pass it only to a default group that they make themselves, and not on
the CPU. Every other group, such as those that DeepSpeed makes for ZeRO, gets torch's default.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import weakref
from datetime import timedelta
from typing import Any

from launch_safe.distributed.job import say_once
from launch_safe.guards.patching import Call, wraps

# Users write "never" as a huge number, which would overflow gloo's clock and expire at once.
_LONGEST = timedelta(days=3650)

_wanted: timedelta | None = None
_building_arguments = False
# The groups whose timeout the script did not choose, each with what its backends had last.
_followers: weakref.WeakKeyDictionary[Any, list[timedelta | None]] = weakref.WeakKeyDictionary()
# The store that torch made for the default group, if the script did not choose its timeout.
_with_store: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_groups(module: Any) -> None:
    """Wrap the functions that make groups, before any other module imports their names."""

    def make(call: Call) -> Any:
        parameters = inspect.signature(call.function).parameters
        if _is_chosen(call["timeout"], parameters["timeout"].default):
            return call()
        if _wanted:
            call["timeout"] = _wanted
        result, is_default = call(), "store" in parameters
        group = module.GroupMember.WORLD if is_default else result
        if isinstance(group, module.ProcessGroup):
            _followers[group] = _timeouts(group)
            if is_default and call["store"] is None:
                _with_store.add(group)
        return result

    for name in ("init_process_group", "new_group", "split_group"):
        function = getattr(module, name, None)
        if function and "timeout" in inspect.signature(function).parameters:
            wraps(module, name)(make)


def take_from_arguments(module: Any) -> None:
    default = module.TrainingArguments.__dataclass_fields__["ddp_timeout"].default

    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(call: Call) -> None:
        global _building_arguments
        seconds = call[0].ddp_timeout
        if isinstance(seconds, (int, float)) and 0 < seconds != default:
            _spread(timedelta(seconds=min(seconds, _LONGEST.total_seconds())))
        _building_arguments = True
        try:
            call()
        finally:
            _building_arguments = False


def _is_chosen(timeout: Any, default: Any) -> bool:
    """Return False for a default that torch, transformers or DeepSpeed filled in."""
    if timeout is None or timeout is default or _building_arguments:
        return False
    deepspeeds = getattr(sys.modules.get("deepspeed.constants"), "default_pg_timeout", None)
    return timeout is not deepspeeds or "DEEPSPEED_TIMEOUT" in os.environ


def _backends(group: Any) -> list[Any]:
    try:
        return [group._get_backend(device) for device in group._device_types]
    except (AttributeError, RuntimeError):  # A group that is written in Python.
        return []


def _timeouts(group: Any) -> list[timedelta | None]:
    options = (getattr(backend, "options", None) for backend in _backends(group))
    return [getattr(each, "_timeout", None) for each in options]


def _spread(timeout: timedelta) -> None:
    """Set the timeout in this process alone: a script may build its arguments on one rank."""
    global _wanted
    if timeout == _wanted:
        return
    _wanted = timeout
    for group, last in list(_followers.items()):
        entry = sys.modules["torch.distributed.distributed_c10d"]._world.pg_map.get(group)
        if not entry or _timeouts(group) != last:  # Destroyed, or set by the script since.
            continue
        if not all([_set(backend, timeout) for backend in _backends(group)]):
            say_once(
                "warning: ddp_timeout does not reach a process group that already exists, since "
                "torch cannot change this one's timeout. Build TrainingArguments before the group."
            )
        _followers[group] = _timeouts(group)
        if group in _with_store:  # NCCL waits on the store in a group's first collective.
            entry[1].set_timeout(max(timeout, entry[1].timeout))


def _set(backend: Any, timeout: timedelta) -> bool:
    if hasattr(backend, "wrapped_pg"):  # TORCH_DISTRIBUTED_DEBUG=DETAIL waits in a hidden group.
        return False
    # A gloo without `set_timeout` accepts `_set_default_timeout`, and ignores it.
    is_gloo = "Gloo" in type(backend).__name__
    older = None if is_gloo else getattr(backend, "_set_default_timeout", None)
    with contextlib.suppress(RuntimeError):  # MPI has no timeouts.
        if setter := getattr(backend, "set_timeout", older):
            setter(timeout)
            return True
    return False
