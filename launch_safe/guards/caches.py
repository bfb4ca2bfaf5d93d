"""The `caches` guard: files that ranks on any node compile, copy or build, and then share.

It relies on no file lock, since on some cluster file systems a lock holds within one node only.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import dir_lock, files, storage_groups
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.job import Job, current_job, say_once
from launch_safe.distributed.store import Store
from launch_safe.guards.patching import Call, replace, requires, shadowed, wraps
from launch_safe.protocol import ranks, shm
from launch_safe.runtime import crash_handler
from launch_safe.util import fs
from launch_safe.util.atomic import AtomicWrite
from launch_safe.util.messages import warn
from launch_safe.util.polling import poll

_INFO = "dataset_info.json"  # datasets takes a cache for complete if it has this file
# How long a build may take that has no heartbeat, because it runs without this guard.
_UNGUARDED_BUILD = 600.0
_QUIET = 2.0
# `copies`: it fills transformers' modules cache. `compiles`: it builds a torch extension; other
# libraries use torch's lock for their own ends.
_thread = threading.local()
# For each cache, how many builds this rank has seen end. A build may fail, or be deleted.
_builds: dict[Path, int] = {}


def _publish(temporary: str, target: str) -> None:
    """Add a file to a cache. An equal one stays, since other nodes may be reading it."""
    with contextlib.suppress(OSError):  # It exists, or this mount has no hard links.
        os.link(temporary, target)
        return
    with contextlib.suppress(OSError):
        if Path(target).read_bytes() == Path(temporary).read_bytes():
            return
    fs.move_file(temporary, target)


class _Shutil:
    """`shutil` for that one module, which also uses it to save a model's code."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(shutil, name)
        if name not in ("copy", "copy2", "copyfile") or not getattr(_thread, "copies", False):
            return function

        def copy(source: Any, target: Any, **kwargs: Any) -> Any:
            with AtomicWrite(target, _publish) as draft:
                function(source, draft, **kwargs)
            return target

        return copy


@requires("get_cached_module_file(module_file) get_relative_imports HF_MODULES_CACHE")
def copy_whole(module: Any) -> None:
    """Copy a model's custom code into the modules cache atomically, with all that it imports.

    transformers 4.36 to 5.27 copy it in place, so one rank imports a file that another has just
    emptied. For a model from the Hub they also take a file that is there as proof that the files
    which it imports are there, while another rank is still copying.
    """
    if module.shutil is shutil:
        replace(module, "shutil", _Shutil())

    @wraps(module, "get_cached_module_file")
    def _get(call: Call) -> Any:
        if getattr(_thread, "copies", False):  # It calls itself for each import.
            return call()
        with shadowed(_thread, copies=True):
            cached = call()
            if not os.path.isdir(str(call[0])):
                _complete(module, call, cached)
        importlib.invalidate_caches()  # Upstream does so only in the rank that copied.
        return cached


def _complete(module: Any, call: Call, cached: str) -> None:
    """Fetch what the cached file imports, at any depth, and nobody has copied yet."""
    first = call["module_file"]
    folder = Path(module.HF_MODULES_CACHE, cached.removesuffix(first))
    names = [first]
    for name in names:
        # A file that cannot be had is upstream's to report, if the model does import it.
        with contextlib.suppress(OSError, ImportError):
            if not (folder / name).exists():
                call["module_file"] = name
                call()
            for imported in module.get_relative_imports(folder / name):
                if (sibling := str(Path(name).parent / f"{imported}.py")) not in names:
                    names.append(sibling)


@requires("FileCacheManager.put(filename) FileCacheManager._make_path FileCacheManager.cache_dir")
def keep_kernels(module: Any) -> None:
    """Keep a compiled kernel that is in the cache already.

    In Triton 3.9 each rank renames its copy over the others'. On a shared file system, a rank of
    another node that is reading the file just then loses it.
    """

    @wraps(module.FileCacheManager, "put")
    def _put(call: Call) -> Any:
        if not call[0].cache_dir:
            return call()
        target = call[0]._make_path(call["filename"])
        with AtomicWrite(target, _publish) as draft:
            call["filename"] = os.path.basename(draft)
            call()
        return target


@requires("AutotuneCacheManager.file_path")
def write_table_whole(module: Any) -> None:
    """Write DeepSpeed's table of Triton's tuning atomically.

    DeepSpeed 0.20 has every rank write it through one temporary name, under a lock. Where the lock
    does not hold across nodes, one rank renames the file that another is writing.
    """

    @wraps(module.AutotuneCacheManager, "put")
    def _put(call: Call) -> None:
        path, table = call[0].file_path, call[1]
        if path:
            with AtomicWrite(path, _publish) as draft:
                Path(draft).write_bytes(pickle.dumps(table))

    @wraps(module.AutotuneCacheManager, "load")
    def _load(call: Call) -> Any:
        try:
            return call()
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # It has just been replaced.
            warn(f"cannot read {call[0].file_path}, so its kernels will be tuned again: {error!r}")
            return None


@requires(
    "DatasetBuilder.download_and_prepare(output_dir,download_mode)",
    "DatasetBuilder.cache_dir DatasetBuilder._cache_dir_root",
)
def build_once(module: Any) -> None:
    """Have one rank build a dataset's cache, while the others that miss it wait for that rank.

    datasets builds it in `NAME.incomplete`, under a file lock. Where locks hold within one node,
    as on Lustre with `localflock` and most FUSE mounts, all nodes build there at once, and the
    first to finish takes the folder from the others. A node that remembers the cache as missing
    builds it again too, and deletes it under its readers. Any rank may still make the call alone.
    """
    reuse = module.DownloadMode.REUSE_DATASET_IF_EXISTS

    @wraps(module.DatasetBuilder, "download_and_prepare")
    def _prepare(call: Call) -> Any:
        builder = call[0]
        is_usual = not call["output_dir"] and call["download_mode"] in (None, reuse, reuse.value)
        if not (is_usual and (job := _job_that_may_race(builder.cache_dir))):
            return call()
        with _take_turn(job, Path(builder.cache_dir).absolute(), builder._cache_dir_root):
            return call()


def _job_that_may_race(folder: str) -> Job | None:
    """Return the job, but not to a rank's child: nobody would notice its death in mid-build."""
    if "://" in folder or os.path.exists(os.path.join(folder, _INFO)) or not fs.may_lag(folder):
        return None
    job = current_job() if crash_handler.is_rank() else None
    return job if job and job.config.nodes > 1 else None


@contextlib.contextmanager
def _take_turn(job: Job, folder: Path, cache: str) -> Iterator[None]:
    """Run the body as the cache's one builder, or once another rank has built it."""

    def is_built() -> bool:
        fs.refresh_names(folder)
        return os.path.exists(folder / _INFO)

    with shm.phase(shm.Phase.BUILDING):
        while True:
            number = _builds[folder] = _builds.get(folder, 0) + 1
            build = job.rounds.under(ranks.DATASET_BUILD.of(folder, number))
            builder, pid = build.propose(ranks.BUILDER, (job.rank, os.getpid()))
            builds_here = (builder, pid) == (job.rank, os.getpid())
            if builds_here or not _is_shared(job, cache):
                break
            if _await_build(job, build, builder, folder):
                # In vain on a node that does not share the builder's files. It then builds its own.
                fs.wait_for(folder, is_built)
                break
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            if builds_here:
                build.set(ranks.BUILD_SUCCEEDED, succeeded)


def _is_shared(job: Job, cache: str) -> bool:
    if groups := storage_groups.measure(job, cache, warn=False):
        return groups.kind != "private"
    job.say_once(
        f"warning: cannot tell whether the nodes share {cache}, so each may build a dataset there. "
        "If they do share it, and its file locks hold within one node only, that fails: call "
        "load_dataset under main_process_first."
    )
    return False


def _await_build(job: Job, build: Store, builder: int, folder: Path) -> bool:
    """Wait for another rank's build, and return whether it succeeded."""
    activity = f"waiting for the dataset {folder}"

    def check() -> None:
        job.check_alive(activity)
        if job.has_exited(builder):
            build.propose(ranks.BUILD_SUCCEEDED, False)

    def reminder(waited: float) -> str:
        return f"still waiting for {job.describe([builder])} to build {folder} ({waited:.0f} s)"

    job.wait(activity, build, lambda: build.has(ranks.BUILD_SUCCEEDED), reminder, check)
    return build.fetch(ranks.BUILD_SUCCEEDED)


class _Abandoned(Exception):
    """The builder that holds the lock is gone. The argument is the folder to build in instead."""


def pass_dead_locks(module: Any) -> None:
    """Let a build of a torch extension or a DeepSpeed op get past the lock of a killed one.

    In torch 2.1 to 2.13 others wait in silence until a file named `lock` is gone. Here a builder
    also keeps a heartbeat. A lock is never broken, for nothing proves that a process on another
    node is dead, and its compiler may still run. Those who see no heartbeat build in a subfolder.
    """
    if not hasattr(module, "FileBaton"):
        return
    versions = module.JIT_EXTENSION_VERSIONER.entries

    @wraps(module, "_jit_compile")
    def _compile(call: Call) -> Any:
        name = call["name"]
        version = versions.get(name)
        with shadowed(_thread, compiles=True):
            while True:
                try:
                    return call()
                except _Abandoned as abandoned:
                    (spare := abandoned.args[0]).mkdir(exist_ok=True)
                    call["build_directory"] = str(spare)
                # torch would take the new folder for a new version, and rename the extension.
                versions.pop(name, None)
                if version:
                    versions[name] = version

    @wraps(module.FileBaton, "try_acquire")
    def _acquire(call: Call) -> Any:
        acquired = call()
        if acquired and getattr(_thread, "compiles", False):
            folder = Path(call[0].lock_file_path).parent
            with contextlib.suppress(OSError, CheckpointError):  # The build can do without.
                (folder / dir_lock.FILE).unlink(missing_ok=True)
                dir_lock.acquire(folder, "extension build")
        return acquired

    @wraps(module.FileBaton, "release")
    def _release(call: Call) -> None:
        if getattr(_thread, "compiles", False):
            dir_lock.release(Path(call[0].lock_file_path).parent)
        call()

    @wraps(module.FileBaton, "wait")
    def _wait(call: Call) -> None:
        if getattr(_thread, "compiles", False):
            wait = _LockWait(Path(call[0].lock_file_path))
            poll(wait.is_over, wait.remind)
        else:
            call()


class _LockWait:
    def __init__(self, lock: Path) -> None:
        self._lock, self._folder = lock, lock.parent
        self._start = time.monotonic()
        self._last_alive: float | None = None

    def remind(self, waited: float) -> None:
        say_once(
            f"waiting for {self._holder()} to build an extension and release {self._lock} "
            f"({waited:.0f} s so far)",
            topic=f"{self._lock} {waited // 30}",
        )

    def is_over(self) -> bool:
        try:
            made = self._lock.stat().st_mtime
        except OSError:
            return True
        # Named for this very lock, so that all ranks and all later starts share one build.
        spare = self._folder / f"{files.OURS}build-{made:.0f}"
        if spare.is_dir() or self._is_abandoned(made):
            say_once(
                f"warning: {self._holder()} left {self._lock} and has no heartbeat. "
                f"Using {spare} instead. Remove {self._folder} when no job needs it."
            )
            raise _Abandoned(spare)
        if _QUIET < (waited := time.monotonic() - self._start) < 30:  # Then `poll` reminds.
            self.remind(waited)
        return False

    def _holder(self) -> str:
        owner = dir_lock.read(self._folder / dir_lock.FILE) or dir_lock.Owner()
        return f"process {owner.pid} on {owner.host}" if owner.pid else "an unknown process"

    def _is_abandoned(self, made: float) -> bool:
        if (before := dir_lock.read(file := self._folder / dir_lock.FILE)) is not None:
            if dir_lock.alive([self._folder]) or dir_lock.read(file) != before:
                self._last_alive = time.monotonic()
                return False
            return True
        if self._last_alive:  # A stale view still shows the lock of a build that has ended.
            return time.monotonic() - self._last_alive > _UNGUARDED_BUILD
        return max(time.time() - made, time.monotonic() - self._start) > _UNGUARDED_BUILD
