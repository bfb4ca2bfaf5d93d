"""Copies files between the writers of storage groups, over TCP and in bounded chunks.

A writer has one stream at a time, and all follow one global order, so none can deadlock.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from launch_safe.checkpoint import manifest
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.connections import FileChannel
from launch_safe.distributed.group import Group
from launch_safe.protocol.checkpoint import Transfer
from launch_safe.util import fs
from launch_safe.util.messages import byte_size, counted, say

_PROGRESS_INTERVAL = 10.0


def incoming(node: int, transfers: list[Transfer]) -> list[str]:
    return [name for transfer in transfers if transfer.target == node for name in transfer.files]


def carry_out(
    group: Group, transfers: list[Transfer], home: Path, inbox: Path, announce: bool = False
) -> None:
    """Send files from `inbox` or else `home`, and receive into `inbox`. Called on each writer."""
    for transfer in transfers:
        sending = transfer.source == group.node
        progress = _Progress(group, transfer, home, announce and not sending)
        with contextlib.closing(group.channel(transfer.number, sending)) as channel:
            for name, size in transfer.files.items():
                path = inbox / manifest.checked_name(name)
                if sending:
                    _send(channel, path if path.exists() else home / name, size)
                else:
                    _write(path, _received(channel, size, progress))


def offer(
    group: Group, transfers: list[Transfer], folder: Path, accepted: Collection[str]
) -> OSError | None:
    """Carry out transfers that their targets can do without. Called on each writer.

    It receives only the `accepted` files, and none after a failed write, whose error it returns.
    The writers that it sends to and receives from go on in either case.
    """
    failure = None
    for transfer in transfers:
        sending = transfer.source == group.node
        progress = _Progress(group, transfer, folder, False)
        with contextlib.closing(group.channel(transfer.number, sending)) as channel:
            for name, size in transfer.files.items():
                path = folder / manifest.checked_name(name)
                is_wanted = memoryview(bytearray([name in accepted and not failure]))
                channel.receive(is_wanted) if sending else channel.send(is_wanted)
                if is_wanted[0] and sending:
                    _send(channel, path, size)
                elif is_wanted[0]:
                    failure = _try_write(path, _received(channel, size, progress))
    return failure


def _chunks(size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, fs.CHUNK)))
    for offset in range(0, size, fs.CHUNK):
        yield buffer[: min(fs.CHUNK, size - offset)]


def _send(channel: FileChannel, path: Path, size: int) -> None:
    with path.open("rb") as file:
        for chunk in _chunks(size):
            if file.readinto(chunk) != len(chunk):
                raise CheckpointError(f"{path} shrank while it was being copied")
            channel.send(chunk)


def _received(channel: FileChannel, size: int, progress: _Progress) -> Iterator[memoryview]:
    for chunk in _chunks(size):
        channel.receive(chunk)
        progress.advance(len(chunk))
        yield chunk


def _write(path: Path, chunks: Iterator[memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)


def _try_write(path: Path, chunks: Iterator[memoryview]) -> OSError | None:
    try:
        _write(path, chunks)
    except OSError as error:  # A broken connection raises `PeerFailed`, which is none.
        for _ in chunks:  # The sender is in the middle of this file.
            pass
        return error
    return None


class _Progress:
    def __init__(self, group: Group, transfer: Transfer, home: Path, at_once: bool) -> None:
        self._total, self._done = sum(transfer.files.values()), 0
        self._due = time.monotonic() + _PROGRESS_INTERVAL
        self._title = (
            f"{os.uname().nodename} fetches {counted(len(transfer.files), 'file')} of {home.name} "
            f"from {group.host_of(transfer.source)}"
        )
        if at_once:
            say(f"{self._title} ({byte_size(self._total)})")

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_INTERVAL
            say(f"{self._title}: {byte_size(self._done)} of {byte_size(self._total)}")
