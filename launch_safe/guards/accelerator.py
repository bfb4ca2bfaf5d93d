"""Patches to `accelerate.accelerator`."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from launch_safe.coordination import job as jobs
from launch_safe.coordination.store import poll
from launch_safe.guards import node_flag
from launch_safe.guards.patching import Wrapper, bind, wraps

# How long a node's leader waits to learn whether rank 0 saves to the same folder.
_SAME_FOLDER_WAIT = 10.0

# For each ProjectConfiguration, by id: what the script asked for, and what we set.
_flags: dict[int, tuple[bool, bool]] = {}
_saving = threading.local()
_own_folders = False


def fit_flag(module: Any) -> None:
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
            is_path = isinstance(path, (str, os.PathLike))
            if is_path and method == "save":
                path = os.path.dirname(os.path.abspath(path))
            with _fitted(accelerator, path) if is_path else contextlib.nullcontext():
                return original(accelerator, *args, **kwargs)

    fit("save_state", "output_dir")
    fit("save_model", "save_directory")
    fit("save", "f")


@contextlib.contextmanager
def _fitted(accelerator: Any, folder: str) -> Iterator[None]:
    if getattr(_saving, "active", False):  # `save_model` calls `save`.
        yield
        return
    asked = _settle(accelerator, folder)
    config = accelerator.project_configuration
    if asked and not config.save_on_each_node and _is_own_folder(accelerator, folder):
        _set(config, asked, True)
    _saving.active = True
    try:
        yield
    finally:
        _saving.active = False


def _settle(accelerator: Any, folder: str) -> bool:
    """Fit the flag to the disk, and return the script's own value."""
    config = accelerator.project_configuration
    now = bool(config.save_on_each_node)
    asked, ours = _flags.get(id(config), (now, now))
    asked = asked if now == ours else now
    sharded = accelerator.distributed_type in ("FSDP", "MEGATRON_LM") or (
        accelerator.distributed_type == "DEEPSPEED"
        and accelerator.state.deepspeed_plugin.hf_ds_config.is_zero3()
    )
    _set(config, asked, node_flag.settle("save_on_each_node", asked, folder, sharded))
    return asked


def _set(config: Any, asked: bool, value: bool) -> None:
    if id(config) not in _flags:
        weakref.finalize(config, _flags.pop, id(config), None)
    _flags[id(config)] = asked, value
    config.save_on_each_node = value


def _is_own_folder(accelerator: Any, folder: str) -> bool:
    """Whether this node's leader has a folder on the shared disk that rank 0 does not write.

    These saves are no collective, so the leader can only wait a little for rank 0's word.
    """
    global _own_folders
    job = jobs.current()
    if not job or node_flag.forced() is not None or not accelerator.is_local_main_process:
        return False
    key = f"rank-0-saves/{os.path.abspath(folder)}"
    if job.rank == 0:
        job.store.set(key)
        return False
    _own_folders = not poll(
        lambda: job.store.has(key), timeout=0 if _own_folders else _SAME_FOLDER_WAIT
    )
    return _own_folders
