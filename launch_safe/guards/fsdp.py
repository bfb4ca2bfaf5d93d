"""The `resume` guard for what Accelerate loads into FSDP1.

From a sharded state dict, Accelerate 1.15 and 1.16 read only the state that the optimizer already
has. A new optimizer has none, so Adam's moments start from zero, and nothing says so.

PEFT 0.22 takes a model inside FSDP1's wrapper for one without a `PeftModel`. It drops the prefix
from the adapter's names, and so loads none of it. It also finds those names in the model's state
dict, which in the full type only rank 0 gets.
"""

from pathlib import Path
from typing import Any

import torch

from launch_safe.guards.patching import Call, requires, shadowed, wraps

_KEY = "optimizer"
_WRAPPER, _PEFT = "_fsdp_wrapped_module.", "base_model.model."


@requires("load_fsdp_model(model)")
def load_adapter(module: Any) -> None:
    @wraps(module, "load_fsdp_model")
    def _load(call: Call) -> Any:
        model = call["model"]
        wrapped = (name.startswith(_WRAPPER + _PEFT) for name, _ in model.named_parameters())
        if not (call.get("adapter_only") and any(wrapped)):
            return call()
        load = model.load_state_dict

        def with_prefix(weights: dict[str, Any], *rest: Any, **more: Any) -> Any:
            names = [[_PEFT + name.removeprefix(_PEFT) for name in weights]]
            torch.distributed.broadcast_object_list(names)
            return load(dict(zip(names[0], weights.values())), *rest, **more)

        with shadowed(model, load_state_dict=with_prefix):
            return call()


@requires("load_fsdp_optimizer(fsdp_plugin,accelerator,optimizer,model,input_dir,optimizer_index)")
def load_optimizer(module: Any) -> None:
    @wraps(module, "load_fsdp_optimizer")
    def _load(call: Call) -> Any:
        result = call()
        plugin, optimizer = call["fsdp_plugin"], call["optimizer"]
        is_sharded = "SHARDED_STATE_DICT" in str(plugin.state_dict_type)
        affected = is_sharded and getattr(plugin, "fsdp_version", 1) == 1
        if affected and call.get("use_dcp", True) and _is_empty(optimizer, call["accelerator"]):
            folder, name = Path(call["input_dir"]), f"{_KEY}_{call['optimizer_index']}"
            folder = folder if folder.name == name else folder / name
            _fill(optimizer, call["model"], plugin, folder)
        return result


def _is_empty(optimizer: Any, accelerator: Any) -> bool:
    """Ask all ranks, since one may hold no part of any trainable weight."""
    has_state = torch.tensor(int(any(optimizer.state.values())), device=accelerator.device)
    torch.distributed.all_reduce(has_state)
    return not has_state.item()


def _fill(optimizer: Any, model: Any, plugin: Any, folder: Path) -> None:
    """Use torch's own loader, which takes the list of what to load from the files."""
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint import optimizer as loader
    from torch.distributed.fsdp import FullyShardedDataParallel

    reader = FileSystemReader(folder)
    saved = reader.read_metadata().state_dict_metadata
    if not any(key.startswith(f"{_KEY}.state.") for key in saved):  # Such as plain SGD.
        return
    split = loader._create_chunk_sharded_tensor

    def split_like_model(tensor: Any, **how: Any) -> Any:
        """Split as the model is: the loader uses all ranks, but hybrid FSDP one node's."""
        own = {"rank": model.rank, "world_size": model.world_size, "pg": model.process_group}
        return split(tensor, **{**how, **own})

    configs = plugin.state_dict_config, plugin.optim_state_dict_config
    with FullyShardedDataParallel.state_dict_type(model, plugin.state_dict_type, *configs):
        with shadowed(loader, _create_chunk_sharded_tensor=split_like_model):
            state = loader.load_sharded_optimizer_state_dict(model.state_dict(), _KEY, reader)[_KEY]
        flat = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state)
        optimizer.load_state_dict(flat)
