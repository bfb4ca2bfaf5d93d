"""The error of a save or a resume, and how all ranks come to raise the same one."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from launch_safe.checkpoint import files
from launch_safe.distributed.group import Group, GroupFailed
from launch_safe.protocol import reports
from launch_safe.util import fs
from launch_safe.util.messages import byte_size, say
from launch_safe.util.polling import poll

_NEARLY_FULL, _PROBE_BYTES = 64 << 20, 1 << 20
_PEER_EXPLAINS = 0.5  # A rank that fails in a transfer closes the connection, and then says why.
_IO_ERRORS = ("RuntimeError", "SafetensorError")  # how torch and safetensors report a failed write


class CheckpointError(OSError, RuntimeError):
    """Has both bases, since upstream raises either for a full disk, and scripts catch those."""

    from_peer = False  # another rank failed, and this one only says so


@contextlib.contextmanager
def collective_errors(
    group: Group, lead_in: str, folder: Path, lead_out: str = ""
) -> Iterator[None]:
    """Have the first rank that fails say why, and every rank raise that.

    It does not wait for the others, which may be held in a collective of upstream's.
    """
    try:
        yield
    except GroupFailed as failure:
        raise _from_peer(str(failure)) from None
    except Exception as error:
        if reports.is_collateral(error):
            if reason := poll(group.failure, timeout=_PEER_EXPLAINS):
                raise _from_peer(reason) from None
            raise
        text = str(error)
        if not isinstance(error, CheckpointError):
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            text = f"{lead_in}: {group.name} got {cause}.{_advice(error, folder)}{lead_out}"
        if (first := group.fail(text)) != text:
            raise _from_peer(first) from None
        say(f"error: {text}")
        is_io = isinstance(error, OSError) or type(error).__name__ in _IO_ERRORS
        if isinstance(error, CheckpointError) or not is_io:
            raise
        raise CheckpointError(text) from error


def _from_peer(text: str) -> CheckpointError:
    error = CheckpointError(text)
    error.from_peer = True
    return error


def _advice(error: Exception, folder: Path) -> str:
    """Find the fix. torch reports a full disk as `unexpected pos`; a quota shows in no `df`."""
    if isinstance(error, PermissionError) or "Read-only file system" in str(error):
        return f" Make {folder} writable for this job."
    with contextlib.suppress(OSError):
        free, text = shutil.disk_usage(folder).free, f"{error} {_write_error(folder)}"
        if "quota" in text.lower():
            return " Your disk quota is used up: make room, or save elsewhere."
        if free < _NEARLY_FULL or "No space left" in text:
            return f" The disk is full ({byte_size(free)} free): make room, or save elsewhere."
    return ""


def _write_error(folder: Path) -> OSError | None:
    """Try one more write, and return its error."""
    probe = folder / files.scratch_name(files.TRASH)
    try:
        fs.write(probe, secrets.token_hex(_PROBE_BYTES // 2))
    except OSError as error:
        return OSError(error.errno, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    return None
