"""Patches to `accelerate.state`."""

from __future__ import annotations

import os
from typing import Any

from launch_safe import variables
from launch_safe.guards import blocks
from launch_safe.guards.patching import Wrapper, wraps


def order_blocks(module: Any) -> None:
    """`Accelerator` and `AcceleratorState` both hand their blocks on to `PartialState`."""

    @wraps(module.PartialState, "main_process_first")
    def _global(original: Wrapper, state: Any) -> Any:
        return blocks.ordered(lambda: original(state), state, local=False)

    @wraps(module.PartialState, "local_main_process_first")
    def _local(original: Wrapper, state: Any) -> Any:
        return blocks.ordered(lambda: original(state), state, local=True)


def join_cpu_ranks(module: Any) -> None:
    """Without a GPU or `cpu=True`, Accelerate 1.x makes every rank process 0 of 1.

    ACCELERATE_USE_CPU would join them too, but it turns DeepSpeed off in silence.
    """
    if variables.JOB not in os.environ:
        return

    @wraps(module.PartialState, "__init__")
    def _init(original: Wrapper, state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> None:
        if not cpu and not state._shared_state and "LOCAL_RANK" in os.environ:
            cpu = state.default_device.type == "cpu" and not _has_xla()
        original(state, cpu, *args, **kwargs)


def _has_xla() -> bool:
    from importlib.util import find_spec

    return find_spec("torch_xla") is not None
