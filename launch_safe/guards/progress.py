"""The `progress` guard: each rank keeps its step and phase in shared memory, for its launcher.

No upstream version says anything when a job hangs, until a collective times out.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from types import FrameType
from typing import Any

from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.protocol import config, shm
from launch_safe.protocol.shm import Phase
from launch_safe.runtime import collectives
from launch_safe.util import stacks
from launch_safe.util.polling import poll
from launch_safe.util.threads import repeat

_INTERVAL = 0.2
_SMOOTHING = 0.02
_CONNECT_TIMEOUT = 3.0
_ENDLESS = 1e15  # steps


def _as_phase(owner: Any, phase: Phase, *methods: str) -> None:
    @wraps(owner, *(method for method in methods if hasattr(owner, method)))
    def _in_phase(call: Call) -> Any:
        with shm.phase(phase):
            return call()


def follow_accelerator(module: Any) -> None:
    _as_phase(module.Accelerator, Phase.SAVING, "save_state", "save_model")
    _as_phase(module.Accelerator, Phase.LOADING, "load_state")


@requires("Trainer.train(resume_from_checkpoint)")
def follow_trainer(module: Any) -> None:
    # This module is loaded while torch is being imported, and that one imports torch.
    from launch_safe.guards.trainer import around_train

    trainer_class, handler_class = module.Trainer, module.CallbackHandler
    _as_phase(trainer_class, Phase.EVALUATING, "evaluate", "predict", "_evaluate")
    _as_phase(trainer_class, Phase.SAVING, "_save_checkpoint", "save_model", "push_to_hub")
    _as_phase(trainer_class, Phase.SAVING, "_finish_current_push")
    _as_phase(trainer_class, Phase.LOADING, "_load_best_model")
    _as_phase(handler_class, Phase.SAVING, "on_save")
    _as_phase(handler_class, Phase.EVALUATING, "on_evaluate")
    _as_phase(handler_class, Phase.RUNNING, "on_train_end")

    def _train(call: Call, _: object) -> Iterator[None]:
        with shm.phase(Phase.LOADING if call["resume_from_checkpoint"] else Phase.RUNNING):
            yield

    around_train(module, _train)

    @wraps(handler_class, "call_event")
    def _event(call: Call) -> Any:
        own, event, state = shm.own(), call[1], call[3]
        own.progress_count += 1
        if event == "on_step_end":
            own.step = state.global_step
        elif event == "on_step_begin":
            own.enter(Phase.TRAINING)
        elif event == "on_train_begin":
            own.step, own.has_loss = state.global_step, False
            own.steps = int(state.max_steps) if 0 < state.max_steps < _ENDLESS else 0
            own.enter(Phase.REPLAYING if state.global_step else Phase.TRAINING)
        elif event == "on_log" and isinstance(logs := call.kwargs.get("logs"), dict):
            loss = logs.get("loss")
            if isinstance(loss, float):  # To read a tensor would wait for the GPU.
                # Trainer leaves a NaN out of its mean, so a training that has diverged logs 0.
                norm = logs.get("grad_norm")
                has_diverged = not loss and isinstance(norm, float) and not math.isfinite(norm)
                own.loss, own.has_loss = math.nan if has_diverged else loss, True
        return call()


def follow_collectives(module: Any) -> None:
    """Sample the collectives, the only sign of progress in a script that has no Trainer."""

    @wraps(module, "init_process_group")
    def _init(call: Call) -> Any:
        result = call()
        if module.get_world_size() > 1:
            _start_sampling()
        return result


@functools.cache
def _start_sampling() -> None:
    repeat("collectives.sampler", _Sampler().sample, _INTERVAL)


class _Sampler:
    """Copies the state of this rank's collectives to shared memory."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._state, self._main = shm.own(), threading.main_thread().ident or 0
        self._nccl = collectives.of_nccl(self._torch)
        self._recorders = self._nccl, collectives.of_gloo(self._torch)
        self._count: tuple[int, int] | None = None

    def sample(self) -> None:
        own, in_world = self._state, set[int]()
        moved = any([recorder.update() for recorder in self._recorders])
        with contextlib.suppress(Exception):  # There is no group just now.
            own.collectives = sum(collectives.in_world_groups().values())
            in_world, count = collectives.last_in_world_groups(), collectives.count()
            moved, self._count = moved or count != self._count, count
        if moved:
            own.progress_count += 1
        stalled = [recorder for recorder in self._recorders if recorder.stalled_for()]
        own.stalled_for = max((recorder.stalled_for() for recorder in stalled), default=0)
        own.stalled_in_world = any(in_world.intersection(each.unfinished) for each in stalled)
        own.sampled_at = time.time()
        own.waiting += _SMOOTHING * (self._waits() - own.waiting)

    def _waits(self) -> bool:
        frames = _frames(_current_frames().get(self._main))
        if self._torch.cuda.is_initialized():  # Then `backward` only queues work.
            return bool(self._nccl.unfinished) or stacks.in_collective(frames)
        return stacks.may_wait(frames)


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 deadlocks if a collection within this call frees a `threading.local`."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _frames(frame: FrameType | None) -> list[stacks.Frame]:
    frames = []
    while frame:
        frames.append(stacks.Frame(frame.f_code.co_filename, "", frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def _is_free_here(host: str, port: int) -> bool:
    """Return whether `host` is this machine, and nothing on it listens on `port`."""
    try:
        socket.create_server(("", port)).close()
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        return False
    for family, _, _, _, address in addresses:
        with contextlib.suppress(OSError), socket.create_server(address, family=family):
            return True
    return False


def _refuses(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT).close()
    except OSError as error:  # Any other error is left to torch.
        return isinstance(error, ConnectionRefusedError)
    return False


def _await_server(host: str, port: int, timeout: timedelta) -> None:
    """Wait for the port. The signal for a stack breaks torch's own wait, which is fatal in 2.1."""
    if not poll(lambda: not _refuses(host, port), timeout=timeout.total_seconds()):
        raise RuntimeError(
            f"Timed out waiting for {host} to listen on port {port}, where the script puts its "
            "process group. Rank 0 must run on that host, and make the same call."
        )


def _serve(module: Any, host: str, port: int, world_size: int, timeout: timedelta) -> Any:
    """Host the store, and return when all ranks have connected."""
    return module.TCPStore(host, port, world_size, True, timeout, multi_tenant=True)


@requires("_create_c10d_store(hostname,port,rank) TCPStore")
def host_store(module: Any) -> None:
    """Serve a process group that the script puts on a port of its own.

    Under torchrun's variables, torch 2.1 to 2.13 assume that the launcher hosts the store, wherever
    the script says it is. With `tcp://host:port` or a changed MASTER_PORT nobody does, and all
    ranks wait in `init_process_group`. Without a launcher rank 0 would host it, so here it does.
    """

    @wraps(module, "_create_c10d_store")
    def _create(call: Call) -> Any:
        hostname, port, rank, world_size, timeout = (call[n] for n in range(5))
        expects_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not expects_launcher or not 0 < port < 1 << 16:
            return call()
        if rank != 0 or not _is_free_here(hostname, port):
            job = config.current().job
            if not job or port != job.port:  # The launcher serves that one.
                _await_server(hostname, port, timeout)
            return call()
        # The server stands in for rank 0's client, so that it closes with the group. A later group
        # on this port would otherwise find the keys of this one.
        server = _serve(module, hostname, port, world_size, timeout)
        with shadowed(module, TCPStore=lambda *_, **__: server):
            return call()
