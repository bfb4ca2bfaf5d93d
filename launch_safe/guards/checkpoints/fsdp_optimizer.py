"""The `resume` guard for an FSDP1 optimizer that was saved as a sharded state dict.

Accelerate 1.15 and 1.16 ask the files only for the state that the optimizer already has. A new
optimizer has none, so Adam's moments start from zero, and nothing says so.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from launch_safe.guards.patching import Wrapper, bind, wraps

_KEY = "optimizer"


def load_state(module: Any) -> None:
    @wraps(module, "load_fsdp_optimizer")
    def _load(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, *args, **kwargs).arguments
        result = original(*args, **kwargs)
        plugin, optimizer = call["fsdp_plugin"], call["optimizer"]
        is_sharded = "SHARDED_STATE_DICT" in str(plugin.state_dict_type)
        affected = is_sharded and getattr(plugin, "fsdp_version", 1) == 1
        if affected and call.get("use_dcp", True) and _is_empty(optimizer, call["accelerator"]):
            folder, name = Path(call["input_dir"]), f"{_KEY}_{call['optimizer_index']}"
            _fill(
                optimizer, call["model"], plugin, folder if folder.name == name else folder / name
            )
        return result


def _is_empty(optimizer: Any, accelerator: Any) -> bool:
    """On all ranks, since one may hold no part of any trainable weight."""
    import torch

    has_state = torch.tensor(int(any(optimizer.state.values())), device=accelerator.device)
    torch.distributed.all_reduce(has_state)
    return not has_state.item()


def _fill(optimizer: Any, model: Any, plugin: Any, folder: Path) -> None:
    """With torch's own loader, which takes the list of what to load from the files."""
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel

    reader = FileSystemReader(folder)
    saved = reader.read_metadata().state_dict_metadata
    if not any(key.startswith(f"{_KEY}.state.") for key in saved):  # Such as plain SGD.
        return
    configs = plugin.state_dict_config, plugin.optim_state_dict_config
    with FullyShardedDataParallel.state_dict_type(model, plugin.state_dict_type, *configs):
        state = load_sharded_optimizer_state_dict(model.state_dict(), _KEY, reader)[_KEY]
        flat = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state)
        optimizer.load_state_dict(flat)
