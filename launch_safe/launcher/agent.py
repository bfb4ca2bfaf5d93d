"""The life of a launcher that runs ranks: it meets the others, and then runs its part.

Runs a launcher's ranks, again after a failure, until the lead says that the job is over.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace

from launch_safe import cluster
from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.store import Store
from launch_safe.launcher import accelerate_cli, machine, output, summary, worker_spec
from launch_safe.launcher.accelerate_cli import AccelerateArgs
from launch_safe.launcher.command import Command
from launch_safe.launcher.control import ControlClient, LocalControl, await_lead
from launch_safe.launcher.coordinator import Coordinator
from launch_safe.launcher.graceful_stop import signal_grace
from launch_safe.launcher.joint_exit import JointExit
from launch_safe.launcher.monitor import failure_report, heartbeat
from launch_safe.launcher.monitor.heartbeat import LocalRanks
from launch_safe.launcher.output import Logs, Relay
from launch_safe.launcher.preload import Preloader
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.rendezvous import join
from launch_safe.launcher.rendezvous.params import (
    SHUTDOWN_GRACE,
    LocalPlan,
    RendezvousParams,
    RendezvousResult,
    local_plan,
)
from launch_safe.launcher.signals import STARTED, Signals
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.launcher.worker_spec import WorkerSpecs
from launch_safe.protocol import attempt, codec, variables
from launch_safe.protocol.attempt import AttemptResult, RestartDecision
from launch_safe.protocol.config import Launch, RankConfig
from launch_safe.protocol.plan import Gpus, Placement, Plan, Request, Task
from launch_safe.topology.planner import make_plan
from launch_safe.util import network
from launch_safe.util.messages import say, warn
from launch_safe.util.polling import poll
from launch_safe.util.threads import repeat, start_thread


class Agent:
    def __init__(
        self,
        command: Command,
        request: Request,
        resolved: AccelerateArgs,
        placement: Placement,
        slots: list[int] | None = None,
    ) -> None:
        """`slots`: the devices that DeepSpeed's host filters leave on this node."""
        self.command, self.request, self.placement = command, request, placement
        self.options, self.resolved, self.slots = command.options, resolved, slots
        self.via_accelerate = self.options.via == "accelerate"
        self.host = socket.gethostname()
        self.device_variables, self.usable_gpus = machine.devices()
        self.meeting: RendezvousResult | None = None

    def run(self) -> int:
        if not self.options.dry_run:
            self.command.check_script()
        plan, part = self._plan()
        base = worker_spec.inherited(os.environ, part.one_rank_per_task and not self.via_accelerate)
        with accelerate_cli.environment(base):
            if not self.via_accelerate:
                self.resolved = accelerate_cli.resolve(
                    self.command.args, part.groups, part.share.local_world_size
                )
                base = accelerate_cli.build_environment(self.resolved, part.world_size > 1)
        if plan:
            self._announce(plan, part)
        joint_exit = self._joint_exit()
        code = 0 if self.options.dry_run else self._run_ranks(plan, part, base)
        cluster.scheduler(os.environ).request_requeue(code)
        self._await_followers()
        if code and joint_exit:
            joint_exit.leave(code)
        return code

    def _joint_exit(self) -> JointExit | None:
        in_step = self.placement.ends_with_first_failure and self.placement.tasks > 1
        # The doctor has work left when its launch returns.
        returns = self.options.dry_run or self.command.script[0] == "launch_safe.doctor"
        if self.meeting and in_step and not returns:
            return JointExit(self.meeting, self.placement.one_node)
        return None

    def _describe(self) -> Task:
        gpu_ids = self.resolved.args.gpu_ids
        if self.slots:
            gpu_ids = ",".join(map(str, self.slots))
        gpus = machine.visible_gpus(
            os.environ, self.device_variables, self.usable_gpus, gpu_ids, machine.gpu_uuids()
        )
        stale = {name: os.environ.get(name, "") for name in worker_spec.RANK_VARIABLES}
        return Task(
            host=self.host,
            node="0" if self.placement.kind == "flags" else self.placement.node or self.host,
            request=self.request,
            gpus=Gpus() if self.resolved.on_cpu else gpus,
            local_task=self.placement.local_task,
            slots=len(self.slots) if self.slots else None,
            cores=machine.cores(),
            machine_cores=machine.machine_cores(),
            claims={name: int(value) for name, value in stale.items() if value.isdecimal()},
        )

    def _make_plan(self, tasks: Sequence[Task]) -> Plan:
        plan = make_plan(self.placement, tasks, self.via_accelerate)
        if tasks[0].gpus.labels and not self.usable_gpus:
            plan.warnings.append(
                f"{cluster.scheduler(os.environ).name} gave {self.host} GPUs, but torch can use "
                "none, so the ranks run on CPU. Check the driver, and that torch is not a CPU "
                "build."
            )
        return plan

    def _plan(self) -> tuple[Plan | None, LocalPlan]:
        """The plan is None except on the launcher that speaks for the job."""
        placement, task = self.placement, self._describe()
        if placement.kind == "flags" and self.options.dry_run:
            plan = self._make_plan(
                [
                    replace(
                        task, node=str(n), host=self.host if n == placement.task else f"machine {n}"
                    )
                    for n in range(placement.tasks)
                ]
            )
            plan.warnings.append("this dry run takes the other machines to be like this one.")
            return plan, local_plan(plan, placement.task or 0)
        if placement.tasks == 1:
            plan = self._make_plan([task])
            part = local_plan(plan, 0)
            needs_store = worker_spec.has_rank_variables(self.resolved, part)
            if self.options.dry_run or not needs_store:
                return plan, part
        self.meeting = join(self._invitation(task), self._make_plan)
        return self.meeting.plan, self.meeting.part

    def _invitation(self, task: Task) -> RendezvousParams:
        wiring, placement = self.request.merged, self.placement
        address = wiring.main_process_ip
        if not address and placement.scheduled and placement.tasks > 1:
            address = os.environ.get("MASTER_ADDR")
        several_each = (self.request.flags.num_processes or 0) > placement.tasks
        unplaced = placement.kind == "mpi" and not (
            placement.hosts or placement.one_node or address
        )
        return RendezvousParams(
            placement=placement,
            task=task,
            address=address or None,
            port=wiring.main_process_port,
            digest=self.command.digest,
            timeout=self.command.join_timeout,
            may_use_mpi=unplaced and several_each,
        )

    def _announce(self, plan: Plan, part: LocalPlan) -> None:
        options = self.options
        text = summary.as_text(self.placement, plan, part, options)
        if options.dry_run:
            argv = worker_spec.rank_command(self.resolved, part, 0)
            if options.json:
                text = json.dumps(summary.as_json(self.placement, plan, part, options, argv))
            else:
                text += f"\ncommand: {shlex.join(argv)}"
            print(text, flush=True)
        elif not self.command.args.quiet:
            say(text)
        for warning in plan.warnings:
            warn(warning)

    def _run_ranks(self, plan: Plan | None, part: LocalPlan, base: dict[str, str]) -> int:
        specs = WorkerSpecs(
            self.command, self.resolved, part, self.meeting, self.placement.one_node
        )
        self._serve_storage(part)
        return Attempts(specs, self._shared_environment(part, base), plan).run()

    def _shared_environment(self, part: LocalPlan, base: dict[str, str]) -> dict[str, str]:
        env = dict(base)
        visible = part.share.visible or (part.share.gpus if self.slots else None)
        if visible:
            env.update(machine.show_gpus(env, self.device_variables, visible))
        if self.meeting:
            env = {**network.pin(part.pinned, self.meeting.own_address), **env}
        unjoined = (
            "cpu_ranks" not in self.options.guards and self.resolved.mode == accelerate_cli.SIMPLE
        )
        if part.world_size > 1 and not self.usable_gpus and unjoined:
            env["ACCELERATE_USE_CPU"] = "True"
        return env

    def _serve_storage(self, part: LocalPlan) -> None:
        def serve() -> None:
            with contextlib.suppress(RuntimeError):  # The store has closed.
                storage_groups.serve(
                    Store.connect(part.address, part.port), part.share.node, part.nodes
                )

        if part.nodes > 1 and part.share.first_rank == part.share.leader:
            start_thread("agent.storage-probe", serve)

    def _await_followers(self) -> None:
        """The lead's store stays open until the others have no more use for it."""
        meeting = self.meeting
        if meeting and meeting.index == 0:
            others = meeting.part.tasks - 1
            poll(lambda: len(meeting.lifelines.closed) >= others, timeout=SHUTDOWN_GRACE)


# How long the others get to end their ranks: when only the report waits, and when more does.
_SHORT_WAIT, _LONG_WAIT = 8.0, 20.0
_REQUEUE_WAIT = 120.0


class Attempts:
    def __init__(self, specs: WorkerSpecs, env: dict[str, str], plan: Plan | None) -> None:
        """`plan` is None except on the lead."""
        self._specs, self._env, self._meeting = specs, dict(env), specs.meeting
        self._options, self._part = specs.command.options, specs.part
        self._scratch = tempfile.mkdtemp(prefix="launch-safe-")
        self._reaper, self._signals = Reaper(self._scratch), Signals()
        self._ranks = LocalRanks(self._scratch, self._part.share.host, specs.ranks(env))
        self._ranks.desk.stops = "stop" in self._options.guards
        own_ranks = specs.has_rank_variables and not specs.via_accelerate
        self._logs = Logs(specs.resolved.args, self._scratch) if own_ranks else None
        self._relay = None
        if not self._options.raw_output:
            self._relay = Relay(self._part.world_size, self._part.tasks)
        args = specs.resolved.args
        self._preloader = None
        if self._options.preload:
            self._preloader = Preloader(args.training_script, args.module, self._ranks.desk.stops)
        self._restarts = args.max_restarts
        self._launch: dict[str, object] = {}
        self._steward = plan and Coordinator(specs, plan, self._ranks, self._restarts)

    def run(self) -> int:
        meeting, steward = self._meeting, self._steward
        run, first = await_lead(meeting, "run", lambda: steward and steward.identity)
        self._launch = await_lead(meeting, "launch", lambda: steward and steward.launch)
        worker_spec.add_guards(self._env, self._options, self._scratch, run)
        worker_spec.name_tracker_run(self._env, self._options, self._restarts)
        if meeting and not steward:
            reporter = heartbeat.HeartbeatSender(meeting.store, meeting.index, self._ranks)
            repeat("agent.heartbeat", reporter.pulse, heartbeat.interval(self._part.tasks))
        restart = 0
        while (outcome := self._attempt(restart, first + restart)).again:
            restart += 1
        if self._preloader:
            self._preloader.close()
        if self._relay:
            self._relay.drain()
        self._reaper.close()
        return outcome.code

    def _brief(self) -> RankConfig:
        options = self._options
        return RankConfig(
            None,
            STARTED,
            options.resume,
            options.save_before,
            options.save_every,
            self._specs.via_accelerate,
            launch=codec.decode(Launch, self._launch),
            **(self._steward.memory() if self._steward else {}),
        )

    def _attempt(self, restart: int, number: int) -> RestartDecision:
        meeting, steward, ranks = self._meeting, self._steward, self._ranks
        env = {**self._env, variables.ATTEMPT: str(number)}
        specs = self._specs.make(env, self._brief(), restart, self._scratch)
        liaison = ControlClient(meeting, restart, self._signals.wake) if meeting else LocalControl()
        on_terminal = self._part.world_size == 1 and os.isatty(0)
        supervisor = Supervisor(
            Processes(self._reaper, on_terminal, deaf=ranks.desk.stops),
            liaison,
            self._signals,
            ranks.host,
            ranks if self._options.guards else None,
            steward.record if steward else lambda *_, **__: None,
            self._stderr_tail,
        )
        ranks.begin_attempt()
        if steward:
            steward.begin_attempt(restart, liaison)
        if self._logs:
            self._logs.open(specs)
        if self._relay:
            for spec in specs:
                self._relay.connect(spec)
        if self._preloader:
            self._preloader.prepare(specs, liaison.say_once)
        verdict = supervisor.run(specs)
        if self._logs:
            self._logs.close(specs, ranks.exceptions)
        if self._relay:
            self._relay.drain()
        outcome = self._conclude(supervisor, liaison, verdict, restart)
        if outcome.again and supervisor.interrupted:  # Too late for the lead to hear of it.
            self._signals.repeat(supervisor.interrupted.signal)
        liaison.close()
        return outcome

    def _stderr_tail(self, spec: Spec) -> str:
        if spec.stderr:
            return output.tail(spec.stderr)
        return self._relay.stderr_tail(spec.rank) if self._relay else ""

    def _conclude(
        self, supervisor: Supervisor, liaison: LocalControl, verdict: AttemptResult, restart: int
    ) -> RestartDecision:
        """All launchers leave after the report, so that no scheduler cuts it off."""
        account = asdict(supervisor.account)
        has_news = any(value for key, value in account.items() if key != "host")
        liaison.stopped(account if has_news else None)
        more_follows = verdict.restartable and restart < self._restarts
        wait = _LONG_WAIT + signal_grace() if verdict.signal or more_follows else _SHORT_WAIT
        if self._steward:
            supervisor.wait(lambda: liaison.all_stopped, wait)
            accounts = [attempt.NodeReport(**data) for data in liaison.accounts()]
            outcome = self._steward.conclude(liaison.verdict or verdict, accounts, restart)
            liaison.conclude(outcome)
            return outcome
        supervisor.wait(lambda: liaison.outcome, wait + _REQUEUE_WAIT)
        if not liaison.outcome:  # The lead is lost, and these tracebacks would be too.
            own = [data for data in account["failures"] if not data["collateral"]]
            failure_report.report(None, [attempt.NodeReport(own)])
            if verdict.failed and not liaison.lost:
                say(f"{verdict.text}; the job has ended")
        return liaison.outcome or RestartDecision(verdict.code)
