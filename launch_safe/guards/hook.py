"""Applies each guard's patches right after its upstream module has been imported."""

from __future__ import annotations

import os
import sys

from launch_safe import variables
from launch_safe.coordination import reports
from launch_safe.guards import GUARDS, deaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def is_on(guard: str) -> bool:
    off = os.environ.get(variables.NO_GUARD, "").split(",")
    return guard not in off and "all" not in off


class _Finder:
    def __init__(self, patches: dict[str, list[tuple[str, str]]]) -> None:
        self._patches = patches
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches or name in self._searching:
            return None
        from importlib.util import find_spec

        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._patches[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patches: list[tuple[str, str]]) -> None:
        self._loader, self._patches = loader, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for guard, patch in self._patches:
            _apply(guard, patch, module)


def _apply(guard: str, patch: str, module: ModuleType) -> None:
    from importlib import import_module

    ours, _, function = patch.partition(":")
    try:
        getattr(import_module(f"launch_safe.guards.{ours}"), function)(module)
    except Exception as error:  # An upstream that has changed must not cost the user the job.
        reports.send(reports.GUARD_OFF + guard, f"{module.__name__} has changed: {error!r}")


def install() -> None:
    patches: dict[str, list[tuple[str, str]]] = {}
    for guard, targets in GUARDS.items():
        if is_on(guard):
            for module, patch in targets:
                patches.setdefault(module, []).append((guard, patch))
    sys.meta_path.insert(0, _Finder(patches))
    if deaths.is_rank():
        deaths.report_exceptions(quietly=is_on("progress"))
        if is_on("progress"):
            deaths.allow_stacks()
        reports.send(reports.STUB_RAN, str(os.getpid()))
