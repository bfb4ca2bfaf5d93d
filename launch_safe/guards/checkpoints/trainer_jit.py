"""The `checkpoint` guard for `enable_jit_checkpoint`.

Upstream (5.x) lets each rank save at whichever hook follows its own timer, so ranks can enter
different collectives. A save from within a step stores random state that a resume uses twice,
and it makes the checkpoint's folder before there is anything in it.
"""

from __future__ import annotations

from typing import Any

import torch

from launch_safe.guards.checkpoints import trainer_save
from launch_safe.guards.patching import Wrapper, wraps


def agree_on_step(module: Any) -> None:
    callback_class = module.JITCheckpointCallback

    @wraps(module.CheckpointManager, "execute_jit_checkpoint")
    def _execute(original: Wrapper, manager: Any) -> None:
        manager.is_checkpoint_requested = False
        trainer_save.mark_interrupted(manager.trainer)
        manager.trainer._save_checkpoint(manager.trainer.model, trial=None)

    def too_early(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        """The save waits for the end of this step."""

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

    for hook in ("on_step_begin", "on_pre_optimizer_step"):
        wraps(callback_class, hook)(too_early)
    for hook in ("on_step_end", "on_epoch_end"):
        wraps(callback_class, hook)(when_agreed)
