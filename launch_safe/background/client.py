"""A rank's side of one background save: it fills the buffer, hands the save over, and waits."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from launch_safe.background import formats
from launch_safe.background.buffer import Buffer, MemoryShort, Source
from launch_safe.background.watch import Watch
from launch_safe.checkpoint import layouts
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.save import Save
from launch_safe.protocol import codec, config, shm
from launch_safe.protocol.background import READY, Block, Handover, Outcome, Part, identity
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.util import fs, procfs
from launch_safe.util.log import debug
from launch_safe.util.messages import say

_START_TIMEOUT = 30.0
_FIRST_REMINDER, _LONGEST_SILENCE = 30.0, 600.0
_LONGEST_OUTCOME = 1 << 16


def connect() -> socket.socket:
    """Connect to the writer process, which the launcher starts at the first such call."""
    told = config.current().writer
    if not told or told.identity != identity():
        raise OSError("the ranks have other mounts, rights or libraries than their launcher")
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_START_TIMEOUT)
        with contextlib.suppress(OSError):
            connection.connect(told.address)
            if connection.recv(1) == READY:
                connection.settimeout(None)
                stack.pop_all()
                return connection
    raise OSError(f"the writer process on {os.uname().nodename} does not answer")


class BackgroundSave:
    def __init__(
        self,
        save: Save,
        folder: str,
        connection: socket.socket,
        buffer: Buffer,
        natives: Iterable[object],
    ) -> None:
        """`folder` is the staged one. `natives`: as for `Watch`."""
        self.save, self._connection, self._buffer = save, connection, buffer
        self.shortage: str | None = None  # why a file has not fitted into the buffer
        self.seconds = 0.0  # from its start to its commit, once it is closed
        self._folder, self._target = os.path.realpath(folder), os.path.realpath(save.target)
        self._files: dict[str, list[Part]] = {}
        self._saver: object = threading.current_thread()  # until the handover
        self._awaited, self._is_writing = select.POLLIN, False
        self._watch = Watch(self._before_use, natives)
        buffer.used = 0

    @property
    def is_handed_over(self) -> bool:
        return not self._saver

    def takes(self, path: Any) -> str | None:
        """Return the real path of a file that this thread may leave to the writer process."""
        if self._saver is not threading.current_thread() or self.shortage or self._is_writing:
            return None
        real = os.path.realpath(os.fsdecode(path)) if isinstance(path, (str, os.PathLike)) else ""
        return real if real.startswith(f"{self._folder}/") else None

    def copy(self, sources: Sequence[tuple[str, Source]]) -> list[Block] | None:
        """Copy named bytes into the buffer. Return None, from then on, if it has no room."""
        if self.shortage:
            return None
        try:
            offsets = self._buffer.add([source for _, source in sources])
        except MemoryShort as error:
            self.shortage = str(error)
            return None
        return [(name, at, source.size) for at, (name, source) in zip(offsets, sources)]

    def defer(self, path: str, parts: list[Part]) -> None:
        """Leave a file to the writer process. Until then an empty one holds its place."""
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))  # Another rank may be writing it.
        self._files[path] = parts
        self._watch.paths.add(path)

    def write_now(self, path: str) -> None:
        debug("write %s in the foreground", os.path.basename(path))
        self._watch.paths.remove(path)
        self._is_writing = True
        try:
            formats.write_file(path, self._files.pop(path), self._buffer.view())
        finally:
            self._is_writing = False

    def _before_use(self, path: str) -> None:
        if self.is_handed_over:
            self.wait()
        elif self._saver is threading.current_thread():
            self.write_now(path)

    def end_writes(self) -> None:
        """Write no file here any more: upstream is done, or has failed and its staging must go."""
        self._watch.paths.clear()

    def hand_over(self, began: float) -> None:
        """Send the save to the writer process. All ranks call it, once upstream has written."""
        self._buffer.pin()
        # Native code or another rank may have written or removed one.
        empty = (path for path in self._files if fs.size(Path(path)) == 0)
        files = {os.path.relpath(path, self._folder): self._files[path] for path in empty}
        group, pending = self.save.group, self.save.hand_over()
        rank, umask = int(os.environ.get("RANK", 0)), procfs.field(os.getpid(), "status", "Umask")
        times = began, time.monotonic() - began
        rights = int(umask or "22", 8)
        message = Handover(pending, self._folder, files, rank, group.path, rights, *times)
        shm.own().uncommitted = True
        socket.send_fds(self._connection, [READY], [self._buffer.descriptor], socket.MSG_NOSIGNAL)
        self._saver, self._watch.are_missing = None, True
        self._send(message)
        group.hand_over()
        pid = os.getpid()
        self._watch.has_ended = lambda: os.getpid() != pid and self.is_over()
        self._watch.paths.add(self._target)

    def clean_up(self, cleanup: Cleanup) -> None:
        """Have the writer process refresh and rotate after the commit. Waits now include that."""
        self._awaited = select.POLLRDHUP
        if cleanup.limit:  # An older checkpoint may be about to go.
            prefix = layouts.OF_KIND[self.save.about.kind].prefix
            self._watch.prefixes = (os.path.join(os.path.dirname(self._target), prefix),)
        self._send(cleanup)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `outcome` reports that.
            self._connection.sendall(f"{codec.dumps(message)}\n".encode(), socket.MSG_NOSIGNAL)

    def is_over(self, timeout: float = 0) -> bool:
        """Return whether it is committed or has failed. Any thread or fork may call this."""
        if self._connection.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self._connection, self._awaited)
        return bool(poller.poll(1000 * timeout))

    def wait(self) -> None:
        if self.is_over():
            return
        is_main = threading.current_thread() is threading.main_thread()
        began, silence, group = time.monotonic(), _FIRST_REMINDER, self.save.group
        with shm.phase(shm.Phase.SAVING) if is_main else contextlib.nullcontext():
            while not self.is_over(silence):
                waited = time.monotonic() - began
                silence = min(waited, _LONGEST_SILENCE)
                if group.rank == 0:
                    say(f"still waiting for the commit of {self.save.target} after {waited:.0f} s")

    def outcome(self) -> Outcome:
        """Wait for the writer process, and return its answer."""
        self.wait()
        text = b""
        with contextlib.suppress(ConnectionError):
            text = self._connection.recv(_LONGEST_OUTCOME, socket.MSG_PEEK)
        if text.endswith(b"\n"):
            return codec.loads(Outcome, text)
        who = f"the writer process on {os.uname().nodename}"
        return Outcome(0, f"cannot save {self.save.target}: {who} was killed, perhaps for memory.")

    def close(self) -> CheckpointError | None:
        """Wait until the buffer is free again. Return the error of a save that has failed."""
        error = None
        if self.is_handed_over:
            if self._awaited == select.POLLIN:
                self.clean_up(Cleanup())
            outcome = self.outcome()
            self.seconds = outcome.seconds
            if outcome.error:
                error = CheckpointError(outcome.error)
                error.from_peer = outcome.from_peer
        shm.own().uncommitted = False
        self._watch.close()
        self._connection.close()
        return error
