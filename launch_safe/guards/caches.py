"""The `caches` guard: files that ranks on any node compile or copy, and then share.

Adds a file to a cache that other processes, on any node, fill and read at the same time.

It takes no lock, since on some cluster file systems a lock holds within one node only.

The `caches` guard for `transformers.dynamic_module_utils`.

transformers 4.36 to 5.27 copy a model's custom code into the modules cache in place, so one rank
imports a file that another has just emptied. For a model from the Hub they also take a file that
is there as proof that the files which it imports are there, while another rank is still copying.

The `caches` guard for Triton's kernels, and for DeepSpeed's table of their tuning.

The `caches` guard for `datasets.load_dataset`.

datasets builds a missing cache in `NAME.incomplete`, under a file lock. Where locks hold within
one node only, as on Lustre with `localflock` and on most FUSE mounts, all nodes build in that
folder at once, and the first to finish takes it from the others: `FileNotFoundError`. A node that
remembers the cache as missing builds it again too, and deletes it under its readers.

Here the first rank to miss the cache builds it. The others that miss it wait on the store for that
rank alone, and then until they see its files. So the call stays one that any rank may make alone.

The `caches` guard for `torch.utils.cpp_extension`, which also builds DeepSpeed's ops.

In torch 2.1 to 2.13 a build holds an empty file named `lock`, and others wait in silence until
it is gone: for ever, if the builder was killed.

Here a builder also holds a claim, which shows that it lives. A lock is never broken, for nothing
proves that a process on another node is dead, and a dead one's compiler may still run. Those who
find no sign of life build in a subfolder, under that folder's own lock.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import shutil
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import dir_lock, files, storage_groups
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.job import Job, current_job, say_once
from launch_safe.distributed.store import Store
from launch_safe.guards.patching import Wrapper, bind, replace, wraps
from launch_safe.protocol import ranks, shm
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import crash_handler
from launch_safe.util import fs
from launch_safe.util.messages import warn
from launch_safe.util.polling import poll


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A path to write to. What it holds after the block appears at `target`, whole."""
    draft = target.with_name(files.scratch_name("draft"))
    try:
        yield draft
        if not _add(draft, target):
            fs.move_file(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _add(draft: Path, target: Path) -> bool:
    """An equal file is left in place: replacing it takes it from its readers on other nodes."""
    try:
        with contextlib.suppress(FileExistsError):
            os.link(draft, target)
            return True
    except OSError:  # This mount has no hard links.
        pass
    try:
        return target.read_bytes() == draft.read_bytes()
    except OSError:
        return False


_filling = ContextVar("filling", default=False)


class _Shutil:
    """`shutil` for that one module, which also uses it to save a model's code."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(shutil, name)
        if name not in ("copy", "copy2", "copyfile") or not _filling.get():
            return function

        def copy(source: Any, target: Any, **kwargs: Any) -> Any:
            with drafted(Path(target)) as draft:
                function(source, draft, **kwargs)
            return target

        return copy


def copy_whole(module: Any) -> None:
    if module.shutil is shutil:
        replace(module, "shutil", _Shutil())

    @wraps(module, "get_cached_module_file")
    def _get(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if _filling.get():  # It calls itself for each import.
            return original(*args, **kwargs)
        token = _filling.set(True)
        try:
            cached = original(*args, **kwargs)
            call = bind(original, *args, **kwargs)
            if not os.path.isdir(str(call.args[0])):
                _complete(module, original, call, cached)
        finally:
            _filling.reset(token)
        importlib.invalidate_caches()  # Upstream does so only in the rank that copied.
        return cached


def _complete(module: Any, fetch: Wrapper, call: Any, cached: str) -> None:
    """Fetch what the cached file imports, at any depth, and nobody has copied yet."""
    first = call.arguments["module_file"]
    folder = Path(module.HF_MODULES_CACHE, cached.removesuffix(first))
    names = [first]
    for name in names:
        # A file that cannot be had is upstream's to report, if the model does import it.
        with contextlib.suppress(OSError, ImportError):
            if not (folder / name).exists():
                call.arguments["module_file"] = name
                fetch(*call.args, **call.kwargs)
            for imported in module.get_relative_imports(folder / name):
                if (sibling := str(Path(name).parent / f"{imported}.py")) not in names:
                    names.append(sibling)


def keep_kernels(module: Any) -> None:
    """In Triton 3.9 each rank that compiles a kernel renames its copy over the others'.

    On a shared disk, a rank of another node that is reading the file just then loses it.
    """

    @wraps(module.FileCacheManager, "put")
    def _put(original: Wrapper, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if not manager.cache_dir:
            return original(manager, *args, **kwargs)
        call = bind(original, manager, *args, **kwargs)
        target = manager._make_path(call.arguments["filename"])
        with drafted(Path(target)) as draft:
            call.arguments["filename"] = draft.name
            original(*call.args, **call.kwargs)
        return target


def write_table_whole(module: Any) -> None:
    """DeepSpeed 0.20 has every rank write the table through one temporary name, under a lock.

    Where the lock does not hold across nodes, one rank renames the file that another is writing.
    """

    @wraps(module.AutotuneCacheManager, "put")
    def _put(original: Wrapper, manager: Any, table: Any) -> None:
        if manager.file_path:
            with drafted(Path(manager.file_path)) as draft:
                draft.write_bytes(pickle.dumps(table))

    @wraps(module.AutotuneCacheManager, "load")
    def _load(original: Wrapper, manager: Any) -> Any:
        try:
            return original(manager)
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # It has just been replaced.
            warn(f"cannot read {manager.file_path}, so its kernels will be tuned again: {error!r}")
            return None


_INFO = "dataset_info.json"  # datasets takes a cache for complete if it has this file

# For each cache, how many builds this rank has seen end. A build may fail, or be deleted.
_builds: dict[Path, int] = {}


def build_once(module: Any) -> None:
    reuse = module.DownloadMode.REUSE_DATASET_IF_EXISTS

    @wraps(module.DatasetBuilder, "download_and_prepare")
    def _prepare(original: Wrapper, builder: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, builder, *args, **kwargs).arguments
        is_usual = not call["output_dir"] and call["download_mode"] in (None, reuse, reuse.value)
        if not (is_usual and (job := _job_that_may_race(builder.cache_dir))):
            return original(builder, *args, **kwargs)
        with _take_turn(job, Path(builder.cache_dir).absolute(), builder._cache_dir_root):
            return original(builder, *args, **kwargs)


def _job_that_may_race(folder: str) -> Job | None:
    """A rank's children are left out: nobody would notice that one has died in mid-build."""
    if "://" in folder or os.path.exists(os.path.join(folder, _INFO)) or not fs.may_lag(folder):
        return None
    job = current_job() if crash_handler.is_rank() else None
    return job if job and job.config.nodes > 1 else None


@contextlib.contextmanager
def _take_turn(job: Job, folder: Path, cache: str) -> Iterator[None]:
    """Run the body as the cache's one builder, or once another rank has built it."""
    with shm.phase(Phase.BUILDING):
        while True:
            number = _builds[folder] = _builds.get(folder, 0) + 1
            build = job.rounds.under(ranks.DATASET_BUILD.of(folder, number))
            builder, pid = build.propose(ranks.BUILDER, (job.rank, os.getpid()))
            builds_here = (builder, pid) == (job.rank, os.getpid())
            if builds_here or not _is_shared(job, cache):
                break
            if _await_build(job, build, builder, folder):
                _await_files(folder)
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


def _await_files(folder: Path) -> None:
    """In vain on a node that does not share the builder's disk. It then builds its own."""

    def visible() -> bool:
        fs.refresh_names(folder)
        return os.path.exists(folder / _INFO)

    poll(visible, timeout=fs.LONGEST_LAG)


# How long a build may take that has no claim, because it runs without this guard.
_UNCLAIMED = 600.0
_QUIET = 2.0

# Other libraries use torch's lock for their own ends.
_in_build = ContextVar("in_build", default=False)


class _Abandoned(Exception):
    def __init__(self, spare: Path) -> None:
        self.spare = spare


def pass_dead_locks(module: Any) -> None:
    if not hasattr(module, "FileBaton"):
        return
    versions = module.JIT_EXTENSION_VERSIONER.entries

    @wraps(module, "_jit_compile")
    def _compile(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, *args, **kwargs)
        name = call.arguments["name"]
        version, token = versions.get(name), _in_build.set(True)
        try:
            while True:
                try:
                    return original(*call.args, **call.kwargs)
                except _Abandoned as abandoned:
                    abandoned.spare.mkdir(exist_ok=True)
                    call.arguments["build_directory"] = str(abandoned.spare)
                # torch would take the new folder for a new version, and rename the extension.
                versions.pop(name, None)
                if version:
                    versions[name] = version
        finally:
            _in_build.reset(token)

    @wraps(module.FileBaton, "try_acquire")
    def _acquire(original: Wrapper, baton: Any) -> Any:
        acquired = original(baton)
        if acquired and _in_build.get():
            folder = Path(baton.lock_file_path).parent
            with contextlib.suppress(OSError, CheckpointError):  # The build can do without.
                (folder / dir_lock.FILE).unlink(missing_ok=True)
                dir_lock.acquire(folder, "extension build")
        return acquired

    @wraps(module.FileBaton, "release")
    def _release(original: Wrapper, baton: Any) -> None:
        if _in_build.get():
            dir_lock.release(Path(baton.lock_file_path).parent)
        original(baton)

    @wraps(module.FileBaton, "wait")
    def _wait(original: Wrapper, baton: Any) -> None:
        if _in_build.get():
            wait = _Wait(Path(baton.lock_file_path))
            poll(wait.is_over, wait.remind)
        else:
            original(baton)


def _read_claim(folder: Path) -> bytes | None:
    try:
        return fs.read_head(folder / dir_lock.FILE)
    except OSError:
        return None


def _holder(folder: Path) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return "process {pid} on {host}".format(**json.loads(_read_claim(folder) or ""))
    return "an unknown process"


class _Wait:
    def __init__(self, lock: Path) -> None:
        self._lock, self._folder = lock, lock.parent
        self._start = time.monotonic()
        self._last_alive: float | None = None

    def remind(self, waited: float) -> None:
        say_once(
            f"waiting for {_holder(self._folder)} to build an extension and release {self._lock} "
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
                f"warning: {_holder(self._folder)} left {self._lock} and shows no sign of life. "
                f"Using {spare} instead. Remove {self._folder} when no job needs it."
            )
            raise _Abandoned(spare)
        if _QUIET < (waited := time.monotonic() - self._start) < 30:  # Then `poll` reminds.
            self.remind(waited)
        return False

    def _is_abandoned(self, made: float) -> bool:
        if (before := _read_claim(self._folder)) is not None:
            if dir_lock.alive([self._folder]) or _read_claim(self._folder) != before:
                self._last_alive = time.monotonic()
                return False
            return True
        if self._last_alive:  # A disk that lags still shows the lock of a build that has ended.
            return time.monotonic() - self._last_alive > _UNCLAIMED
        return max(time.time() - made, time.monotonic() - self._start) > _UNCLAIMED
