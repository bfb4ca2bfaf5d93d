"""Applies each guard's patches right after its upstream module has been imported."""

from __future__ import annotations

import sys

from launch_safe.guards import ALWAYS_THERE, GUARDS
from launch_safe.protocol import reports
from launch_safe.protocol.variables import guard_is_on
from launch_safe.runtime import crash_handler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    def __init__(self, patches: dict[str, dict[str, list[str]]]) -> None:
        self._patches = patches
        self._searching: set[str] = set()
        self._unchecked = {module.rpartition(".")[0] for module in ALWAYS_THERE}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path and (package := name.rpartition(".")[0]) in self._unchecked:
            self._unchecked.discard(package)
            self._report_missing(package, path)
        if name not in self._patches or name in self._searching:
            return None
        self._searching.add(name)  # Another finder may ask all the others, as this one does.
        try:
            finders = (f for f in sys.meta_path if hasattr(f, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._patches[name])  # type: ignore[assignment]
        return spec

    def _report_missing(self, package: str, path: Any) -> None:
        """Report a module that has moved: it is never imported, so nothing else would notice."""
        from importlib.machinery import PathFinder

        for name in ALWAYS_THERE:
            if name.startswith(f"{package}.") and not PathFinder.find_spec(name, path):
                for guard in self._patches.get(name, ()):
                    reports.send(reports.GUARD_OFF + guard, f"{name} is gone")


class _Loader:
    def __init__(self, loader: Any, patches: dict[str, list[str]]) -> None:
        self._loader, self._patches = loader, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        _execute(self._loader, module)
        for guard, patches in self._patches.items():
            _apply(guard, patches, module)


def _execute(loader: Any, module: ModuleType) -> None:
    """Run a module. Trainer's brings in thousands of others, at every start and restart."""
    import gc

    from launch_safe.util.imports import without_collecting

    # Objects that the script has frozen must stay so.
    if module.__name__ == "transformers.trainer" and not gc.get_freeze_count():
        with without_collecting():
            loader.exec_module(module)
    else:
        loader.exec_module(module)


def _apply(guard: str, patches: list[str], module: ModuleType) -> None:
    """Patch one module. If that fails, the guard stays on in others: not all ranks import it."""
    from importlib import import_module

    from launch_safe.guards import patching
    from launch_safe.runtime import context  # noqa: F401  It must see every later fork.

    def give_up(error: Exception) -> None:
        reports.send(reports.GUARD_OFF + guard, f"{module.__name__} has changed: {error!r}")

    with patching.all_or_nothing(give_up):
        for patch in patches:
            ours, _, function = patch.rpartition(".")
            getattr(import_module(f"launch_safe.guards.{ours}"), function)(module)


def install() -> None:
    """Install the import hook and the crash handler. The stub calls this."""
    patches: dict[str, dict[str, list[str]]] = {}  # by module and guard
    for name, guard in GUARDS.items():
        if guard_is_on(name):
            for patch, module in guard.patches.items():
                patches.setdefault(module, {}).setdefault(name, []).append(patch)
    sys.meta_path.insert(0, _Finder(patches))
    crash_handler.install(guard_is_on("progress"))
