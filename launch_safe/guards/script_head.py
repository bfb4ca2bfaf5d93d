"""The imports at the top of a script that `--preload` may make on behalf of all ranks."""

from __future__ import annotations

import ast
import importlib.util
import os
import sysconfig
from pathlib import Path
from types import CodeType
from typing import NamedTuple

# Libraries whose import does nothing that a rank must do for itself: slow ones, and others.
_SLOW = "accelerate datasets deepspeed diffusers peft torch torchvision transformers trl".split()
_QUICK = """einops evaluate huggingface_hub launch_safe numpy packaging pandas PIL psutil pyarrow
requests safetensors scipy sklearn tokenizers torchaudio tqdm typing_extensions yaml""".split()


class Unsafe(Exception):
    """Why the ranks cannot be forked."""


class Head(NamedTuple):
    code: CodeType
    end: str  # the first statement that could change what an import does
    later: list[str]  # the slow libraries that come after it

    def advice(self, library: str) -> str | None:
        text = f"{library} comes after {self.end}. Import it above that line"
        return text if library in self.later else None


def read(script: str, is_module: bool) -> Head:
    path = _find(script, is_module)
    body = ast.parse(Path(path).read_bytes(), path).body
    count, end = len(body), ""
    for index, statement in enumerate(body):
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        names = _imported(statement)
        unknown = [name for name in names if not _is_harmless(name)]
        if unknown or not names:
            what = f"imports {unknown[0]}" if unknown else "may change what an import does"
            count, end = index, f"line {statement.lineno} of {script}, which {what}"
            break
    later = [name for statement in body[count:] for name in _imported(statement) if name in _SLOW]
    code = compile(ast.Module(body[:count], []), path, "exec", dont_inherit=True)
    return Head(code, end, later)


def _find(script: str, is_module: bool) -> str:
    if not is_module:
        if not os.path.isfile(script):
            raise Unsafe(f"{script} is no single Python file")
        return script
    spec = None if "." in script else importlib.util.find_spec(script)
    if "." in script or (spec and spec.submodule_search_locations):
        raise Unsafe(f"-m {script} runs a package's own code first")
    if not spec or not spec.origin or not os.path.isfile(spec.origin):
        raise Unsafe(f"there is no file for -m {script}")
    return spec.origin


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [(statement.module or "").partition(".")[0]]
    return []


def _is_harmless(name: str) -> bool:
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    origin = (spec and spec.origin) or ""
    if "-packages" in origin or name == "launch_safe":  # A script may have a `datasets.py` too.
        return name in _SLOW or name in _QUICK
    return origin.startswith(sysconfig.get_path("stdlib")) or origin in ("built-in", "frozen")
