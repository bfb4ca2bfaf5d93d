"""The order of a block, for transformers and Accelerate alike.

Upstream, in every version, lets one leader per node go first, so that they collide on a shared
disk, or one per job, so that all ranks collide on private disks. The others wait in a barrier
that times out, and transformers releases them onto half-made work when the leader raises.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from launch_safe.coordination import board, reports
from launch_safe.coordination.job import Job
from launch_safe.coordination.leader_first import LeaderFirst
from launch_safe.guards import collectives, rank
from launch_safe.guards.ordering import written
from launch_safe.guards.patching import Wrapper, bind, wraps

Upstream = Callable[[], AbstractContextManager[Any]]

# A leader that is still running its script this long after raising has caught the exception.
_SURVIVAL = 60.0

# The collective count at the start of each body that this rank is in.
_open_bodies: list[tuple[int, int]] = []
_after_raise: list[collectives.Watcher] = []


def order_in_accelerate(module: Any) -> None:
    """`Accelerator` and `AcceleratorState` both hand their blocks on to `PartialState`."""

    @wraps(module.PartialState, "main_process_first")
    def _global(original: Wrapper, state: Any) -> Any:
        return _ordered(lambda: original(state), state, local=False)

    @wraps(module.PartialState, "local_main_process_first")
    def _local(original: Wrapper, state: Any) -> Any:
        return _ordered(lambda: original(state), state, local=True)


def order_in_transformers(module: Any) -> None:
    @wraps(module.TrainingArguments, "main_process_first")
    def _block(original: Wrapper, args: Any, *rest: Any, **kwargs: Any) -> Any:
        local = bind(original, args, *rest, **kwargs).arguments["local"]
        return _ordered(
            lambda: original(args, *rest, **kwargs), args.distributed_state, bool(local)
        )


class _Torch:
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

    def when_carrying_on(self, callback: Callable[[], None]) -> None:
        _after_raise.append(collectives.Watcher(callback, lambda waited: waited > _SURVIVAL))

    def record_writes(self) -> AbstractContextManager[dict[str, int]]:
        return written.record()

    def await_writes(self, paths: dict[str, int]) -> None:
        written.await_visible(self._job, paths)


def in_body() -> bool:
    return bool(_open_bodies)


def carry_on() -> None:
    """This rank is about to wait for others, so it has outlived any exception in a body."""
    while _after_raise:
        watcher = _after_raise.pop()
        watcher.stop()
        watcher.fire()


def _count() -> tuple[int, int] | None:
    if collectives.counted_late():
        rank.say_once(
            "warning: with TORCH_DISTRIBUTED_DEBUG=DETAIL, main_process_first is upstream's"
        )
        return None
    try:
        return collectives.count()
    except AttributeError as error:
        reports.send(reports.GUARD_OFF + "main_process_first", f"torch has changed: {error!r}")
        return None


@contextlib.contextmanager
def _ordered(upstream: Upstream, state: Any, local: bool) -> Iterator[None]:
    """`upstream`'s block, in the right order. `state` is Accelerate's `PartialState`."""
    job = rank.member() if state is not None and state.num_processes > 1 else None
    count = _count() if job else None
    block: AbstractContextManager[Any]
    if rank.is_worker() or (_open_bodies and _open_bodies[-1] == count):
        # Nested in a body that still has its turn, the order is already right.
        block = contextlib.nullcontext()
    elif not job or count is None or _open_bodies:
        block = upstream()
    else:
        carry_on()
        first = state.is_local_main_process if local else state.is_main_process
        block = LeaderFirst(job, _Torch(job, upstream), local, first).block()
        with board.phase(board.LEADING), block:
            _open_bodies.append(collectives.count())
            try:
                yield
            finally:
                _open_bodies.pop()
        return
    with contextlib.nullcontext() if rank.is_worker() else board.phase(board.LEADING), block:
        yield
