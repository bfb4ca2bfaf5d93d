"""The flag in DeepSpeed, which calls it `use_node_local_storage`."""

from __future__ import annotations

import weakref
from typing import Any

from launch_safe.coordination.team import JobTeam
from launch_safe.guards import rank, sharding
from launch_safe.guards.checkpoints import saving
from launch_safe.guards.flag import node_flag
from launch_safe.guards.ordering import blocks
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.paths import absolute

_asked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def fit_flag(module: Any) -> None:
    """DeepSpeed picks its writers when the engine is built, before any path is known."""
    engine_class = module.DeepSpeedEngine
    choose_writers = engine_class._configure_checkpointing

    @wraps(engine_class, "save_checkpoint")
    def _save(original: Wrapper, engine: Any, *args: Any, **kwargs: Any) -> Any:
        folder = bind(original, engine, *args, **kwargs).arguments["save_dir"]
        now = bool(engine.use_node_local_storage())
        # With NVMe offload the flag also names folders, and a resume must find the same ones.
        if folder and not getattr(engine, "zero_nvme_offload_optimizer", bool)():
            value = _fitting(engine, _asked.setdefault(engine, now), absolute(folder))
            if value != now:
                engine._config.use_node_local_storage = value
                engine.save_non_zero_checkpoint = False
                unused = [None] * (choose_writers.__code__.co_argcount - 1)  # In old releases.
                choose_writers(engine, *unused)
        return original(engine, *args, **kwargs)


def _fitting(engine: Any, asked: bool, folder: str) -> bool:
    if save := saving.current():
        if save.place.sites > 1:
            return asked  # The commit brings every disk what it lacks.
        folder = absolute(save.place.folder)
    elif (job := rank.member()) and node_flag.forced() is None:
        blocks.carry_on()
        if not JobTeam(job, "save_checkpoint").all_equal(folder):
            return asked
    # With the flag on, only local rank 0 writes model files: too few for a split model.
    return node_flag.settle("use_node_local_storage", asked, folder, sharding.by_engine(engine))
