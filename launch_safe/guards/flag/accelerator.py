"""The flag in `Accelerator`'s saves."""

from __future__ import annotations

import itertools
import os
import threading
from typing import Any

from launch_safe.coordination import job as jobs
from launch_safe.coordination.waiting import poll
from launch_safe.guards import sharding
from launch_safe.guards.flag import node_flag
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.paths import absolute

# How long a node's leader waits to learn whether rank 0 saves to the same path.
_SAME_PATH_WAIT = 60.0

_saving = threading.local()
_saves = itertools.count(1)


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
    asked = node_flag.asked_for(config)
    if not accelerator.is_local_main_process:
        return
    if asked and not config.save_on_each_node and _is_own(path):
        node_flag.apply(config, asked, True)
    elif config.save_on_each_node and not asked and path != folder:
        os.makedirs(folder, exist_ok=True)  # The script has made it for rank 0 alone.


def _settle(accelerator: Any, folder: str) -> None:
    config = accelerator.project_configuration
    asked = node_flag.asked_for(config)
    value = node_flag.settle(
        "save_on_each_node", asked, folder, sharding.by_accelerator(accelerator)
    )
    node_flag.apply(config, asked, value)


def _is_own(path: str) -> bool:
    """Whether this node's leader names a path on the shared disk that rank 0 does not write.

    These saves are no collective, so the leader can only wait a while for rank 0's word.
    """
    job = jobs.current()
    if not job or node_flag.forced() is not None:
        return False
    keys, number = job.rounds.under("rank-0-saves"), next(_saves)
    if job.rank == 0:
        keys.set(path)
        keys.add("count")
        return False
    if not poll(lambda: keys.has(path) or keys.add("count", 0) >= number, timeout=_SAME_PATH_WAIT):
        job.say_once(
            f"warning: rank 0 has not saved to {path} within {_SAME_PATH_WAIT:.0f} s, so "
            f"{job.describe([job.rank])} writes it, as the script's save_on_each_node asks.",
            topic="own path",
        )
    return not keys.has(path)
