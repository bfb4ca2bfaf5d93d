"""The names of what the doctor writes, and the drill's folder."""

from __future__ import annotations

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from launch_safe.doctor.apart import within
from launch_safe.messages import warn

_PATIENCE = 20.0


def name(token: str) -> str:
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
        return Path(self.output_dir, name(self.token))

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
