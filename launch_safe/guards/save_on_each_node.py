"""The `save_on_each_node` guard: sets the flag to what fits the file system at each path.

Upstream, in every version, takes the script's word. True on a shared file system makes the node
leaders write the same files at once; false on node-local ones leaves every other node empty.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.job import current_job, say_once
from launch_safe.guards import sharding
from launch_safe.guards.patching import Call, requires, shadowed, wraps
from launch_safe.guards.trainer import FLAG, around_train
from launch_safe.protocol import ranks, variables
from launch_safe.runtime import context, session
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

_REASONS = {
    "shared": "all nodes share {path}, so one rank writes",
    "private": "each node has its own {path}, so each writes",
    "partly shared": "some nodes share {path}, and their leaders would write the same files",
}
# How long a node's leader waits to learn whether rank 0 saves to the same path.
_SAME_PATH_WAIT = 60.0

# For each object that has the flag, by id: what the script asked for, and what we set. It is
# kept apart from the object, which upstream pickles and prints.
_flags: dict[int, tuple[bool, bool]] = {}
_thread = threading.local()
_saves = itertools.count(1)
_asked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def asked_for(holder: Any) -> bool:
    """Return the script's own `save_on_each_node`, also if it has set the field since we did."""
    now = bool(holder.save_on_each_node)
    asked, ours = _flags.get(id(holder), (now, now))
    return asked if now == ours else now


def apply(holder: Any, asked: bool, value: bool) -> None:
    if id(holder) not in _flags:
        weakref.finalize(holder, _flags.pop, id(holder), None)
    _flags[id(holder)] = asked, value
    holder.save_on_each_node = value


def forced() -> bool | None:
    return {"true": True, "false": False}.get(os.environ.get(variables.SAVE_ON_EACH_NODE, ""))


def settle(name: str, asked: bool, path: str | os.PathLike[str], sharded: bool = False) -> bool:
    """Return the value to use in place of `asked`. Any one rank may call this.

    `sharded`: only rank 0 gets the whole model, so other writers would save empty tensors.
    """
    value, reason = forced(), f"{variables.SAVE_ON_EACH_NODE} says so"
    if value is None:
        value, reason = _measure(asked, absolute(path), sharded)
    if value != asked:
        text = f"{name} is {str(value).lower()} in place of the script's {str(asked).lower()}"
        say_once(f"{text}: {reason}", topic=text)
    return value


def _measure(asked: bool, path: str, sharded: bool) -> tuple[bool, str]:
    job = current_job()
    if not job or job.config.local_mains == 1 or not (groups := storage_groups.measure(job, path)):
        return asked, ""
    # Upstream makes a writer of each rank whose LOCAL_RANK is 0. Each needs its own storage.
    fits = groups.count == job.config.local_mains
    if fits and sharded:
        return asked, ""
    kind = "partly shared" if groups.kind == "private" and not fits else groups.kind
    return fits, _REASONS[kind].format(path=path)


@requires(FLAG)
def fit_in_arguments(module: Any) -> None:
    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(call: Call) -> None:
        call()
        _settle_arguments(call[0])

    @wraps(module.TrainingArguments, "set_save")
    def _set_save(call: Call) -> Any:
        args, result = call[0], call()
        apply(args, bool(args.save_on_each_node), bool(args.save_on_each_node))
        _settle_arguments(args)
        return result


def _settle_arguments(args: Any, keep: bool = False) -> None:
    """Fit the flag to the output folder, or with `keep` go back to the script's value."""
    asked = value = asked_for(args)
    if args.output_dir is not None and not keep:
        folder = os.path.expanduser(args.output_dir)
        value = settle("save_on_each_node", asked, folder, sharding.by_arguments(args))
    changes = value != bool(args.save_on_each_node)
    apply(args, asked, value)
    # transformers copies a true flag into DeepSpeed's config, and never clears it.
    if changes and (config := getattr(args, "hf_deepspeed_config", None)):
        config.config.setdefault("checkpoint", {})["use_node_local_storage"] = value


@requires(FLAG, "TrainingArguments.should_save")
def fit_in_trainer(module: Any) -> None:
    around_train(module, _settle_again)
    if not hasattr(module.PreTrainedModel, "should_save_on_this_rank"):
        return

    # In 5.x `save_pretrained` writes on global rank 0 alone, whatever the flag says.
    @wraps(module.PreTrainedModel, "should_save_on_this_rank")
    def _should_save(call: Call) -> Any:
        return call[1] if getattr(_thread, "saves_weights", False) else call()

    @wraps(module.Trainer, "_save")
    def _save(call: Call) -> Any:
        args = call[0].args
        split = sharding.by_arguments(args) or sharding.by_transformers(call[0])
        # Within a checkpoint, the commit copies rank 0's weights.
        saves = args.should_save and not split and not session.current_save()
        with shadowed(_thread, saves_weights=saves):
            return call()


def _settle_again(call: Call, _: object) -> Iterator[None]:
    """Settle the flag at `train()`: scripts change it and `output_dir` after building them."""
    args, keep = call[0].args, False
    if args.world_size > 1 and forced() is None and (group := context.all_ranks("train")):
        keep = not group.all_equal(absolute(args.output_dir)) and asked_for(args)
        if keep and not args.save_on_each_node:
            group.say_once("save_on_each_node is true again: the nodes name different folders")
    _settle_arguments(args, keep)
    yield


@requires(
    "Accelerator.project_configuration ProjectConfiguration.automatic_checkpoint_naming",
    "ProjectConfiguration.save_on_each_node Accelerator.project_dir Accelerator.save(f)",
    "Accelerator.save_state(output_dir) Accelerator.save_model(save_directory)",
)
def fit_in_accelerator(module: Any) -> None:
    """Settle the flag at each save, since each names its own path."""

    @wraps(module.Accelerator, "__init__")
    def _init(call: Call) -> None:
        call()
        if call[0].project_dir is not None:
            _settle(call[0], call[0].project_dir)

    def save(parameter: str, call: Call) -> Any:
        path, config = call[parameter], call[0].project_configuration
        if parameter == "output_dir" and config.automatic_checkpoint_naming:
            path = config.project_dir
        if not isinstance(path, (str, os.PathLike)) or getattr(_thread, "is_saving", False):
            return call()
        path = absolute(path)
        _fit(call[0], path, os.path.dirname(path) if parameter == "f" else path)
        with shadowed(_thread, is_saving=True):  # `save_model` calls `save`.
            return call()

    wraps(module.Accelerator, "save_state")(functools.partial(save, "output_dir"))
    wraps(module.Accelerator, "save_model")(functools.partial(save, "save_directory"))
    wraps(module.Accelerator, "save")(functools.partial(save, "f"))


def _fit(accelerator: Any, path: str, folder: str) -> None:
    config = accelerator.project_configuration
    _settle(accelerator, folder)
    asked = asked_for(config)
    if not accelerator.is_local_main_process:
        return
    if asked and not config.save_on_each_node and _is_own(path):
        apply(config, asked, True)
    elif config.save_on_each_node and not asked and path != folder:
        os.makedirs(folder, exist_ok=True)  # The script has made it for rank 0 alone.


def _settle(accelerator: Any, folder: str) -> None:
    config = accelerator.project_configuration
    asked = asked_for(config)
    value = settle("save_on_each_node", asked, folder, sharding.by_accelerator(accelerator))
    apply(config, asked, value)


def _is_own(path: str) -> bool:
    """Return whether this node's leader names a shared path that rank 0 does not write.

    These saves are no collective, so the leader can only wait a while to hear from rank 0.
    """
    job = current_job()
    if not job or forced() is not None:
        return False
    keys, saved, number = job.rounds, ranks.SAVED_PATH.of(path), next(_saves)
    if job.rank == 0:
        keys.set(saved, True)
        keys.add(ranks.SAVE_COUNT)
        return False
    if not poll(
        lambda: keys.has(saved) or keys.add(ranks.SAVE_COUNT, 0) >= number, timeout=_SAME_PATH_WAIT
    ):
        job.say_once(
            f"warning: rank 0 has not saved to {path} within {_SAME_PATH_WAIT:.0f} s, so "
            f"{job.describe([job.rank])} writes it, as the script's save_on_each_node asks.",
            topic="own path",
        )
    return not keys.has(saved)


@requires(
    "DeepSpeedEngine.save_checkpoint(save_dir) DeepSpeedEngine.use_node_local_storage",
    "DeepSpeedEngine._config DeepSpeedEngine.save_non_zero_checkpoint",
    "DeepSpeedEngine.has_moe_layers DeepSpeedEngine.zero_optimization_partition_weights",
    "DeepSpeedEngine.mp_world_size DeepSpeedEngine.pipeline_parallelism",
)
def fit_in_deepspeed(module: Any) -> None:
    """Set DeepSpeed's `use_node_local_storage`, and have it choose its writers again.

    It chooses them when the engine is built, before any path is known.
    """
    engine_class = module.DeepSpeedEngine
    choose_writers = engine_class._configure_checkpointing

    @wraps(engine_class, "save_checkpoint")
    def _save(call: Call) -> Any:
        engine, folder = call[0], call["save_dir"]
        now = bool(engine.use_node_local_storage())
        # With NVMe offload the flag also names folders, and a resume must find the same ones.
        if folder and not getattr(engine, "zero_nvme_offload_optimizer", bool)():
            value = _fitting(engine, _asked.setdefault(engine, now), absolute(folder))
            if value != now:
                engine._config.use_node_local_storage = value
                engine.save_non_zero_checkpoint = False
                unused = [None] * (choose_writers.__code__.co_argcount - 1)  # In old releases.
                choose_writers(engine, *unused)
        return call()


def _fitting(engine: Any, asked: bool, folder: str) -> bool:
    if save := session.current_save():
        if save.location.writers > 1:
            return asked  # The commit brings every storage group what it lacks.
        folder = absolute(save.location.folder)
    else:
        group = context.all_ranks("save_checkpoint") if forced() is None else None
        if group and not group.all_equal(folder):
            return asked
    # With the flag on, only local rank 0 writes model files: too few for a split model.
    return settle("use_node_local_storage", asked, folder, sharding.by_engine(engine))
