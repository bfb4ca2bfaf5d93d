"""Writes a file so that readers see all of it or none. The stub imports this: keep it light."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# In a checkpoint folder, recovery deletes what a dead job has left under such a name.
TEMPORARY_PREFIX = "_launch-safe-trash-"


class AtomicWrite:
    """Gives a `with` block a temporary path, and then publishes that file as `target`."""

    def __init__(
        self,
        target: str | os.PathLike[str],
        publish: Callable[[str, str], object] = os.replace,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        """`folder` holds the temporary file. By default it is the target's."""
        self._target, self._publish = os.fspath(target), publish
        name = TEMPORARY_PREFIX + os.urandom(6).hex()
        self._temporary = os.path.join(folder or os.path.dirname(target), name)

    def __enter__(self) -> str:
        return self._temporary

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if not error_type:
                self._publish(self._temporary, self._target)
        finally:
            try:  # noqa: SIM105  contextlib is too heavy for the stub.
                os.unlink(self._temporary)
            except OSError:
                pass
