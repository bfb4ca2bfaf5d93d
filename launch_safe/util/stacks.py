"""Python stacks as `faulthandler` writes them, and what they say about a rank."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_LINE = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# Where a rank is inside a collective. Much else of `torch.distributed` computes or writes files.
_COLLECTIVE_FILES = re.compile(
    r"/deepspeed/comm/|/torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py"
)
_LOCAL_FUNCTIONS = re.compile(r"_?(get|is)_|_object_to_tensor|_tensor_to_object")
_DDP_COLLECTIVES = frozenset(
    "_distributed_broadcast_coalesced _sync_params_and_buffers "
    "_verify_param_shape_across_processes".split()
)
# Gradients are reduced in the backward pass, and Trainer's loop is where it waits for a GPU.
_MAY_WAIT = frozenset(
    "_engine_run_backward backward _pre_forward _run_epoch _inner_training_loop".split()
)
# Our own waits for other ranks, and the one among their callers that waits for a mount.
_OUR_WAITS = {
    ("job.py", "wait"),
    ("step_consensus.py", "_read"),
    ("connections.py", "send"),
    ("connections.py", "receive"),
    ("progress.py", "_await_server"),
    ("progress.py", "_serve"),
}
_STORAGE_WAIT = ("storage_groups.py", "measure")
_POLL = ("polling.py", "poll")


class Frame(NamedTuple):
    file: str
    line: str
    function: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'

    @property
    def is_ours(self) -> bool:
        return is_ours(self.file)

    @property
    def is_scripts(self) -> bool:
        """Neither an installed library's nor Python's own."""
        return not self.is_ours and not re.search(r"/lib(64)?/python|-packages/|^<", self.file)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS + os.sep)


def parse(text: str) -> list[Frame]:
    """Parse one thread's frames, the innermost last."""
    return [Frame(*match.groups()) for match in _LINE.finditer(text)][::-1]


def of_crash(text: str) -> list[Frame]:
    """Parse the thread that crashed, or the main one if that ran no Python."""
    threads = re.split(r"\n(?=(?:Current t|T)hread 0x)", text.rpartition("Fatal Python error")[2])
    current = [thread for thread in threads if thread.startswith("Current") and parse(thread)]
    return parse((current or threads)[-1]) if "Fatal Python error" in text else []


def _our_name(frame: Frame) -> tuple[str, str] | None:
    return (os.path.basename(frame.file), frame.function) if frame.is_ours else None


def without_polling(frames: Sequence[Frame]) -> list[Frame]:
    """Drop the frames inside a wait of ours, which differ from moment to moment."""
    waits = (n for n, frame in enumerate(frames) if _our_name(frame) in (*_OUR_WAITS, _POLL))
    return list(frames[: next(waits, len(frames)) + 1])


def in_collective(frames: Sequence[Frame]) -> bool:
    """Return whether a stack is certainly in a wait for other processes of the job."""
    if any(_our_name(frame) in _OUR_WAITS for frame in frames):
        return True
    return any(
        function in _DDP_COLLECTIVES
        or (_COLLECTIVE_FILES.search(file) and not _LOCAL_FUNCTIONS.match(function))
        for file, _, function in frames[-1:]
    )


def may_wait(frames: Sequence[Frame]) -> bool:
    """Return whether a stack is in such a wait, or in a call that both computes and waits."""
    return in_collective(frames) or any(frame.function in _MAY_WAIT for frame in frames[-1:])


def waits_for_storage(frames: Sequence[Frame]) -> bool:
    return any(_our_name(frame) == _STORAGE_WAIT for frame in frames)
