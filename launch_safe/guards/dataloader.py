"""The `stop` guard for the workers of torch's `DataLoader`."""

import contextlib
import os
import signal
from typing import Any

from launch_safe import cluster
from launch_safe.guards.patching import Call, wraps
from launch_safe.protocol import shm
from launch_safe.util.polling import poll
from launch_safe.util.threads import start_thread

# How long a data loader's worker waits to hear that its SIGTERM was the whole job's.
_WORKER_TIMEOUT = 2.0


def spare_workers(module: Any) -> None:
    """Keep workers alive for the last save, where the scheduler sends SIGTERM to every process."""
    if not cluster.scheduler(os.environ).job_id():
        return

    @wraps(module, "_set_worker_signal_handlers")
    def _set(call: Call) -> None:
        call()
        # A thread decides, since a handler would not run while the worker is in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        with contextlib.suppress(ValueError):  # Not the main thread, so not a process of its own.
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.siginterrupt(signal.SIGTERM, False)
            start_thread("dataloader.sigterm", lambda: _watch_worker(reader))


def spare_workers_ctrl_c(module: Any) -> None:
    """Keep workers alive for the save after a Ctrl-C, which a lone rank's terminal sends to all."""
    if not shm.control().shares_terminal:
        return

    @wraps(module, "_set_worker_signal_handlers")
    def _set(call: Call) -> None:
        from launch_safe.runtime import stop  # Not while torch is being imported.

        call()
        with contextlib.suppress(ValueError):
            if stop.has_plain_sigint():
                signal.signal(signal.SIGINT, stop.interrupt_unless_saving)


def _watch_worker(reader: int) -> None:
    control, rank = shm.control(), shm.of_rank()

    def is_needed() -> bool:
        return rank.holds_sigterm and not control.ending

    def is_job_terminated() -> bool:
        return control.stop == shm.StopReason.TERMINATED

    while True:
        if signal.SIGTERM in os.read(reader, 64):
            poll(lambda: is_job_terminated() or not is_needed(), timeout=_WORKER_TIMEOUT)
            if not (is_job_terminated() and is_needed()):
                os._exit(0)  # As torch's own handler does when the rank ends a worker.
