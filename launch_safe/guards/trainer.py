"""Patches to `transformers.trainer`."""

from __future__ import annotations

import os
from typing import Any

from launch_safe.coordination.team import JobTeam
from launch_safe.guards import blocks, node_flag, rank, training_args
from launch_safe.guards.patching import Wrapper, wraps


def fit_flag(module: Any) -> None:
    """Scripts change `output_dir` and the flag after building their arguments."""

    @wraps(module.Trainer, "train")
    def _train(original: Wrapper, trainer: Any, *rest: Any, **kwargs: Any) -> Any:
        args, keep = trainer.args, False
        if args.world_size > 1 and (job := rank.member()) and node_flag.forced() is None:
            blocks.carry_on()
            same_folder = JobTeam(job, "train").all_equal(os.path.abspath(args.output_dir))
            keep = not same_folder and node_flag.asked_for(args)
            if keep and not args.save_on_each_node:
                job.say_once("save_on_each_node is true again: the nodes name different folders")
        training_args.settle(args, keep)
        return original(trainer, *rest, **kwargs)
