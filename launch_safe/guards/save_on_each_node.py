"""The `save_on_each_node` guard.

Upstream, in every version, takes the script's word. True on a shared disk makes the node
leaders write the same files at once; false on private disks leaves every other node empty.

The value of `save_on_each_node` that fits the disk at a path.

The flag in `TrainingArguments`.

The flag in Trainer.

The flag in `Accelerator`'s saves.

The flag in DeepSpeed, which calls it `use_node_local_storage`.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from typing import Any

from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import current_job, say_once
from launch_safe.guards import sharding
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.protocol import ranks, variables
from launch_safe.runtime import collectives, context, session
from launch_safe.util.paths import absolute
from launch_safe.util.polling import poll

_REASONS = {
    "shared": "all nodes share {path}, so one rank writes",
    "private": "each node has its own {path}, so each writes",
    "partly shared": "some nodes share {path}, and their leaders would write the same files",
}


# For each object that has the flag, by id: what the script asked for, and what we set. It is
# kept apart from the object, which upstream pickles and prints.
_flags: dict[int, tuple[bool, bool]] = {}


def asked_for(holder: Any) -> bool:
    """The script's own `save_on_each_node`, also if it has set the field since we did."""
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
    """The value to use in place of `asked`. Any one rank may call this.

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
    # Upstream makes a writer of each rank whose LOCAL_RANK is 0. Each needs a disk of its own.
    fits = groups.count == job.config.local_mains
    if fits and sharded:
        return asked, ""
    kind = "partly shared" if groups.kind == "private" and not fits else groups.kind
    return fits, _REASONS[kind].format(path=path)


def fit_in_arguments(module: Any) -> None:
    @wraps(module.TrainingArguments, "__post_init__")
    def _post_init(original: Wrapper, args: Any) -> None:
        original(args)
        _settle_arguments(args)

    @wraps(module.TrainingArguments, "set_save")
    def _set_save(original: Wrapper, args: Any, *rest: Any, **kwargs: Any) -> Any:
        result = original(args, *rest, **kwargs)
        apply(args, bool(args.save_on_each_node), bool(args.save_on_each_node))
        _settle_arguments(args)
        return result


def _settle_arguments(args: Any, keep: bool = False) -> None:
    """Fit the flag to the disk, or with `keep` go back to the script's value."""
    asked = value = asked_for(args)
    if args.output_dir is not None and not keep:
        folder = os.path.expanduser(args.output_dir)
        value = settle("save_on_each_node", asked, folder, sharding.by_arguments(args))
    changes = value != bool(args.save_on_each_node)
    apply(args, asked, value)
    # transformers copies a true flag into DeepSpeed's config, and never clears it.
    if changes and (config := getattr(args, "hf_deepspeed_config", None)):
        config.config.setdefault("checkpoint", {})["use_node_local_storage"] = value


_saver = threading.local()


def fit_in_trainer(module: Any) -> None:
    """Scripts change `output_dir` and the flag after building their arguments."""
    _save_weights_on_each_node(module)

    @wraps(module.Trainer, "train")
    def _train(original: Wrapper, trainer: Any, *rest: Any, **kwargs: Any) -> Any:
        args, keep = trainer.args, False
        if args.world_size > 1 and (job := context.joined_job()) and forced() is None:
            collectives.carry_on()
            same_folder = StoreGroup(job, "train").all_equal(absolute(args.output_dir))
            keep = not same_folder and asked_for(args)
            if keep and not args.save_on_each_node:
                job.say_once("save_on_each_node is true again: the nodes name different folders")
        _settle_arguments(args, keep)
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
        _saver.active = trainer.args.should_save and not split and not session.current_save()
        try:
            return original(trainer, *rest, **kwargs)
        finally:
            _saver.active = False


# How long a node's leader waits to learn whether rank 0 saves to the same path.
_SAME_PATH_WAIT = 60.0

_saving = threading.local()
_saves = itertools.count(1)


def fit_in_accelerator(module: Any) -> None:
    """Each save names its own path, so the flag is settled at each."""

    @wraps(module.Accelerator, "__init__")
    def _init(original: Wrapper, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.project_dir is not None:
            _settle(accelerator, accelerator.project_dir)

    def fit(method: str, parameter: str) -> None:
        @wraps(module.Accelerator, method)
        def _save(original: Wrapper, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            path = bind(original, accelerator, *args, **kwargs).arguments[parameter]
            config = accelerator.project_configuration
            if method == "save_state" and config.automatic_checkpoint_naming:
                path = config.project_dir
            if not isinstance(path, (str, os.PathLike)) or getattr(_saving, "active", False):
                return original(accelerator, *args, **kwargs)
            path = absolute(path)
            _fit(accelerator, path, os.path.dirname(path) if method == "save" else path)
            _saving.active = True  # `save_model` calls `save`.
            try:
                return original(accelerator, *args, **kwargs)
            finally:
                _saving.active = False

    fit("save_state", "output_dir")
    fit("save_model", "save_directory")
    fit("save", "f")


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
    """Whether this node's leader names a path on the shared disk that rank 0 does not write.

    These saves are no collective, so the leader can only wait a while for rank 0's word.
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


_asked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def fit_in_deepspeed(module: Any) -> None:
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
    if save := session.current_save():
        if save.place.sites > 1:
            return asked  # The commit brings every disk what it lacks.
        folder = absolute(save.place.folder)
    elif (job := context.joined_job()) and forced() is None:
        collectives.carry_on()
        if not StoreGroup(job, "save_checkpoint").all_equal(folder):
            return asked
    # With the flag on, only local rank 0 writes model files: too few for a split model.
    return settle("use_node_local_storage", asked, folder, sharding.by_engine(engine))
