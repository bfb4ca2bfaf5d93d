"""`--preload`: one process per launcher makes the script's first imports, and forks the ranks.

That process is started with a rank's own command line, and all this happens inside its start-up
stub. A fork returns from the stub, and Python goes on to run the script as if nothing had
happened: `__main__`, `argv`, tracebacks and the exit are the interpreter's own.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import json
import os
import socket
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launch_safe import imports, variables
from launch_safe.coordination import stacks
from launch_safe.guards import deaths, hook

# Libraries whose import does nothing that a rank must do for itself.
_LIBRARIES = frozenset(
    "accelerate datasets deepspeed diffusers evaluate huggingface_hub numpy pandas peft PIL "
    "pyarrow safetensors scipy sklearn tokenizers torch torchaudio torchvision tqdm transformers "
    "trl yaml launch_safe".split()
)
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator has fork handlers of its own.
_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, asking for a GPU does not initialise CUDA.


class _Unsafe(Exception):
    """The text says why."""


def serve() -> None:
    """Returns only in a rank."""
    setting = json.loads(os.environ.pop(variables.PRELOAD))
    line, before = socket.socket(fileno=setting["fd"]), dict(os.environ)
    try:
        reads = _import(setting["script"], setting["is_module"])
        _check_fork()
        _send(line, {"reads": reads})
    except BaseException as error:
        _send(line, {"unsafe": str(error) if isinstance(error, _Unsafe) else f"of {error!r}"})
        os._exit(0)
    while True:
        head, streams, _, _ = socket.recv_fds(line, 8, 2)
        if not head:
            os._exit(0)
        env = json.loads(line.recv(int(head), socket.MSG_WAITALL))
        if _fork(line):
            _become_rank(before, env, streams)
            return
        for fd in streams:
            os.close(fd)


def _send(line: socket.socket, answer: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        line.sendall(json.dumps(answer).encode() + b"\n")


def _first_imports(path: str) -> tuple[list[ast.stmt], str]:
    """Up to the first statement that could change what an import does, and where that is."""
    found: list[ast.stmt] = []
    for statement in ast.parse(Path(path).read_bytes(), path).body:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        names = None
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            names = [statement.module or ""]
        if not names or not all(_is_harmless(name.partition(".")[0]) for name in names):
            return found, f"line {statement.lineno}"
        found.append(statement)
    return found, "its end"


def _is_harmless(name: str) -> bool:
    spec = None if name == "__main__" else importlib.util.find_spec(name)
    origin = (spec and spec.origin) or ""
    if "-packages" in origin or name == "launch_safe":  # A script may have a `datasets.py` too.
        return name in _LIBRARIES
    return origin.startswith(sysconfig.get_path("stdlib")) or origin in ("built-in", "frozen")


@contextlib.contextmanager
def _recording(reads: dict[str, str | None]) -> Iterator[None]:
    kind, original = type(os.environ), type(os.environ).__getitem__
    start = dict(os.environ)

    def get(environment: Any, name: str) -> Any:
        if environment is os.environ:
            reads[name] = start.get(name)
        return original(environment, name)

    kind.__getitem__ = get  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = original  # type: ignore[method-assign]


def _import(script: str, is_module: bool) -> dict[str, str | None]:
    """Returns the variables that the imports have read, as they were."""
    for name in ("sitecustomize", "usercustomize"):  # The first has run, and was not watched.
        file = getattr(importlib.util.find_spec(name), "origin", None)
        if file and not stacks.is_ours(file) and b"RANK" in Path(file).read_bytes():
            raise _Unsafe(f"{file} depends on the rank")
    # Python puts this folder first only after the stub has run.
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    added = [] if getattr(sys.flags, "safe_path", False) else [first]
    sys.path[:0] = added
    spec = importlib.util.find_spec(script) if is_module and "." not in script else None
    path = (spec and not spec.submodule_search_locations and spec.origin) if is_module else script
    if not path or not os.path.isfile(path):
        raise _Unsafe(f"{script} is no single Python file")
    statements, end = _first_imports(path)
    reads: dict[str, str | None] = {}
    had_nvml = _NVML in os.environ
    with _recording(reads), imports.without_collecting():
        os.environ.setdefault(_NVML, "1")
        exec(compile(ast.Module(statements, []), path, "exec"), {"__name__": "__main__"})
    if not had_nvml and "deepspeed" not in sys.modules:  # DeepSpeed sets it too.
        del os.environ[_NVML]
    for folder in added:
        sys.path.remove(folder)
    if "torch" not in sys.modules:
        raise _Unsafe(f"{script} does not import torch before {end}. Move its imports to the top")
    return reads


def _check_fork() -> None:
    torch = sys.modules["torch"]
    devices = [device for name in ("cuda", "xpu") if (device := getattr(torch, name, None))]
    if not (pid := os.fork()):  # A trial, for which OpenBLAS also stops its threads.
        os._exit(any(device._is_in_bad_fork() for device in devices))
    if os.waitpid(pid, 0)[1] or any(device.is_initialized() for device in devices):
        raise _Unsafe("an import has initialised a GPU")
    others = [thread.name for thread in threading.enumerate()[1:]] or [
        name
        for task in Path("/proc/self/task").iterdir()
        if task.name != str(os.getpid()) and (name := _thread_name(task)) not in _FORK_SAFE_THREADS
        if name
    ]
    if others:
        raise _Unsafe(f"an import has started the thread {others[0]}")


def _thread_name(task: Path) -> str:
    try:
        return (task / "comm").read_text().strip()
    except OSError:
        return ""  # It has just ended.


def _fork(line: socket.socket) -> bool:
    """True in the rank. The fork in between exits, which makes the rank the launcher's child."""
    reader, writer = os.pipe()
    if not (between := os.fork()):
        parent = os.getpid()
        if pid := os.fork():
            os.write(writer, str(pid).encode())
            os._exit(0)
        os.setsid()
        line.close()
        while os.getppid() == parent:
            os.sched_yield()
        os.close(reader)
        os.close(writer)  # Now the launcher may signal this process's group.
        return True
    os.close(writer)
    os.waitpid(between, 0)
    with open(reader, "rb") as pipe:
        _send(line, {"pid": int(pipe.read())})
    return False


def _become_rank(before: dict[str, str], env: dict[str, str], streams: list[int]) -> None:
    for fd, stream in enumerate(streams, 1):
        os.dup2(stream, fd)
        os.close(stream)
    for name in before.keys() - env.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in env.items() if before.get(name) != value})
    # Each process would have drawn its own seeds. Python's `random` does so after a fork.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    # It names the cache file of a `map` whose function cannot be hashed.
    if names := getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None):
        names.seed()
    deaths.attend(hook.is_on("progress"))
