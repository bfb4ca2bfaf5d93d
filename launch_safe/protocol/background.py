"""What a rank and its launcher's writer process tell each other about a background save.

The rank opens a Unix socket for each save. Messages are lines of JSON, in this order:

    writer: READY
    rank:   the buffer's descriptor, then `Handover`
    writer: `Outcome`, once the save is committed or has failed
    rank:   `Cleanup`, after the script's callbacks. It need not wait for the outcome
    writer: closes the connection
"""

import os
import sys
from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.checkpoint import PendingSave
from launch_safe.protocol.codec import Exchange, TextEnum

READY = b"\n"
Block = tuple[str, int, int]  # a name, and the offset and size of its bytes in the buffer


class Format(TextEnum):
    BYTES = "bytes"  # the blocks as they are
    ARCHIVE = "archive"  # the records of torch's zip format
    SAFETENSORS = "safetensors"  # the tensors of a whole file


@dataclass(frozen=True)
class Part:
    format: Format
    blocks: list[Block]
    options: list[object] = field(default_factory=list)  # for torch's zip writer
    end: Optional[int] = None  # the offset in the file at which upstream was told that it ends
    types: list[tuple[str, list[int]]] = field(default_factory=list)  # each tensor's, and its shape
    metadata: Optional[dict[str, str]] = None


@dataclass(frozen=True)
class Handover:
    save: PendingSave
    folder: str  # the staged one
    files: dict[str, list[Part]]  # by their paths in it
    rank: int  # as its variable RANK says
    keys: Optional[str]  # the path of the group's keys in the store; None if the rank saves alone
    umask: int
    began: float  # by the monotonic clock
    pause: float


@dataclass(frozen=True)
class Outcome:
    seconds: float
    error: Optional[str] = None
    from_peer: bool = False


def identity() -> str:
    """Return a text that is equal in processes with the same files, rights and libraries."""
    return f"{os.stat('/proc/self/ns/mnt').st_ino} {os.geteuid()} {os.getegid()} {sys.prefix}"


ALL_READY = Exchange[bool, bool]("prepare the save")
