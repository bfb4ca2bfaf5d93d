"""Notes from the doctor's ranks to the `launch-safe doctor` process that is their launcher.

A problem found is no crash. So the ranks exit with 0, and leave the exit code in a note.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launch_safe.doctor.scratch import Scratch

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
