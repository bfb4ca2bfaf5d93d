"""A lock file that says that a live job writes to a folder.

Its owner keeps rewriting a heartbeat in it. From another host, only a heartbeat that is seen to
move proves life, so a dead job's lock blocks nobody. One that does not move does not prove death:
its owner may be suspended, or a library may hold the GIL while it writes. `flock` would not do: on
some cluster file systems it holds within one node, and on others it outlasts a crash.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

import psutil

from launch_safe import cluster
from launch_safe.checkpoint import files
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.protocol import codec, variables
from launch_safe.util import fs
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll
from launch_safe.util.threads import start_thread

FILE = files.OURS + "claim"
HEARTBEAT = 2.0  # Object stores take about one write a second for each file.
WATCH = 5.0
_SIZE = 4096  # Fixed, since a stale cache can report an old size.

_held: dict[Path, str] = {}  # file to run
_lock = threading.Lock()
_beating = False


@dataclass(frozen=True)
class Owner:
    """The contents of a lock file. The defaults stand for one that cannot be understood."""

    run: str = ""
    attempt: Optional[int] = None  # noqa: UP045  The codec evaluates it.
    host: str = ""
    pid: int = 0
    job: str = ""  # for messages: "Slurm job 12"
    file: str = ""
    started: float = 0.0
    table: str = ""  # the same for processes that can see each other's pids
    beat: int = 0


def _after_fork() -> None:
    """Leave the locks to the parent, whose thread may have held `_lock` at that instant."""
    global _lock, _beating
    _lock, _beating = threading.Lock(), False
    _held.clear()


os.register_at_fork(after_in_child=_after_fork)


def _process_table() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {socket.gethostname()}"
    except OSError:
        return socket.gethostname()


def _attempt() -> int:
    return int(os.environ.get(variables.ATTEMPT, 0))


def _content(file: Path, run: str) -> bytes:
    scheduler, started = cluster.scheduler(os.environ), psutil.Process().create_time()
    job = f"{scheduler.name} job {scheduler.job_id()}" if scheduler.job_id() else ""
    process = socket.gethostname(), os.getpid(), job, absolute(file)[-512:], started
    owner = Owner(run, _attempt(), *process, _process_table(), time.monotonic_ns())
    return codec.dumps(owner).encode().ljust(_SIZE)


def read(file: Path) -> Owner | None:
    """Read a lock file. Return None if there is none."""
    if fs.size(file) is None:
        return None
    try:
        return codec.loads(Owner, fs.read_head(file, _SIZE))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        return Owner()


def _seen_running(owner: Owner, file: Path) -> bool | None:
    """Return whether its process runs, if that can be told from here."""
    same_run = owner.run == os.environ.get(variables.RUN)
    if same_run and owner.attempt is not None and owner.attempt < _attempt():
        return False
    if owner.table != _process_table() or not owner.pid:
        return None
    if owner.pid == os.getpid():
        return file in _held
    try:
        process = psutil.Process(owner.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        # A pid is reused, and a lock file is copied with its folder.
        return (process.create_time(), absolute(file)) == (owner.started, owner.file) or None
    except psutil.AccessDenied:
        return None
    except (psutil.Error, ValueError, OverflowError):
        return False


def has_ended(folder: Path) -> bool:
    """Return whether the folder has a lock file whose owner is provably gone."""
    owner = read(folder / FILE)
    return owner is not None and _seen_running(owner, folder / FILE) is False


def is_own(folder: Path) -> bool:
    return folder / FILE in _held


def alive(folders: Iterable[Path], watch: float = 0) -> dict[Path, Owner]:
    """Return the owners that are provably alive, by folder. It may watch for a few seconds."""
    living: dict[Path, Owner] = {}
    unsure: dict[Path, Owner] = {}
    for folder in folders:
        if (owner := read(folder / FILE)) is not None:
            running = _seen_running(owner, folder / FILE)
            if running is not False:
                (living if running else unsure)[folder] = owner

    def settled() -> bool:
        for folder, before in list(unsure.items()):
            now = read(folder / FILE)
            if now is None or now not in (Owner(), before):
                del unsure[folder]
                if now:
                    living[folder] = now
        return not unsure

    poll(settled, timeout=max(watch, WATCH))
    return living


def acquire(folder: Path, run: str) -> None:
    """Lock it, unless another run is provably writing there. Call it again before each save."""
    file = folder / FILE
    fs.refresh(folder)
    for _ in range(3):
        owner = read(file)
        if owner and owner.run == run and file in _held:
            return
        if owner is not None and (other := alive([folder]).get(folder)):
            if other.run == run:
                return
            job = other.job and f", {other.job}"
            raise CheckpointError(
                f"another job is saving into {folder} (process {other.pid} on "
                f"{other.host}{job}). Give this job an output folder of its own, or end "
                "that one. Nothing was written."
            )
        if owner is not None:
            file.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError), file.open("xb") as stream:
            stream.write(_content(file, run))
            _hold(file, run)
            return
        # It exists, but does not show yet.
        fs.wait_for(file, lambda: fs.has_size(file, _SIZE))
    raise CheckpointError(f"cannot lock {folder}. Remove {file} if no job is using that folder.")


def _hold(file: Path, run: str) -> None:
    global _beating
    with _lock:
        if not _beating:
            _beating = True
            start_thread("dir_lock.heartbeat", _beat)
        _held[file] = run


def hand_over(folder: Path) -> None:
    """Leave the lock in place, for another process of this run to `take_over`."""
    with _lock:
        _held.pop(folder / FILE, None)


def take_over(folder: Path, run: str) -> None:
    _rewrite(folder / FILE, _content(folder / FILE, run))
    _hold(folder / FILE, run)


def _beat() -> None:
    while True:
        time.sleep(HEARTBEAT)
        for file, run in list(_held.items()):
            with _lock, contextlib.suppress(OSError):
                if file in _held and (read(file) or Owner()).run == run:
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
        if run and (read(file) or Owner()).run == run:
            file.unlink()


@atexit.register
def _release_all() -> None:
    for file in list(_held):
        release(file.parent)
