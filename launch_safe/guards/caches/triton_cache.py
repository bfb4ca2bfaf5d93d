"""The `caches` guard for Triton's kernels, and for DeepSpeed's table of their tuning."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

from launch_safe.guards.caches import cache_files
from launch_safe.guards.patching import Wrapper, bind, wraps
from launch_safe.messages import warn


def keep_kernels(module: Any) -> None:
    """In Triton 3.9 each rank that compiles a kernel renames its copy over the others'.

    On a shared disk, a rank of another node that is reading the file just then loses it.
    """

    @wraps(module.FileCacheManager, "put")
    def _put(original: Wrapper, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if not manager.cache_dir:
            return original(manager, *args, **kwargs)
        call = bind(original, manager, *args, **kwargs)
        target = manager._make_path(call.arguments["filename"])
        with cache_files.drafted(Path(target)) as draft:
            call.arguments["filename"] = draft.name
            original(*call.args, **call.kwargs)
        return target


def write_table_whole(module: Any) -> None:
    """DeepSpeed 0.20 has every rank write the table through one temporary name, under a lock.

    Where the lock does not hold across nodes, one rank renames the file that another is writing.
    """

    @wraps(module.AutotuneCacheManager, "put")
    def _put(original: Wrapper, manager: Any, table: Any) -> None:
        if manager.file_path:
            with cache_files.drafted(Path(manager.file_path)) as draft:
                draft.write_bytes(pickle.dumps(table))

    @wraps(module.AutotuneCacheManager, "load")
    def _load(original: Wrapper, manager: Any) -> Any:
        try:
            return original(manager)
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # It has just been replaced.
            warn(f"cannot read {manager.file_path}, so its kernels will be tuned again: {error!r}")
            return None
