"""The `main_process_first` guard, for transformers and Accelerate alike.

Upstream, in every version, lets one leader per node go first, so that they collide on a shared
file system, or one per job, so that all ranks collide on node-local ones. The others wait in a
barrier that times out, and transformers releases them onto half-made work when the leader raises.
`distributed/leader_first.py` has the order that takes its place.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.job import Job, say_once
from launch_safe.distributed.leader_first import LeaderFirst
from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.protocol import ranks, reports, shm
from launch_safe.runtime import collectives, context
from launch_safe.util import fs
from launch_safe.util.paths import absolute

Upstream = Callable[[], AbstractContextManager[Any]]

_MAX_PATHS = 256
_WRITING = os.O_WRONLY | os.O_RDWR
_TARGET_OF = {"os.mkdir": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}
# The collective count at the start of each body that this rank is in.
_open_bodies: list[tuple[int, int]] = []
# A file, so that forked workers add to it too.
_journal: int | None = None
_calls: Counter[str] = Counter()  # by the fingerprint of the dataset that they start from


def order_in_accelerate(module: Any) -> None:
    """Patch `PartialState`, to which `Accelerator` and `AcceleratorState` hand their blocks."""
    state = module.PartialState
    wraps(state, "main_process_first")(lambda call: _ordered(call, call[0], local=False))
    wraps(state, "local_main_process_first")(lambda call: _ordered(call, call[0], local=True))


@requires("TrainingArguments.main_process_first(local) TrainingArguments.distributed_state")
def order_in_transformers(module: Any) -> None:
    @wraps(module.TrainingArguments, "main_process_first")
    def _block(call: Call) -> Any:
        return _ordered(call, call[0].distributed_state, bool(call["local"]))


class _Host:
    """Gives `LeaderFirst` what it needs from torch and from the file system."""

    def __init__(self, job: Job, upstream: Upstream) -> None:
        self._job, self._upstream = job, upstream

    def barrier(self) -> None:
        with self._upstream():  # With an empty body, this is one barrier on every rank.
            pass

    @contextlib.contextmanager
    def watch_collectives(self, seen: Callable[[], None]) -> Iterator[None]:
        watcher = collectives.Watcher(seen)
        try:
            yield
        finally:
            watcher.stop()
            if watcher.seen():
                watcher.fire()

    def when_caught(self, callback: Callable[[], None]) -> None:
        collectives.when_caught(callback)

    @contextlib.contextmanager
    def record_writes(self) -> Iterator[dict[str, int]]:
        """Fill the map with the sizes of what the body writes to mounts that may lag."""
        global _journal
        _listen()
        save = torch.save

        @functools.wraps(save)
        def noted_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            _note(f)  # torch opens the file in C++, out of the audit hook's sight.
            return save(obj, f, *args, **kwargs)

        written: dict[str, int] = {}
        with tempfile.TemporaryFile("a+b", buffering=0) as journal:
            _journal, torch.save = journal.fileno(), noted_save
            try:
                yield written
            finally:
                _journal = None
                if torch.save is noted_save:
                    torch.save = save
            journal.seek(0)
            paths = dict.fromkeys(map(os.fsdecode, reversed(journal.read().split(b"\0")[:-1])))
        for path in paths:
            if (size := _size(path)) is not None and fs.may_lag(path):
                written[path] = size
                if len(written) == _MAX_PATHS:
                    break

    def await_writes(self, written: dict[str, int]) -> None:
        """Wait until this node sees the files that rank 0 has just written.

        A network file system remembers for up to a minute that a file was missing. A script that
        looked for its cache before the block would miss it again inside, and build it twice.
        """
        job = self._job
        hidden = {path: size for path, size in written.items() if not _visible(path, size)}
        hidden = {path: size for path, size in hidden.items() if _shared_with_rank_0(job, path)}
        if not hidden:
            return

        def sees_all() -> bool:
            return all(_visible(*item) for item in hidden.items())

        root, folders = os.path.commonpath(list(hidden)), {Path(path).parent for path in hidden}
        if not fs.wait_for(Path(root), sees_all, folders):
            job.say_once(
                f"warning: {job.describe([job.rank])} still does not see all that rank 0 wrote in "
                f"{root} after {fs.LONGEST_LAG:.0f} s. Continuing.",
                topic="lag",
            )


def _count() -> tuple[int, int] | None:
    if collectives.counted_late():
        say_once("warning: with TORCH_DISTRIBUTED_DEBUG=DETAIL, main_process_first is upstream's")
        return None
    try:
        return collectives.count()
    except AttributeError as error:
        reports.send(reports.GUARD_OFF + "main_process_first", f"torch has changed: {error!r}")
        return None


@contextlib.contextmanager
def _ordered(upstream: Upstream, state: Any, local: bool) -> Iterator[None]:
    """Run `upstream`'s block in the right order. `state` is Accelerate's `PartialState`."""
    if context.is_worker():
        yield
        return
    job = context.joined_job() if state is not None and state.num_processes > 1 else None
    count = _count() if job else None
    with shm.phase(shm.Phase.LEADING), contextlib.ExitStack() as stack:
        if job and count is not None and not _open_bodies:
            collectives.note_caught()
            first = state.is_local_main_process if local else state.is_main_process
            stack.enter_context(LeaderFirst(job, _Host(job, upstream), local, first).block())
            _open_bodies.append(collectives.count())
            stack.callback(_open_bodies.pop)
        # Nested in a body that still has its turn, the order is already right.
        elif not _open_bodies or _open_bodies[-1] != count:
            stack.enter_context(upstream())
        yield


def _note(path: Any) -> None:
    if _journal is not None and isinstance(path, (str, bytes, os.PathLike)):
        with contextlib.suppress(OSError):
            os.write(_journal, os.fsencode(absolute(os.fsdecode(path))) + b"\0")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _journal is None:
        return
    if event == "open" and args[2] & _WRITING:
        _note(args[0])
    elif event in _TARGET_OF:
        _note(args[_TARGET_OF[event]])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _size(path: str) -> int | None:
    try:
        return 0 if os.path.isdir(path) else os.path.getsize(path)
    except OSError:
        return None


def _visible(path: str, size: int) -> bool:
    seen = _size(path)
    return seen is not None and seen >= size


def _shared_with_rank_0(job: Job, path: str) -> bool:
    while not os.path.isdir(path := os.path.dirname(path)):
        pass
    groups = storage_groups.measure(job, path, warn=False) if fs.may_lag(path) else None
    return bool(groups and groups.of_node[job.config.node] == 0)


@requires("Dataset._fingerprint Dataset.cache_files is_caching_enabled")
def report_misses(module: Any) -> None:
    """Warn when a rank in a block cannot use what an earlier one cached with datasets.

    datasets names the result of `map` and the like by a hash of the function and its arguments. If
    they pickle differently in each process, every rank gets another name and does the work again.
    The ranks are not given one name, since the function may really differ between them.
    """

    @wraps(module.Dataset, "_get_cache_file_path")
    def _path(call: Call) -> Any:
        dataset, fingerprint, job = call[0], call[1], context.joined_job() if _open_bodies else None
        if job and dataset.cache_files and module.is_caching_enabled():
            results = job.rounds.under(ranks.DATASET_RESULTS.of(dataset._fingerprint))
            is_new = results.propose(ranks.RESULT_WRITER.of(fingerprint), job.rank) == job.rank
            # The nodes' leaders may run side by side, so any of them may be first at each call.
            _calls[dataset._fingerprint] += 1
            key = ranks.FIRST_RESULT.of(_calls[dataset._fingerprint])
            first, theirs = results.propose(key, (job.rank, fingerprint))
            if is_new and theirs != fingerprint:
                say_once(
                    f"warning: {job.describe([job.rank])} missed the datasets cache that "
                    f"{job.describe([first])} filled in main_process_first, and does the work "
                    "again: the function given to `map` or `filter`, or an argument, has another "
                    "hash in each process. Make it picklable and the same on all ranks, or pass "
                    "`new_fingerprint`.",
                    topic="datasets cache missed",
                )
        return call()
