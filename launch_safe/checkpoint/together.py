"""What a save and a resume share: failing as one, and waiting out a lagging disk."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from launch_safe.checkpoint import disk, manifest, names
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.coordination import reports
from launch_safe.coordination.team import Team, TeamFailed
from launch_safe.coordination.waiting import poll
from launch_safe.messages import say, warn

_NEARLY_FULL, _PROBE_BYTES = 64 << 20, 1 << 20
_HEAD, _END = 256, b"\n}\n"  # A manifest as we write it has its id early on, and ends so.
_PEER_EXPLAINS = 0.5  # A rank that fails in a transfer closes the link, and then says why.


@contextlib.contextmanager
def one_error(team: Team, lead_in: str, folder: Path, lead_out: str = "") -> Iterator[None]:
    """The first rank to fail says why, once, and every rank raises that.

    It does not wait for the others, which may be held in a collective of upstream's.
    """
    try:
        yield
    except TeamFailed as failure:
        raise _from_peer(str(failure)) from None
    except Exception as error:
        if reports.is_collateral(error):
            if reason := poll(team.failure, timeout=_PEER_EXPLAINS):
                raise _from_peer(reason) from None
            raise
        text = str(error)
        if not isinstance(error, CheckpointError):
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            text = f"{lead_in}: {team.name} got {cause}.{_advice(error, folder)}{lead_out}"
        if (first := team.fail(text)) != text:
            raise _from_peer(first) from None
        say(f"error: {text}")
        is_io = isinstance(error, OSError) or type(error).__name__ in (
            "RuntimeError",
            "SafetensorError",
        )
        if isinstance(error, CheckpointError) or not is_io:
            raise
        raise CheckpointError(text) from error


def _from_peer(text: str) -> CheckpointError:
    error = CheckpointError(text)
    error.from_peer = True
    return error


def _advice(error: Exception, folder: Path) -> str:
    """torch reports a full disk as an `unexpected pos`, and a quota shows in no free space."""
    if isinstance(error, PermissionError) or "Read-only file system" in str(error):
        return f" Make {folder} writable for this job."
    with contextlib.suppress(OSError):
        free, text = shutil.disk_usage(folder).free, f"{error} {_write_error(folder)}"
        if "quota" in text.lower():
            return " Your disk quota is used up: make room, or save elsewhere."
        if free < _NEARLY_FULL or "No space left" in text:
            return f" The disk is full ({disk.amount(free)} free): make room, or save elsewhere."
    return ""


def _write_error(folder: Path) -> OSError | None:
    """What the disk answers to one more write."""
    probe = folder / disk.scratch_name(disk.TRASH)
    try:
        disk.write(probe, secrets.token_hex(_PROBE_BYTES // 2))
    except OSError as error:
        return OSError(error.errno, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    return None


def await_view(checkpoint: Path, save_id: str | None, sizes: Mapping[str, int]) -> None:
    """On a node that did not write it: return once this node sees the checkpoint as it is."""

    def current() -> bool:
        disk.refresh(checkpoint.parent)
        disk.refresh(checkpoint)
        if save_id is None:
            return checkpoint.is_dir()
        if not _shows_manifest(checkpoint, save_id) or (checkpoint / names.INCOMPLETE).exists():
            return False
        return all(disk.has_size(checkpoint / name, size) for name, size in sizes.items())

    if not poll(current, timeout=disk.LONGEST_LAG):
        warn(f"{os.uname().nodename} does not see {checkpoint} after {disk.LONGEST_LAG:.0f} s")


def _shows_manifest(checkpoint: Path, save_id: str) -> bool:
    """It names every rank's files, so its two ends are tried before the whole."""
    path = checkpoint / names.MANIFEST
    disk.refresh(path)
    if size := disk.size(path):
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            head = file.read(_HEAD)
            file.seek(size - len(_END))
            if f'\n "id": "{save_id}",'.encode() in head and file.read() == _END:
                return True
    record = manifest.peek(checkpoint)
    return record is not None and record.id == save_id
