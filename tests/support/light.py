"""Light ranks: forks of the test process that run the real commit and resume code.

They meet on a real TCPStore and write small real files. Each node names its own folder, which
is how one machine gets shared, private and mixed disks.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
import time
import traceback
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed  # noqa: F401  Once here, and not in every fork.

from launch_safe.checkpoint import dir_lock, layouts
from launch_safe.checkpoint.layouts.base import LoadRequirements
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.save import Save
from launch_safe.checkpoint.staging import Mode
from launch_safe.checkpoint.storage_groups import Location
from launch_safe.distributed.connections import FileChannel
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import Job, attempt_store, publish_layout
from launch_safe.distributed.store import Store
from launch_safe.protocol.attempt import RESULT, AttemptResult
from launch_safe.protocol.checkpoint import Cleanup, SaveMetadata
from launch_safe.protocol.config import JobConfig
from launch_safe.protocol.plan import TaskAssignment

PER_NODE = 2
# The calls before each of which a rank can be stopped.
DISK_CALLS = ("mkdir", "replace", "fsync", "unlink", "rmdir")


def write(path, text, padding):
    """A file that passes for one of torch's. A rank can be stopped half-way through it."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps({"text": text}))
        return
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("text", text)
        archive.writestr("padding", os.urandom(padding))
        os.fsync(archive.fp.fileno())


def read(path):
    if path.suffix == ".json":
        return json.loads(path.read_text())["text"]
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return archive.read("text").decode()


COMMON = ("pytorch_model.bin", "scheduler.pt", "trainer_state.json")


def own_files(rank):
    return (f"rng_state_{rank}.pth", f"zero/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


@dataclass
class LightJob:
    folders: list  # each node's view of the output folder
    sites: tuple  # each node's storage group
    log: Path
    steps: tuple = ()
    limit: int = 1
    mode: str = Mode.ASIDE
    tag: str = "a"
    padding: int = 0
    copies: int = 1
    guarded: bool = True
    # (rank, number of the call before which it stops, ranks that die with it)
    stop: tuple = None

    @property
    def size(self):
        return len(self.folders) * PER_NODE

    def note(self, **event):
        with self.log.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def events(self, key):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [event for event in map(json.loads, lines) if key in event]

    def run(self, kill_after=None, victims=(), timeout=60):
        """Returns each rank's exit code. As a launcher would, it tells the others of a death."""
        self.log.unlink(missing_ok=True)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        reader, writer = os.pipe()
        host = _fork(lambda: self._serve(listener, reader))
        listener.close()
        pids = {_fork(member): number for number, member in enumerate(self._members(port))}
        codes, start, hit = {}, time.monotonic(), False
        try:
            while len(codes) < len(pids):
                assert time.monotonic() - start < timeout, f"a hang: only {codes} ended"
                for pid in [pid for pid, rank in pids.items() if rank not in codes]:
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        codes[pids[pid]] = os.waitstatus_to_exitcode(status)
                        self._ended(pids[pid], codes, writer)
                late = kill_after is not None and time.monotonic() - start > kill_after
                if not hit and (late or -signal.SIGKILL in codes.values()):
                    hit = True
                    for pid, rank in pids.items():
                        if rank not in codes and rank in (self.stop[2] if self.stop else victims):
                            os.kill(pid, signal.SIGKILL)
                    os.write(writer, b"x")
                time.sleep(0.002)
        finally:
            for pid in [host, *(pid for pid, rank in pids.items() if rank not in codes)]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            os.close(reader)
            os.close(writer)
        return [codes[number] for number in range(len(pids))]

    def _members(self, port):
        """The function of each process."""
        return [functools.partial(self._rank, rank, port) for rank in range(self.size)]

    def _ended(self, number, codes, deaths):
        pass

    def _serve(self, listener, deaths):
        store = Store.host(listener)
        layout = [assignment(node, PER_NODE) for node in range(len(self.folders))]
        publish_layout(store, layout)
        while True:
            self._announce(attempt_store(store, 0), os.read(deaths, 1))

    def _announce(self, store, news):
        store.set(RESULT, AttemptResult(1, "a rank was killed"))

    def _count_calls(self, rank):
        self.calls = 0

        def counted(function):
            def call(*args, **kwargs):
                self.calls += 1
                if self.stop and self.stop[:2] == (rank, self.calls):
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        for name in DISK_CALLS:
            setattr(os, name, counted(getattr(os, name)))
        StoreGroup._arrive = counted(StoreGroup._arrive)
        StoreGroup.channel = counted(StoreGroup.channel)
        FileChannel.__init__ = counted(FileChannel.__init__)
        if self.stop and self.stop[:2] == (rank, "link"):
            FileChannel.__init__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    def _config(self, node, port):
        nodes = len(self.folders)
        return JobConfig("127.0.0.1", port, 0, self.size, node, nodes, node * PER_NODE, nodes)

    def _rank(self, rank, port):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        node = rank // PER_NODE
        job = Job(self._config(node, port), rank)
        writes = job.leads_node and self.sites[node] == node
        location = Location(
            self.folders[node],
            len(set(self.sites)),
            writes,
            self.sites,
        )
        self._count_calls(rank)

        needs = LoadRequirements(layouts.TRAINER, self.size, self.tag, deepspeed=True)
        if path := Resume(StoreGroup(job, "resume"), location, needs).newest():
            texts = {read(path / name) for name in (*COMMON, *own_files(rank))}
            self.note(resumed=sorted(texts), rank=rank)
        for step in self.steps:
            name, text = f"checkpoint-{step}", f"{step} {self.tag}"
            label = SaveMetadata(layouts.TRAINER.kind, step, self.size, self.tag)
            label = replace(label, shard_copies=self.copies)
            save = Save(StoreGroup(job, "save"), location, name, label, self.mode)
            self._save(save, (*(COMMON if rank == 0 else ()), *own_files(rank)), text)
        self._finish()
        dir_lock.release(location.folder)
        self.note(calls=self.calls, rank=rank)

    def _save(self, save, names, text):
        with save.staged() if self.guarded else contextlib.nullcontext(save.target) as folder:
            folder.mkdir(parents=True, exist_ok=True)
            for name in names:
                write(folder / name, text, self.padding)
        self.note(committed=text)
        save.clean_up(Cleanup(limit=self.limit))

    def _finish(self):
        pass


def resumed(job):
    """What all ranks have read."""
    assert not any(job.run())
    events = job.events("resumed")
    assert len(events) == job.size
    (text,) = {text for event in events for text in event["resumed"]}
    return text


def assignment(node, count):
    first = node * count
    return TaskAssignment(f"n{node}", node, first, first, count, 0, count, node, [], None)


def _fork(function):
    if pid := os.fork():
        return pid
    try:
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
