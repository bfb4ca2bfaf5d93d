"""The flag in Trainer."""

from __future__ import annotations

import threading
from typing import Any

from launch_safe.coordination.team import JobTeam
from launch_safe.guards import rank, sharding
from launch_safe.guards.checkpoints import saving
from launch_safe.guards.flag import node_flag, training_args
from launch_safe.guards.ordering import blocks
from launch_safe.guards.patching import Wrapper, wraps
from launch_safe.paths import absolute

_saver = threading.local()


def fit_flag(module: Any) -> None:
    """Scripts change `output_dir` and the flag after building their arguments."""
    _save_weights_on_each_node(module)

    @wraps(module.Trainer, "train")
    def _train(original: Wrapper, trainer: Any, *rest: Any, **kwargs: Any) -> Any:
        args, keep = trainer.args, False
        if args.world_size > 1 and (job := rank.member()) and node_flag.forced() is None:
            blocks.carry_on()
            same_folder = JobTeam(job, "train").all_equal(absolute(args.output_dir))
            keep = not same_folder and node_flag.asked_for(args)
            if keep and not args.save_on_each_node:
                job.say_once("save_on_each_node is true again: the nodes name different folders")
        training_args.settle(args, keep)
        return original(trainer, *rest, **kwargs)


def _save_weights_on_each_node(module: Any) -> None:
    """In 5.x `save_pretrained` writes on global rank 0 alone, whatever the flag says."""
    model_class, seam = module.PreTrainedModel, "should_save_on_this_rank"
    if not hasattr(model_class, seam):
        return

    @wraps(model_class, seam)
    def _should_save(original: Wrapper, model: Any, is_main_process: bool) -> bool:
        return (
            is_main_process
            if getattr(_saver, "active", False)
            else original(model, is_main_process)
        )

    @wraps(module.Trainer, "_save")
    def _save(original: Wrapper, trainer: Any, *rest: Any, **kwargs: Any) -> Any:
        split = sharding.by_arguments(trainer.args) or sharding.by_transformers(trainer)
        # Within a checkpoint, the commit copies rank 0's weights.
        _saver.active = trainer.args.should_save and not split and not saving.current()
        try:
            return original(trainer, *rest, **kwargs)
        finally:
            _saver.active = False
