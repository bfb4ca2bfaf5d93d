"""Notes from the doctor's ranks to the `launch-safe doctor` process that is their launcher.

A problem found is no crash. So the ranks exit with 0, and leave the exit code in a note.

The names of what the doctor writes, and the drill's folder.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.doctor.isolate import within
from launch_safe.util.messages import warn

# Not under `variables.PRIVATE_PREFIX`, which a launcher removes from what it inherits.
_VARIABLE = "_LAUNCH_DOCTOR"


@dataclass
class Notes:
    code: int | None = None
    scratch: list[Any] | None = None  # the drill's folder, for as long as it exists


@contextlib.contextmanager
def expected() -> Iterator[Notes]:
    """The notes are filled in after the block, and what the ranks left behind is removed."""
    # Nothing is made yet: this process may be replaced by an srun that starts the launchers.
    path = os.path.join(tempfile.gettempdir(), f"launch-safe-doctor-{secrets.token_hex(16)}")
    os.environ[_VARIABLE] = json.dumps([socket.gethostname(), os.getpid(), path])
    notes = Notes()
    try:
        yield notes
    finally:
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            os.unlink(path)
            for line in file:
                vars(notes).update(json.loads(line))
        if notes.scratch:
            Scratch(*notes.scratch).remove()


def leave(**values: Any) -> bool:
    """False if no doctor is there to read it."""
    host, pid, path = json.loads(os.environ.get(_VARIABLE, "[0, 0, 0]"))
    if (host, pid) != (socket.gethostname(), os.getppid()):
        return False
    try:
        with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(values) + "\n")
    except OSError:
        return False
    return True


_PATIENCE = 20.0


def scratch_name(token: str) -> str:
    if not token.isalnum():
        raise ValueError("the doctor's token is malformed")
    return f".launch-safe-doctor-{token}"


@dataclass(frozen=True)
class Scratch:
    output_dir: str
    token: str
    made: int  # how many folders above it did not exist before

    @property
    def path(self) -> Path:
        return Path(self.output_dir, scratch_name(self.token))

    def remove(self) -> None:
        try:
            within(_PATIENCE, f"removing {self.path}", self._remove)
        except OSError as error:
            warn(f"cannot remove {self.path}: {error}. Remove it yourself.")

    def _remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # Another node may be at it too.
            shutil.rmtree(self.path)
        for folder in list(self.path.parents)[: self.made]:
            with contextlib.suppress(OSError):
                folder.rmdir()
