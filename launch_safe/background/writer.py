"""The writer process: it writes, commits and rotates the background saves of a launcher's ranks.

A thread takes each rank's place in the save, and runs the same `Save` as the rank would have. So a
rank may die once it has handed its save over. The process lasts for one attempt. Its launcher
sends a byte to stdin when no more saves will come; if stdin closes, the launcher is dead.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import select
import socket
import time
from typing import IO

from launch_safe.checkpoint import dir_lock
from launch_safe.checkpoint.save import Save
from launch_safe.distributed.group import Group, WriterGroup
from launch_safe.distributed.job import Job
from launch_safe.protocol import codec, config, reports, shm
from launch_safe.protocol.background import READY, Handover, Outcome
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.util.log import debug
from launch_safe.util.messages import say
from launch_safe.util.threads import Thread, start_thread
from launch_safe.util.unix_socket import peer_uid


def main(descriptor: int) -> None:
    listener = socket.socket(fileno=descriptor)
    served: dict[Thread, socket.socket] = {}
    while descriptor in select.select([descriptor, 0], [], [])[0]:
        connection = listener.accept()[0]
        if peer_uid(connection) == os.geteuid():
            served = {thread: each for thread, each in served.items() if thread.is_alive()}
            served[start_thread("writer.save", functools.partial(_serve, connection))] = connection
    start_thread("writer.launcher", _exit_with_launcher)
    for thread, connection in served.items():
        with contextlib.suppress(OSError):  # A rank's fork may have kept the other end open.
            connection.shutdown(socket.SHUT_RD)
        thread.join()
    os._exit(0)


def _exit_with_launcher() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as lines, contextlib.suppress(ConnectionError):
        connection.sendall(READY)
        for buffer in socket.recv_fds(connection, 1, 1)[1]:
            try:
                if line := _read_line(lines):
                    _carry_out(codec.loads(Handover, line), buffer, connection, lines)
            finally:
                os.close(buffer)


def _read_line(lines: IO[bytes]) -> bytes:
    """Return nothing if the rank has died before the end of the line."""
    line = b""
    with contextlib.suppress(ConnectionError):
        line = lines.readline()
    return line if line.endswith(b"\n") else b""


def _carry_out(given: Handover, buffer: int, connection: socket.socket, lines: IO[bytes]) -> None:
    save, outcome = _commit(given, buffer)
    with contextlib.suppress(ConnectionError):
        connection.sendall(f"{codec.dumps(outcome)}\n".encode())
    if not save:
        return
    if line := _read_line(lines):
        save.clean_up(codec.loads(Cleanup, line))
    dir_lock.release(save.location.folder)  # It is ours if the folder is new, or the rank dead.
    connection.shutdown(socket.SHUT_RDWR)
    if save.location.writers > 1:  # The launchers wait for each other only briefly after this.
        with contextlib.suppress(Exception):
            save.group.barrier("rotate")


def _commit(given: Handover, buffer: int) -> tuple[Save | None, Outcome]:
    os.umask(given.umask)
    pending = given.save
    debug("take over the save of %s from rank %d", pending.name, given.rank)
    try:
        save = Save.take_over(pending, functools.partial(_group, given))
        with save.staged():
            _write_files(given, buffer, save.group)
    except Exception as error:
        if not isinstance(error, OSError):  # Those have been printed, or are another rank's.
            say(f"error: cannot save {os.path.join(pending.folder, pending.name)}: {error!r}")
        return None, Outcome(0, str(error) or repr(error), reports.is_collateral(error))
    seconds = time.monotonic() - given.began
    shm.of_rank(given.rank).uncommitted = False
    if given.rank == 0 or not config.current().job:
        reports.event(save.event(seconds, given.pause))
    return save, Outcome(seconds)


def _write_files(given: Handover, buffer: int, group: Group) -> None:
    """Several ranks may have saved one file, as Accelerate's do. One of them writes it."""
    from launch_safe.background import formats  # It imports torch, which takes seconds.

    group.barrier("hand over")
    memory = mmap.mmap(buffer, 0) if given.files else None
    for name, parts in given.files.items():
        if group.is_first(f"{given.save.start.staging.name}/{name}"):  # Each disk has its own.
            formats.write_file(os.path.join(given.folder, name), parts, memory)


def _group(given: Handover) -> Group:
    if given.keys is None:
        return Group()
    return WriterGroup(_job(given.rank), f"save {given.save.name}", given.keys)


@functools.cache
def _job(rank: int) -> Job:
    told = config.current().job
    assert told
    return Job(told, rank)
