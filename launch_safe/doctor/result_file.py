"""The file in which ranks tell their launcher, the `doctor` command, what is left for it to do.

A problem found is no crash. So the ranks exit with 0, and write the doctor's exit code here. They
also name the drill's scratch folder, which the command removes if they are killed.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

from launch_safe.doctor.isolate import within
from launch_safe.protocol import codec
from launch_safe.protocol.doctor import RESULT_VARIABLE, ResultFile, ResultLine, Scratch
from launch_safe.util.messages import warn

_REMOVAL_TIMEOUT = 20.0


def announce() -> str:
    """Choose the file's path, and put it in the environment. Called by the command."""
    # Nothing is made yet: this process may be replaced by an srun that starts the launchers.
    path = os.path.join(tempfile.gettempdir(), f"launch-safe-doctor-{secrets.token_hex(16)}")
    os.environ[RESULT_VARIABLE] = codec.dumps(ResultFile(socket.gethostname(), os.getpid(), path))
    return path


def append(line: ResultLine) -> bool:
    """Write a line, or return False if the rank's parent will not read it. Called on a rank."""
    given = os.environ.get(RESULT_VARIABLE)
    target = codec.loads(ResultFile, given) if given else None
    if not target or (target.host, target.pid) != (socket.gethostname(), os.getppid()):
        return False
    try:
        with open(target.path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(codec.dumps(line) + "\n")
    except OSError:
        return False
    return True


def collect(path: str) -> int | None:
    """Remove what the ranks left behind, and return their exit code. Called by the command."""
    code = scratch = None
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        os.unlink(path)
        for line in (codec.loads(ResultLine, text) for text in file):
            code, scratch = (code, line.scratch) if line.code is None else (line.code, scratch)
    if scratch:
        remove_scratch(scratch)
    return code


def scratch_path(folder: str, token: str) -> Path:
    """Return a path that the doctor may write and remove. The token may come from the store."""
    if not token.isalnum():
        raise ValueError("the doctor's token is malformed")
    return Path(folder, f".launch-safe-doctor-{token}")


def remove_scratch(scratch: Scratch) -> None:
    path = scratch_path(scratch.output_dir, scratch.token)

    def remove() -> None:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # Another node may be removing it too.
            shutil.rmtree(path)
        for folder in list(path.parents)[: scratch.made]:
            with contextlib.suppress(OSError):
                folder.rmdir()

    try:
        within(_REMOVAL_TIMEOUT, f"removing {path}", remove)
    except OSError as error:
        warn(f"cannot remove {path}: {error}. Remove it yourself.")
