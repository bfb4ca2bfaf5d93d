"""The `cpu_ranks` guard: ranks without a GPU join one process group.

Without a GPU or `cpu=True`, Accelerate 1.x makes every rank process 0 of 1. ACCELERATE_USE_CPU
would join them, but it turns DeepSpeed off in silence.
"""

import functools
import os
from importlib.util import find_spec
from typing import Any

from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.protocol import config

_AFTER_TORCHS_OWN = 997  # The priority of a way to load a storage. No two may be equal.


@requires(
    "PartialState.__init__(cpu) PartialState._shared_state PartialState.default_device",
    "torch.distributed",
)
def join_cpu_ranks(module: Any) -> None:
    if not config.current().job:
        return
    _load_to_numbered_cpu(module.torch)

    @wraps(module.PartialState, "__init__")
    def _init(call: Call) -> None:
        state = call[0]
        if state._shared_state or "LOCAL_RANK" not in os.environ:
            return call()
        asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        is_cpu = call["cpu"] or asked
        call["cpu"] = is_cpu or (state.default_device.type == "cpu" and not find_spec("torch_xla"))
        # A torch built with MPI would make each rank an MPI world of one, unless mpirun started it.
        if {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"} & os.environ.keys():
            return call()
        with shadowed(module.torch.distributed, is_mpi_available=lambda: False):
            return call()


@functools.cache
def _load_to_numbered_cpu(torch: Any) -> None:
    """Let `torch.load` map to `cpu:0`, which is Accelerate 1.x's name for a CPU rank's device.

    transformers 4.57 asks it to, so no job of several CPU ranks could resume.
    """
    torch.serialization.register_package(
        _AFTER_TORCHS_OWN,
        lambda storage: None,
        lambda storage, place: storage if place.startswith("cpu:") else None,
    )
