"""Importing this lets Accelerate engage FSDP on CPU ranks, over gloo. With a GPU it does nothing.

Accelerate takes its FSDP branch only for ranks that have accelerators, so the ranks pass for such
while its state is built. Import it before the first `TrainingArguments` or `Accelerator`.
FSDP1 also needs `sync_module_states` off, which torch refuses on a CPU.
"""

import contextlib
import functools

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp._flat_param import FlatParamHandle

_build = AcceleratorState.__init__


@functools.wraps(_build)
def _build_with_fsdp(state, *args, **kwargs):
    if (plugin := kwargs.get("fsdp_plugin")) is not None:
        ranks = PartialState(kwargs.get("cpu", False))
        if ranks.distributed_type == DistributedType.MULTI_CPU:
            ranks.distributed_type = DistributedType.MULTI_GPU
            ranks.device = torch.device("cpu")  # FSDP1 takes `cpu:0` for another device.
            # FSDP1 moves what it gathers to the CPU, and then frees or reuses the old buffer.
            # Here that is the only copy.
            FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
            plugin.optim_state_dict_config.offload_to_cpu = False
    _build(state, *args, **kwargs)


AcceleratorState.__init__ = _build_with_fsdp
