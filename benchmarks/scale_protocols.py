"""Light stand-ins for a launcher and a rank, and what each does in each protocol."""

from __future__ import annotations

import contextlib
import io
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import scale_meter

from launch_safe.checkpoint import dir_lock, layouts, storage_groups
from launch_safe.checkpoint.layouts.base import LoadRequirements
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.save import Save
from launch_safe.distributed import step_consensus
from launch_safe.distributed.group import StoreGroup
from launch_safe.distributed.job import Job
from launch_safe.distributed.leader_first import LeaderFirst
from launch_safe.distributed.store import Store
from launch_safe.launcher.control import ControlClient
from launch_safe.launcher.monitor import failure_report, heartbeat
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.rendezvous import RendezvousParams
from launch_safe.launcher.rendezvous.join import join
from launch_safe.protocol import attempt
from launch_safe.protocol.attempt import AttemptResult, ProcessState, RankStatus, RestartDecision
from launch_safe.protocol.checkpoint import SaveMetadata
from launch_safe.protocol.codec import Key
from launch_safe.protocol.config import JobConfig
from launch_safe.protocol.plan import DistributedFlags, Placement, Request, Starter, Task
from launch_safe.protocol.ranks import STEPS as STEPS_KEYS
from launch_safe.protocol.shm import Phase
from launch_safe.topology.planner import make_plan
from launch_safe.util import network
from launch_safe.util.stacks import Frame

STEPS, STEP_SECONDS = 300, 0.01
_STACK = [Frame(f"/site-packages/module_{n}.py", str(n), "function") for n in range(20)]
_TRACEBACK = "".join(f"  {frame}\n" for frame in _STACK)
_ASKED = Key[bool]("asked")
_clock = threading.local()


@dataclass(frozen=True)
class Setup:
    nodes: int
    per_node: int
    root: Path
    port: int

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    def disk(self, kind: str, node: int) -> int:
        """The first node that has the same disk."""
        half = self.nodes // 2
        return {"shared": 0, "private": node, "split": half * (node >= half)}[kind]

    def folder(self, kind: str, node: int) -> Path:
        return self.root / kind / str(self.disk(kind, node))


def patch(setup: Setup) -> None:
    """What one machine cannot give: a disk for each node, and steps that keep their pace."""
    measure = storage_groups._probe

    def on_own_disk(probe: Store, path: Path, prefix: str, node: int, nodes: int) -> None:
        kind, _, *rest = path.relative_to(setup.root).parts
        measure(probe, setup.folder(kind, node).joinpath(*rest), prefix, node, nodes)

    vars(storage_groups)["_probe"] = on_own_disk
    vars(step_consensus)["time"] = SimpleNamespace(monotonic=lambda: _clock.now, time=time.time)
    vars(failure_report).update(say=_nothing, show=_nothing)
    dir_lock._beating = True  # Its heartbeat would add calls by the second.


class OnePort(RendezvousParams):
    address = None  # MASTER_ADDR might name another host.

    @property
    def ports(self) -> list[int]:
        """The derived ones might belong to other programs."""
        return [self.port or 0]


class Launcher:
    def __init__(self, setup: Setup, node: int) -> None:
        self.setup, self.node, self.host = setup, node, f"node{node:04}"
        self.ranks = range(node * setup.per_node, (node + 1) * setup.per_node)

    def join(self) -> None:
        setup = self.setup
        # `one_node` keeps the sockets on loopback. The plan goes by the tasks' node names.
        placement = Placement(
            "scale", Starter.STEP, self.node, setup.nodes, str(setup.root), one_node=True
        )
        flags = DistributedFlags(num_processes=setup.size, main_process_port=setup.port)
        params = OnePort(placement, Task(self.host, self.host, Request(flags)), "digest", 600)
        self.rendezvous = join(params, partial(make_plan, placement))
        local = self.rendezvous.local
        assert (local.nodes, local.assignment.ranks) == (setup.nodes, self.ranks)
        client = Store.connect(local.address, local.port)

        def serve() -> None:
            with contextlib.suppress(RuntimeError):  # The store has closed.
                storage_groups.serve(client, self.node, local.nodes)

        threading.Thread(target=serve, daemon=True).start()

    def statuses(self) -> list[RankStatus]:
        state = (ProcessState.RUNNING, Phase.TRAINING)
        return [RankStatus(rank, self.host, *state, 1, STEPS) for rank in self.ranks]

    def stacks(self) -> dict[int, list[Frame]]:
        return dict.fromkeys(self.ranks, _STACK)

    def watch(self) -> None:
        """Send one round of heartbeats, and one dump of all stacks."""
        store, nodes, ranks = self.rendezvous.store, self.setup.nodes, cast(LocalRanks, self)
        if self.node:
            store.fetch(attempt.STACK_REQUEST)  # In place of the heartbeats until one finds it.
            heartbeat.HeartbeatSender(store, self.node, ranks).send()
            return
        receiver = heartbeat.HeartbeatReceiver(store, nodes, ranks)
        receiver.receive()
        assert len(receiver.stacks()) == len(receiver.receive()) == self.setup.size

    def report_exit(self) -> None:
        if self.node == self.setup.nodes - 1:
            control = ControlClient(self.rendezvous, 0, lambda: None)
            control.rank_exited(self.ranks[-1])
            control.close()

    def fail(self) -> None:
        """The last rank fails, and every other one then loses its connection."""
        news, last = threading.Event(), self.setup.size - 1
        control = ControlClient(self.rendezvous, 0, news.set)

        def until(done: Callable[[], object]) -> None:
            while not done():
                news.wait()
                news.clear()

        def failure(rank: int) -> attempt.Failure:
            error = attempt.ExceptionReport(traceback=_TRACEBACK, collateral=rank != last)
            return attempt.Failure(rank, self.host, f"rank {rank}", 1, "failed", error)

        if last in self.ranks:
            control.propose(AttemptResult.of(failure(last)))
        until(lambda: control.result)
        control.send_report(attempt.NodeReport(self.host, tuple(map(failure, self.ranks))))
        if self.node:
            until(lambda: control.decision)
        else:
            until(lambda: control.all_exited)
            reports = control.reports()
            assert len(reports) == self.setup.nodes
            assert control.result and control.result.failure
            failure_report.print_failures(control.result.failure, reports)
            control.publish(RestartDecision(1))
        control.close()


class QuietHost:
    """A framework whose barrier costs nothing, and whose block writes one file."""

    def barrier(self) -> None: ...

    def when_caught(self, callback: Callable[[], None]) -> None: ...

    def await_writes(self, written: dict[str, int]) -> None: ...

    @contextlib.contextmanager
    def watch_collectives(self, seen: Callable[[], None]) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def record_writes(self) -> Iterator[dict[str, int]]:
        yield {"/cache/dataset.arrow": 1}


def _torch_file() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data", "")
    return content.getvalue()


class Rank:
    def __init__(self, setup: Setup, rank: int) -> None:
        self.setup, self.rank, self.node = setup, rank, rank // setup.per_node

    def connect(self) -> None:
        setup, leader = self.setup, self.node * self.setup.per_node
        ticket = JobConfig(
            network.LOOPBACK, setup.port, 0, setup.size, self.node, setup.nodes, leader, setup.nodes
        )
        self.job = Job(ticket, self.rank)

    def probe(self, kind: str) -> None:
        groups = storage_groups.measure(self.job, self.setup.folder(kind, 0) / "out")
        assert groups and groups.of_node[self.node] == self.setup.disk(kind, self.node)

    def go_in_order(self) -> None:
        with LeaderFirst(self.job, QuietHost(), True, self.job.leads_node).block():
            pass

    def _place(self, team: StoreGroup, kind: str) -> storage_groups.Location:
        return storage_groups.locate(team, self.setup.folder(kind, self.node) / "out", quiet=True)

    def commit(self, kind: str, step: int = 1, own_name: str = "") -> None:
        """The files of a ZeRO-2 Trainer: two for each rank, and a few from rank 0."""
        team, rank = StoreGroup(self.job, "save"), self.rank
        label = SaveMetadata(layouts.TRAINER.kind, step, team.size, "run")
        files = [f"rng_state_{rank}.pth", f"step/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"]
        files += [] if rank else ["pytorch_model.bin", "scheduler.pt", "trainer_state.json"]
        files += [own_name.format(rank)] if own_name else []
        save = Save(team, self._place(team, kind), f"checkpoint-{step}", label)
        with save.staged() as folder, scale_meter.counting(scale_meter.Tally()):
            (folder / "step").mkdir(exist_ok=True)
            for name in files:
                (folder / name).write_bytes(b"{}" if name.endswith(".json") else _torch_file())

    def resume(self, kind: str) -> None:
        team = StoreGroup(self.job, "resume")
        needs = LoadRequirements(layouts.TRAINER, team.size, "run", zero=True, deepspeed=True)
        assert Resume(team, self._place(team, kind), needs).newest()

    def train(self) -> None:
        """Half-way, every rank gets a signal."""
        _clock.now, keys = 0.0, self.job.rounds.under(STEPS_KEYS)
        steps = step_consensus.StepConsensus(keys, self.rank, "a step")
        for step in range(STEPS):
            _clock.now += STEP_SECONDS
            scale_meter.own().answers.clear()  # A read is a poll only within one step.
            action = steps.step(int(step >= STEPS // 2), lambda wish, _: wish, step == STEPS - 1)
            # In place of the step's all-reduce: rank 0 must not finish before another has asked.
            if step == STEPS // 2 and self.rank < 2:
                keys.set(_ASKED, True) if self.rank else keys.fetch(_ASKED)
        assert action

    def miss_a_rank(self) -> None:
        """The last rank exits with 0 while the others wait for it."""
        if self.rank < self.setup.size - 1:
            with contextlib.suppress(RuntimeError):
                StoreGroup(self.job, "save").barrier("write")
                raise AssertionError("the wait ended well")


def _nothing(_: object) -> None: ...


@dataclass(frozen=True)
class Protocol:
    rank: Callable[[Rank], None] = _nothing
    launcher: Callable[[Launcher], None] = _nothing


# In the order in which they must run.
PROTOCOLS = {
    "rendezvous": Protocol(launcher=Launcher.join),
    "ranks connect": Protocol(Rank.connect),
    "probe, shared": Protocol(partial(Rank.probe, kind="shared")),
    "probe, private": Protocol(partial(Rank.probe, kind="private")),
    "probe, two disks": Protocol(partial(Rank.probe, kind="split")),
    "leader-first": Protocol(Rank.go_in_order),
    "commit, shared": Protocol(partial(Rank.commit, kind="shared")),
    "resume, shared": Protocol(partial(Rank.resume, kind="shared")),
    "commit, own names": Protocol(partial(Rank.commit, kind="shared", step=2, own_name="{}.json")),
    "commit, private": Protocol(partial(Rank.commit, kind="private")),
    "resume, private": Protocol(partial(Rank.resume, kind="private")),
    "stop": Protocol(Rank.train),
    "monitor": Protocol(launcher=Launcher.watch),
    "early exit": Protocol(Rank.miss_a_rank, Launcher.report_exit),
    "failure": Protocol(launcher=Launcher.fail),
}
