"""The `caches` guard for `transformers.dynamic_module_utils`.

transformers 4.36 to 5.27 copy a model's custom code into the modules cache in place, so one rank
imports a file that another has just emptied. For a model from the Hub they also take a file that
is there as proof that the files which it imports are there, while another rank is still copying.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from launch_safe.guards.caches import cache_files
from launch_safe.guards.patching import Wrapper, bind, replace, wraps

_filling = ContextVar("filling", default=False)


class _Shutil:
    """`shutil` for that one module, which also uses it to save a model's code."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(shutil, name)
        if name not in ("copy", "copy2", "copyfile") or not _filling.get():
            return function

        def copy(source: Any, target: Any, **kwargs: Any) -> Any:
            with cache_files.drafted(Path(target)) as draft:
                function(source, draft, **kwargs)
            return target

        return copy


def copy_whole(module: Any) -> None:
    if module.shutil is shutil:
        replace(module, "shutil", _Shutil())

    @wraps(module, "get_cached_module_file")
    def _get(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if _filling.get():  # It calls itself for each import.
            return original(*args, **kwargs)
        token = _filling.set(True)
        try:
            cached = original(*args, **kwargs)
            call = bind(original, *args, **kwargs)
            if not os.path.isdir(str(call.args[0])):
                _complete(module, original, call, cached)
        finally:
            _filling.reset(token)
        importlib.invalidate_caches()  # Upstream does so only in the rank that copied.
        return cached


def _complete(module: Any, fetch: Wrapper, call: Any, cached: str) -> None:
    """Fetch what the cached file imports, at any depth, and nobody has copied yet."""
    first = call.arguments["module_file"]
    folder = Path(module.HF_MODULES_CACHE, cached.removesuffix(first))
    names = [first]
    for name in names:
        # A file that cannot be had is upstream's to report, if the model does import it.
        with contextlib.suppress(OSError, ImportError):
            if not (folder / name).exists():
                call.arguments["module_file"] = name
                fetch(*call.args, **call.kwargs)
            for imported in module.get_relative_imports(folder / name):
                if (sibling := str(Path(name).parent / f"{imported}.py")) not in names:
                    names.append(sibling)
