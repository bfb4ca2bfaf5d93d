"""A claim says that a live job writes to a folder.

It is a small file in which its owner keeps rewriting a counter. From another host, only a counter
that is seen to move proves life, so a dead job's claim blocks nobody. A counter that stands still
does not prove death: its owner may be suspended, or a library may hold the GIL while it writes.

File locks would not do: on some cluster file systems they hold within one node, and on others they
outlast a crash.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import json
import os
import socket
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from launch_safe.checkpoint import files
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.protocol import variables
from launch_safe.util import fs
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll
from launch_safe.util.threads import start_thread

FILE = files.OURS + "claim"
BEAT = 2.0  # Object stores take about one write a second for each file.
WATCH = 5.0
_SIZE = 4096  # Fixed, since a lagging disk can report an old size.

_held: dict[Path, str] = {}  # file to run
_lock = threading.Lock()
_beating = False


def _after_fork() -> None:
    """The claims stay the parent's, whose thread may have held the lock at that instant."""
    global _lock, _beating
    _lock, _beating = threading.Lock(), False
    _held.clear()


os.register_at_fork(after_in_child=_after_fork)


def _process_table() -> str:
    """The same for processes that can see each other's pids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {socket.gethostname()}"
    except OSError:
        return socket.gethostname()


def _attempt() -> int:
    return int(os.environ.get(variables.ATTEMPT, 0))


def _content(file: Path, run: str) -> bytes:
    claim = {
        "run": run,
        "attempt": _attempt(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "file": absolute(file)[-512:],
        "started": psutil.Process().create_time(),
        "table": _process_table(),
        "beat": time.monotonic_ns(),
    }
    return json.dumps(claim).encode().ljust(_SIZE)


def _read(file: Path) -> dict[str, Any] | None:
    """None if there is none; empty if it cannot be understood."""
    if fs.size(file) is None:
        return None
    try:
        claim = json.loads(fs.read_head(file, _SIZE))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        return {}
    return claim if isinstance(claim, dict) else {}


def _seen_running(claim: dict[str, Any], file: Path) -> bool | None:
    """Whether its process runs, if that can be told from here."""
    attempt, same_run = claim.get("attempt"), claim.get("run") == os.environ.get(variables.RUN, "")
    if same_run and isinstance(attempt, int) and attempt < _attempt():
        return False
    if claim.get("table") != _process_table() or not isinstance(claim.get("pid"), int):
        return None
    if claim["pid"] == os.getpid():
        return file in _held
    try:
        process = psutil.Process(claim["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # A pid is reused, and a claim is copied with its folder.
        same = (process.create_time(), absolute(file)) == (
            claim.get("started"),
            claim.get("file"),
        )
        return True if same else None
    except psutil.AccessDenied:
        return None
    except (psutil.Error, ValueError, OverflowError):
        return False


def has_ended(folder: Path) -> bool:
    """Whether the folder has a claim whose owner is provably gone."""
    claim = _read(folder / FILE)
    return claim is not None and _seen_running(claim, folder / FILE) is False


def is_own(folder: Path) -> bool:
    return folder / FILE in _held


def alive(folders: Iterable[Path], watch: float = 0) -> dict[Path, dict[str, Any]]:
    """The folders whose claims are provably alive. It may watch them for a few seconds."""
    living: dict[Path, dict[str, Any]] = {}
    unsure: dict[Path, dict[str, Any]] = {}
    for folder in folders:
        if (claim := _read(folder / FILE)) is not None:
            running = _seen_running(claim, folder / FILE)
            if running is not False:
                (living if running else unsure)[folder] = claim

    def settled() -> bool:
        for folder, before in list(unsure.items()):
            now = _read(folder / FILE)
            if now is None or (now and now != before):
                del unsure[folder]
                if now:
                    living[folder] = now
        return not unsure

    poll(settled, timeout=max(watch, WATCH))
    return living


def acquire(folder: Path, run: str) -> None:
    """Claim it, unless another run is provably writing there. Call it again before each save."""
    file = folder / FILE
    fs.refresh(folder)
    for _ in range(3):
        claim = _read(file)
        if claim and claim.get("run") == run and file in _held:
            return
        if claim is not None and (other := alive([folder]).get(folder)):
            if other.get("run") == run:
                return
            job = f", Slurm job {other['slurm_job']}" if other.get("slurm_job") else ""
            raise CheckpointError(
                f"another job is saving into {folder} (process {other.get('pid')} on "
                f"{other.get('host')}{job}). Give this job an output folder of its own, or end "
                "that one. Nothing was written."
            )
        if claim is not None:
            file.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError), file.open("xb") as stream:
            stream.write(_content(file, run))
            _hold(file, run)
            return
        # It exists, but does not show yet.
        poll(lambda: fs.has_size(file, _SIZE), timeout=fs.LONGEST_LAG)
    raise CheckpointError(f"cannot claim {folder}. Remove {file} if no job is using that folder.")


def _hold(file: Path, run: str) -> None:
    global _beating
    if not _beating:
        _beating = True
        start_thread("dir_lock.heartbeat", _beat)
    _held[file] = run


def _beat() -> None:
    while True:
        time.sleep(BEAT)
        for file, run in list(_held.items()):
            with _lock, contextlib.suppress(OSError):
                if file in _held and (_read(file) or {}).get("run") == run:
                    _rewrite(file, _content(file, run))


def _rewrite(file: Path, content: bytes) -> None:
    try:
        with file.open("r+b") as stream:
            stream.write(content)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL, errno.ENOTSUP):
            raise
        file.unlink()  # Mountpoint for S3 changes no file in place.
        file.write_bytes(content)


def release(folder: Path) -> None:
    file = folder / FILE
    with _lock, contextlib.suppress(OSError):
        run = _held.pop(file, None)
        if run and (_read(file) or {}).get("run") == run:
            file.unlink()


@atexit.register
def _release_all() -> None:
    for file in list(_held):
        release(file.parent)
