"""Copies files between sites, over gloo and in bounded chunks.

Files go up a binomial tree and down again, so the rounds grow with the logarithm of the sites,
and no site sends more than one stream at a time. A shard goes straight to the site that needs it.
All writers follow one global order, so none can deadlock.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch_safe.checkpoint import manifest
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.distributed.connections import FileChannel
from launch_safe.distributed.group import Group
from launch_safe.util import fs
from launch_safe.util.messages import byte_size, counted, say

_PROGRESS_INTERVAL = 10.0


@dataclass(frozen=True)
class Transfer:
    source: int
    target: int
    files: dict[str, int]  # name to size


def plan(
    held: dict[int, dict[str, int]],
    only_for: Mapping[str, int],
    mostly_for: Mapping[str, int],
    spares: int,
) -> list[Transfer]:
    """`held`: each site's files, updated to what it will have.

    A file of `only_for` goes to its site alone. One of `mostly_for` goes to its site, to the first
    `spares` sites, and to those on the way. All others go everywhere.
    """
    sites = sorted(held)
    position = {site: index for index, site in enumerate(sites)}
    transfers: list[Transfer] = []

    def send(source: int, target: int, files: dict[str, int]) -> None:
        if files:
            held[target].update(files)
            transfers.append(Transfer(source, target, files))

    def lacking(source: int, target: int) -> dict[str, int]:
        files = sorted(held[source].items())
        return {
            name: size for name, size in files if not (name in held[target] or name in only_for)
        }

    # Each child, with all that hangs below it, and its parent.
    tree = [
        (range(index + stride, index + 2 * stride), sites[index])
        for stride in (1 << power for power in range((len(sites) - 1).bit_length()))
        for index in range(0, len(sites) - stride, 2 * stride)
    ]
    for branch, parent in tree:
        send(sites[branch.start], parent, lacking(sites[branch.start], parent))
    for branch, parent in reversed(tree):
        child = sites[branch.start]
        wanted = {
            name: size
            for name, size in lacking(parent, child).items()
            if branch.start < spares or position[mostly_for.get(name, child)] in branch
        }
        send(parent, child, wanted)

    holder = {name: site for site in sites for name in held[site] if name in only_for}
    direct: dict[tuple[int, int], dict[str, int]] = {}
    for name, site in sorted(only_for.items()):
        if name in holder and name not in held[site]:
            direct.setdefault((holder[name], site), {})[name] = held[holder[name]][name]
    for (source, target), files in direct.items():
        send(source, target, files)
    return transfers


def orders(transfers: list[Transfer], sites: list[int]) -> dict[int, list[Any]]:
    """Each site's own transfers, as JSON."""
    result: dict[int, list[Any]] = {site: [] for site in sites}
    for number, transfer in enumerate(transfers):
        for site in (transfer.source, transfer.target):
            result[site].append([number, vars(transfer)])
    return result


def carry_out(
    team: Group, site: int, own_orders: list[Any], home: Path, inbox: Path, announce: bool
) -> None:
    """A writer's part. It reads from `inbox` or else `home`, and writes to `inbox`."""
    for number, fields in own_orders:
        transfer = Transfer(**fields)
        sending = transfer.source == site
        progress = _Progress(team, transfer, home, announce and not sending)
        with contextlib.closing(team.channel(number, sending)) as link:
            for name, size in transfer.files.items():
                path = inbox / manifest.checked_name(name)
                if sending:
                    _send(link, path if path.exists() else home / name, size)
                else:
                    _receive(link, path, size, progress)


def _chunks(size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(size, fs.CHUNK)))
    for offset in range(0, size, fs.CHUNK):
        yield buffer[: min(fs.CHUNK, size - offset)]


def _send(link: FileChannel, path: Path, size: int) -> None:
    with path.open("rb") as file:
        for chunk in _chunks(size):
            if file.readinto(chunk) != len(chunk):
                raise CheckpointError(f"{path} shrank while it was being copied")
            link.send(chunk)


def _receive(link: FileChannel, path: Path, size: int, progress: _Progress) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in _chunks(size):
            link.receive(chunk)
            file.write(chunk)
            progress.advance(len(chunk))


class _Progress:
    def __init__(self, team: Group, transfer: Transfer, home: Path, at_once: bool) -> None:
        self._total, self._done = sum(transfer.files.values()), 0
        self._due = time.monotonic() + _PROGRESS_INTERVAL
        self._title = (
            f"{os.uname().nodename} fetches {counted(len(transfer.files), 'file')} of {home.name} "
            f"from {team.host_of(transfer.source)}"
        )
        if at_once:
            say(f"{self._title} ({byte_size(self._total)})")

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_INTERVAL
            say(f"{self._title}: {byte_size(self._done)} of {byte_size(self._total)}")
