"""Wraps an upstream function and keeps its name, docstring and signature.

What each patch needs of upstream only when it runs, checked before it is applied.

A wrapper that found its seam gone in mid-training could not back out: other ranks may already
wait for it. At import, every rank comes to the same answer, and nothing has begun.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]


@dataclass
class _Batch:
    give_up: Callable[[Exception], None]
    replaced: list[tuple[Any, str, Any]] = field(default_factory=list)


_batches: list[_Batch] = []  # A patch may import another module that has patches.
_ABSENT = object()  # The owner only inherited the attribute.


@contextlib.contextmanager
def all_or_nothing(give_up: Callable[[Exception], None]) -> Iterator[None]:
    """If the body raises, undo its `wraps` and `replace` calls.

    `give_up` gets that error, and later one for each call whose arguments do not fit a wrapper.
    """
    _batches.append(batch := _Batch(give_up))
    try:
        yield
    except Exception as error:  # An upstream that has changed must not cost the user the job.
        for owner, name, original in reversed(batch.replaced):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        give_up(error)
    finally:
        _batches.pop()


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of an upstream module or class, so that `all_or_nothing` can undo it."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if _batches:
        _batches[-1].replaced.append((owner, name, original))


def wraps(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Replace `owner.name` with the decorated function, which gets the original first."""
    original = getattr(owner, name)
    is_unbound = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
    if is_unbound or not callable(original):
        raise TypeError(f"{name} is no plain function")
    batch = _batches[-1] if _batches else _Batch(lambda _: None)

    def install(wrapper: Wrapper) -> Wrapper:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
            # The wrapper does not take these arguments, so none of it has run.
            result = original(*args, **kwargs)
            batch.give_up(TypeError(f"{name} takes other arguments"))
            return result

        replace(owner, name, patched)
        return wrapper

    return install


def bind(function: Wrapper, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, however they were passed."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


@contextlib.contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on the instance for a while, which hides a subclass's versions too."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


_FLAG = "TrainingArguments.save_on_each_node"
_ENGINES = "Trainer.is_fsdp_enabled Trainer.is_deepspeed_enabled"
_PROJECT = "Accelerator.project_configuration ProjectConfiguration.automatic_checkpoint_naming"
_STATES = f"""{_PROJECT} ProjectConfiguration.iteration ProjectConfiguration.save_on_each_node
    Accelerator._models"""

# `Class.name` is a method, a field or an attribute of instances; `function(a,b)` has those
# parameters. A function that the patch wraps, and whose arguments it does not read, needs no entry.
_NEEDS = {
    "caches:copy_whole": """
        get_cached_module_file(module_file) get_relative_imports HF_MODULES_CACHE""",
    "caches:build_once": """
        DatasetBuilder.download_and_prepare(output_dir,download_mode) DatasetBuilder.cache_dir
        DatasetBuilder._cache_dir_root""",
    "caches:keep_kernels": """
        FileCacheManager.put(filename) FileCacheManager._make_path FileCacheManager.cache_dir""",
    "caches:write_table_whole": "AutotuneCacheManager.file_path",
    "accelerate_state:agree_on_state": f"""
        {_STATES} Accelerator._optimizers Accelerator.load_state(input_dir)""",
    "accelerate_state:commit_states": f"""
        {_STATES} ProjectConfiguration.total_limit Accelerator.save_state(output_dir)""",
    "deepspeed:complete_saves": """
        DeepSpeedEngine.save_checkpoint(save_dir,tag,save_latest) DeepSpeedEngine.checkpoint_engine
        DeepSpeedEngine.global_steps""",
    "deepspeed:load_own_shard": """
        DeepSpeedEngine.loaded_checkpoint_dp_world_size DeepSpeedEngine.zero_elastic_checkpoint
        DeepSpeedEngine.mpu""",
    "fsdp:load_adapter": "load_fsdp_model(model)",
    "fsdp:load_optimizer": """
        load_fsdp_optimizer(fsdp_plugin,accelerator,optimizer,model,input_dir,optimizer_index)""",
    "trainer.model:save_whole": f"""
        {_FLAG} {_ENGINES} Trainer.is_in_train Trainer.save_model(output_dir,_internal_call)""",
    "trainer.save:agree_on_step": """
        CheckpointManager.is_checkpoint_requested CheckpointManager.trainer
        JITCheckpointCallback.jit_manager""",
    "trainer.model:stage_final_model": "TrainingArguments.should_save",
    "trainer.resume:agree_on_resume": f"""
        {_FLAG} TrainingArguments.ignore_data_skip Trainer.train(resume_from_checkpoint,trial)
        Trainer.accelerator Trainer.callback_handler""",
    "trainer.save:commit_checkpoints": f"""
        {_FLAG} TrainingArguments.save_total_limit Trainer._save_checkpoint(trial)
        Trainer._get_output_dir(trial) Trainer._push_from_checkpoint Trainer.hp_search_backend
        Trainer.callback_handler Trainer.control TrainerState.best_model_checkpoint""",
    "trainer.weights:load_all_weights": f"""
        {_ENGINES} Trainer._issue_warnings_after_load PreTrainedModel is_sagemaker_mp_enabled""",
    "cpu_ranks:join_cpu_ranks": """
        PartialState.__init__(cpu) PartialState._shared_state PartialState.default_device
        torch.distributed""",
    "save_on_each_node:fit_in_accelerator": f"""
        {_PROJECT} ProjectConfiguration.save_on_each_node Accelerator.project_dir
        Accelerator.save_state(output_dir) Accelerator.save(f)
        Accelerator.save_model(save_directory)""",
    "save_on_each_node:fit_in_deepspeed": """
        DeepSpeedEngine.save_checkpoint(save_dir) DeepSpeedEngine.use_node_local_storage
        DeepSpeedEngine._config DeepSpeedEngine.save_non_zero_checkpoint
        DeepSpeedEngine.has_moe_layers DeepSpeedEngine.zero_optimization_partition_weights
        DeepSpeedEngine.mp_world_size DeepSpeedEngine.pipeline_parallelism""",
    "save_on_each_node:fit_in_trainer": f"{_FLAG} TrainingArguments.should_save",
    "save_on_each_node:fit_in_arguments": _FLAG,
    "nested_launcher:catch_second_join": "get_backend",
    "nested_launcher:catch_torchrun": """
        launch_agent(config,entrypoint,args) LaunchConfig.max_nodes LaunchConfig.nproc_per_node""",
    "main_process_first:order_in_transformers": """
        TrainingArguments.main_process_first(local) TrainingArguments.distributed_state""",
    "main_process_first:report_misses": """
        Dataset._fingerprint Dataset.cache_files is_caching_enabled""",
    "progress:host_store": "_create_c10d_store(hostname,port,rank) TCPStore",
    "progress:follow_trainer": "Trainer.train(resume_from_checkpoint)",
    "trainer.stop:stop_in_time": """
        Trainer.train(trial) Trainer._save_checkpoint(model,trial) Trainer._finish_current_push
        Trainer.model_wrapped Trainer.callback_handler Trainer.control
        Trainer._maybe_log_save_evaluate CallbackHandler.on_save""",
}


def check_requirements(patch: str, module: ModuleType) -> None:
    for seam in _NEEDS.get(patch, "").split():
        path, _, parameters = seam.rstrip(")").partition("(")
        holder, _, name = path.rpartition(".")
        owner = getattr(module, holder) if holder else module
        if parameters:
            known = inspect.signature(getattr(owner, name)).parameters
            found = known.keys() >= set(parameters.split(","))
        else:
            found = hasattr(owner, name) or _is_on_instances(owner, name)
        if not found:
            raise LookupError(f"there is no {seam}")


def _is_on_instances(owner: Any, name: str) -> bool:
    """Whether it is a field, or the class's own methods use an attribute of that name."""
    if not isinstance(owner, type):
        return False
    members = (member for base in owner.__mro__ for member in vars(base).values())
    functions = (getattr(member, "func", member) for member in members)  # `cached_property`
    return name in getattr(owner, "__dataclass_fields__", ()) or any(
        name in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
        for function in functions
        if inspect.isfunction(function)
    )
