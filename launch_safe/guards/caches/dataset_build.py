"""The `caches` guard for `datasets.load_dataset`.

datasets builds a missing cache in `NAME.incomplete`, under a file lock. Where locks hold within
one node only, as on Lustre with `localflock` and on most FUSE mounts, all nodes build in that
folder at once, and the first to finish takes it from the others: `FileNotFoundError`. A node that
remembers the cache as missing builds it again too, and deletes it under its readers.

Here the first rank to miss the cache builds it. The others that miss it wait on the store for that
rank alone, and then until they see its files. So the call stays one that any rank may make alone.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import disk, mounts, storage
from launch_safe.coordination import board
from launch_safe.coordination import job as jobs
from launch_safe.coordination.job import EXITED, Job
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import poll
from launch_safe.guards import deaths
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.messages import say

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
    if "://" in folder or os.path.exists(os.path.join(folder, _INFO)) or not mounts.may_lag(folder):
        return None
    job = jobs.current() if deaths.is_rank() else None
    return job if job and job.ticket.nodes > 1 else None


@contextlib.contextmanager
def _take_turn(job: Job, folder: Path, cache: str) -> Iterator[None]:
    """Run the body as the cache's one builder, or once another rank has built it."""
    with board.phase(board.BUILDING):
        while True:
            number = _builds[folder] = _builds.get(folder, 0) + 1
            build = job.rounds.under(f"dataset/{folder}/{number}")
            builder, pid = build.propose("builder", [job.rank, os.getpid()])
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
                build.set("succeeded", succeeded)


def _is_shared(job: Job, cache: str) -> bool:
    if groups := storage.ask(job, cache, warn=False):
        return groups.kind != "private"
    job.say_once(
        f"warning: cannot tell whether the nodes share {cache}, so each may build a dataset there. "
        "If they do share it, and its file locks hold within one node only, that fails: call "
        "load_dataset under main_process_first."
    )
    return False


def _await_build(job: Job, build: Store, builder: int, folder: Path) -> bool:
    """Whether it succeeded."""

    def check() -> None:
        job.check_alive(f"waiting for the dataset {folder}")
        if job.store.has(f"{EXITED}/{builder}"):
            build.propose("succeeded", False)

    def remind(waited: float) -> None:
        if build.first_to_remind():
            say(f"still waiting for {job.describe([builder])} to build {folder} ({waited:.0f} s)")

    job.wait(lambda: build.has("succeeded"), check, remind)
    return build.get("succeeded")


def _await_files(folder: Path) -> None:
    """In vain on a node that does not share the builder's disk. It then builds its own."""

    def visible() -> bool:
        disk.refresh_names(folder)
        return os.path.exists(folder / _INFO)

    poll(visible, timeout=disk.LONGEST_LAG)
