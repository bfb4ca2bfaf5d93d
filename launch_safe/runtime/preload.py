"""`--preload`: one process per launcher makes the script's first imports, and forks the ranks.

That process is started with a rank's own command line, and all this happens inside its start-up
stub. A fork returns from the stub, and Python then runs the script as if nothing had happened:
`__main__`, `argv`, tracebacks and the exit are the interpreter's own.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import socket
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from launch_safe.protocol import codec, variables
from launch_safe.protocol.config import PreloadConfig, PreloadReply
from launch_safe.runtime import crash_handler
from launch_safe.util import imports, stacks

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator has fork handlers of its own.
_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, asking for a GPU does not initialise CUDA.
# Libraries whose import does nothing that a rank must do for itself: slow ones, and others.
_SLOW = "accelerate datasets deepspeed diffusers peft torch torchvision transformers trl".split()
_QUICK = """einops evaluate huggingface_hub launch_safe numpy packaging pandas PIL psutil pyarrow
requests safetensors scipy sklearn tokenizers torchaudio tqdm typing_extensions yaml""".split()


class Unsafe(Exception):
    """Why the ranks cannot be forked."""


def serve() -> None:
    """Import, and fork a rank at each request. It returns only in a rank."""
    setting = codec.loads(PreloadConfig, os.environ.pop(variables.PRELOAD))
    channel, before = socket.socket(fileno=setting.fd), dict(os.environ)
    try:
        answer = _import(setting.script, setting.is_module)
        _check_fork()
        _leave_streams()
        _send(channel, answer)
    except BaseException as error:
        cause = f"the imports fail here with {type(error).__name__}: {error}"
        _send(channel, PreloadReply(unsafe=str(error) if isinstance(error, Unsafe) else cause))
        os._exit(0)
    while True:
        head, streams, _, _ = socket.recv_fds(channel, 8, 2)
        if not head:
            os._exit(0)
        env = codec.loads(dict[str, str], channel.recv(int(head), socket.MSG_WAITALL))
        if _fork(channel):
            _become_rank(before, env, streams)
            return
        for fd in streams:
            os.close(fd)


def _leave_streams() -> None:
    """Give up stdout and stderr. They were the first rank's, since Python notes their kind."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with open(os.devnull, "wb") as nowhere:
        for fd in (1, 2):
            os.dup2(nowhere.fileno(), fd)


def _send(channel: socket.socket, answer: PreloadReply) -> None:
    with contextlib.suppress(OSError):
        channel.sendall(codec.dumps(answer).encode() + b"\n")


@contextlib.contextmanager
def _recording(reads: dict[str, str | None]) -> Iterator[None]:
    kind, original = type(os.environ), type(os.environ).__getitem__
    start = dict(os.environ)

    def get(environment: Any, name: str) -> Any:
        if environment is os.environ and isinstance(name, str):
            reads[name] = start.get(name)
        return original(environment, name)

    kind.__getitem__ = get  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = original  # type: ignore[method-assign]


def _import(script: str, is_module: bool) -> PreloadReply:
    """Run the script's first imports, and note which variables they read."""
    for name in ("sitecustomize", "usercustomize"):  # The first has run, and was not watched.
        file = getattr(importlib.util.find_spec(name), "origin", None)
        if file and not stacks.is_ours(file) and b"RANK" in Path(file).read_bytes():
            raise Unsafe(f"{file} depends on the rank")
    # Python puts this folder first only after the stub has run.
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    added = [] if getattr(sys.flags, "safe_path", False) else [first]
    sys.path[:0] = added
    head = read_head(script, is_module)
    reads: dict[str, str | None] = {}
    had_nvml = _NVML in os.environ
    with _recording(reads), imports.without_collecting():
        os.environ.setdefault(_NVML, "1")
        exec(head.code, {"__name__": "__main__"})
    if not had_nvml and "deepspeed" not in sys.modules:  # DeepSpeed sets it too.
        os.environ.pop(_NVML, None)  # Accelerate 0.25 has removed it already.
    for folder in added:
        sys.path.remove(folder)
    if "torch" not in sys.modules:
        raise Unsafe(head.advice("torch") or f"{script} does not import torch at its top")
    left_out = [name for name in head.later if name not in sys.modules]
    return PreloadReply(reads=reads, advice=head.advice(left_out[0]) if left_out else None)


def _check_fork() -> None:
    torch = sys.modules["torch"]
    devices = [device for name in ("cuda", "xpu") if (device := getattr(torch, name, None))]
    if not (pid := os.fork()):  # A trial, for which OpenBLAS also stops its threads.
        os._exit(any(device._is_in_bad_fork() for device in devices))
    if os.waitpid(pid, 0)[1] or any(device.is_initialized() for device in devices):
        raise Unsafe("an import has initialised a GPU")
    others = [thread.name for thread in threading.enumerate()[1:]] or [
        name
        for task in Path("/proc/self/task").iterdir()
        if task.name != str(os.getpid()) and (name := _thread_name(task)) not in _FORK_SAFE_THREADS
        if name
    ]
    if others:
        raise Unsafe(f"an import has started the thread {others[0]}")


def _thread_name(task: Path) -> str:
    try:
        return (task / "comm").read_text().strip()
    except OSError:
        return ""  # It has just ended.


def _fork(channel: socket.socket) -> bool:
    """Return True in the rank. A fork in between exits, which makes it the launcher's child."""
    reader, writer = os.pipe()
    if not (between := os.fork()):
        parent = os.getpid()
        if pid := os.fork():
            os.write(writer, str(pid).encode())
            os._exit(0)
        os.setsid()
        channel.close()
        while os.getppid() == parent:
            os.sched_yield()
        os.close(reader)
        os.close(writer)  # Now the launcher may signal this process's group.
        return True
    os.close(writer)
    os.waitpid(between, 0)
    with open(reader, "rb") as pipe:
        _send(channel, PreloadReply(pid=int(pipe.read())))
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
    crash_handler.install(variables.guard_is_on("progress"))


class Head(NamedTuple):
    code: CodeType
    end: str  # the first statement that could change what an import does
    later: list[str]  # the slow libraries that come after it

    def advice(self, library: str) -> str | None:
        text = f"{library} comes after {self.end}. Import it above that line"
        return text if library in self.later else None


def read_head(script: str, is_module: bool) -> Head:
    """Find the imports at the top of a script that may be made on behalf of all ranks."""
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
