"""Python stacks as `faulthandler` writes them, and what they say about a rank."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_LINE = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_COLLECTIVE_FILES = ("/torch/distributed/", "/deepspeed/comm/", f"{_OURS}/coordination/")
# Gradients are reduced in the backward pass, and Trainer's loop is where it waits for a GPU.
_MAY_WAIT = frozenset(
    "_engine_run_backward backward _pre_forward _distributed_broadcast_coalesced _run_epoch "
    "_inner_training_loop".split()
)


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
    """One thread's frames, the innermost last."""
    return [Frame(*match.groups()) for match in _LINE.finditer(text)][::-1]


def of_crash(text: str) -> list[Frame]:
    """The thread that crashed, or the main one if that ran no Python."""
    threads = re.split(r"\n(?=(?:Current t|T)hread 0x)", text.rpartition("Fatal Python error")[2])
    current = [thread for thread in threads if thread.startswith("Current") and parse(thread)]
    return parse((current or threads)[-1]) if "Fatal Python error" in text else []


def in_collective(file: str) -> bool:
    return any(part in file for part in _COLLECTIVE_FILES)


def may_wait(file: str, function: str) -> bool:
    """Whether an innermost frame is one in which a rank waits for the others."""
    return in_collective(file) or function in _MAY_WAIT
