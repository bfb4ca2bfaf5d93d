"""The `checkpoint` guard for `enable_jit_checkpoint`.

Upstream (5.x) lets each rank save at whichever hook follows its own timer, so ranks can enter
different collectives. Its save before the optimizer step stores the next step's random state,
and it makes the checkpoint's folder before there is anything in it.
"""

from __future__ import annotations

from typing import Any

import torch

from launch_safe.guards.patching import Wrapper, wraps


def agree_on_step(module: Any) -> None:
    callback_class = module.JITCheckpointCallback

    @wraps(module.CheckpointManager, "execute_jit_checkpoint")
    def _execute(original: Wrapper, manager: Any) -> None:
        manager.is_checkpoint_requested = False
        manager.trainer._save_checkpoint(manager.trainer.model, trial=None)

    @wraps(callback_class, "on_pre_optimizer_step")
    def _too_early(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        """The end of this step follows at once."""

    def when_agreed(original: Wrapper, callback: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        manager = callback.jit_manager
        if not manager:
            return None
        requested = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
        if args.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_reduce(requested, torch.distributed.ReduceOp.MAX)
        if not requested.item():
            return None
        manager.is_checkpoint_requested = True
        result = original(callback, args, *rest, **kwargs)
        manager.is_checkpoint_requested = False  # This rank's own timer may have fired meanwhile.
        return result

    for hook in ("on_step_begin", "on_step_end", "on_epoch_end"):
        wraps(callback_class, hook)(when_agreed)
