"""The launcher of one task: rendezvous, then start, supervise and decide, until the job is over."""

from __future__ import annotations

import os
import shlex
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from launch_safe import cluster
from launch_safe.checkpoint import storage_groups
from launch_safe.distributed.store import Store
from launch_safe.launcher import (
    accelerate_cli,
    machine,
    output,
    signals,
    summary,
    worker_spec,
    wrapper_link,
)
from launch_safe.launcher.accelerate_cli import AccelerateArgs, Mode
from launch_safe.launcher.command import Command
from launch_safe.launcher.control import ControlClient, JointExit, LocalControl, broadcast
from launch_safe.launcher.coordinator import Coordinator
from launch_safe.launcher.ctrl_c import CtrlC
from launch_safe.launcher.graceful_stop import signal_grace
from launch_safe.launcher.monitor import failure_report, heartbeat
from launch_safe.launcher.preload import Preloader
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.rendezvous import SHUTDOWN_GRACE, RendezvousParams, RendezvousResult
from launch_safe.launcher.rendezvous.join import join
from launch_safe.launcher.save_writer import SaveWriter
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.launcher.worker_spec import WorkerSpecs
from launch_safe.protocol import resume_words, variables
from launch_safe.protocol.attempt import AttemptResult, NodeReport, RestartDecision
from launch_safe.protocol.config import RankConfig
from launch_safe.protocol.exit_codes import EXIT_ORDERED
from launch_safe.protocol.plan import Gpus, Placement, Plan, Request, Task
from launch_safe.protocol.rendezvous import LOOP_CHECKPOINT, RUN, LocalPlan, RunIdentity
from launch_safe.topology.planner import make_plan
from launch_safe.util import network
from launch_safe.util.log import debug
from launch_safe.util.messages import say
from launch_safe.util.polling import poll
from launch_safe.util.threads import repeat, start_thread

# How long the others get to end their ranks: without, and with, a restart or a signal.
_SHORT_WAIT, _LONG_WAIT = 8.0, 20.0
_REQUEUE_WAIT = 120.0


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
        self._command, self._request, self._placement = command, request, placement
        self._options, self._resolved, self._slots = command.options, resolved, slots
        self._via_accelerate = self._options.via == "accelerate"
        self._host = socket.gethostname()
        self._device_variables, self._usable_gpus = machine.devices()

    def run(self) -> int:
        """Run this task's part of the job, and return its exit code."""
        placement, dry_run = self._placement, self._options.dry_run
        if not dry_run:
            self._command.check_script()
        plan, local, rendezvous = self._rendezvous()
        env = self._accelerate_environment(local)
        specs = WorkerSpecs(self._command, self._resolved, local, rendezvous, placement.one_node)
        if plan:
            summary.announce(placement, plan, specs)
        code, joint_exit = 0, None
        if not dry_run:
            exits_jointly = placement.ends_with_first_failure and placement.tasks > 1
            # The doctor has work left when its launch returns.
            if rendezvous and exits_jointly and not self._command.is_doctor:
                joint_exit = JointExit(rendezvous, placement.one_node)
            env = self._add_devices(env, local, rendezvous)
            code = _Attempts(specs, env, plan).run()
        cluster.scheduler(os.environ).request_requeue(code)
        if rendezvous and rendezvous.is_lead:  # Its store stays open until the others have gone.
            closed = rendezvous.liveness.closed
            poll(lambda: len(closed) >= local.tasks - 1, timeout=SHUTDOWN_GRACE)
        debug("exit with %d", code)
        if code and joint_exit:
            joint_exit.exit(code)
        return code

    def _rendezvous(self) -> tuple[Plan | None, LocalPlan, RendezvousResult | None]:
        """Agree on the plan. Only the lead gets all of it, and a lone process needs no store."""
        placement, task, dry_run = self._placement, self._describe_task(), self._options.dry_run
        if placement.kind == "flags" and dry_run:
            numbers = range(placement.tasks)
            hosts = [self._host if n == placement.task else f"machine {n}" for n in numbers]
            plan = self._make_plan([replace(task, node=str(n), host=hosts[n]) for n in numbers])
            plan.warnings.append("this dry run takes the other machines to be like this one.")
            return plan, LocalPlan.of(plan, placement.task or 0), None
        if placement.tasks == 1:
            plan = self._make_plan([task])
            if dry_run or not worker_spec.has_rank_variables(self._resolved, plan.world_size):
                return plan, LocalPlan.of(plan, 0), None
        debug("rendezvous as task %s of %d", placement.task, placement.tasks)
        params = RendezvousParams(placement, task, self._command.digest, self._command.join_timeout)
        rendezvous = join(params, self._make_plan)
        return rendezvous.plan, rendezvous.local, rendezvous

    def _describe_task(self) -> Task:
        slots, placement = self._slots, self._placement
        gpu_ids = ",".join(map(str, slots)) if slots else self._resolved.args.gpu_ids
        gpus = machine.visible_gpus(
            os.environ, self._device_variables, self._usable_gpus, gpu_ids, machine.gpu_uuids()
        )
        stale = {name: os.environ.get(name, "") for name in worker_spec.RANK_VARIABLES}
        return Task(
            host=self._host,
            node="0" if placement.kind == "flags" else placement.node or self._host,
            request=self._request,
            gpus=Gpus() if self._resolved.on_cpu else gpus,
            local_task=placement.local_task,
            slots=len(slots) if slots else None,
            cores=machine.cores(),
            machine_cores=machine.machine_cores(),
            rank_variables={name: int(value) for name, value in stale.items() if value.isdecimal()},
        )

    def _make_plan(self, tasks: Sequence[Task]) -> Plan:
        plan = make_plan(self._placement, tasks, self._via_accelerate)
        if tasks[0].gpus.labels and not self._usable_gpus:
            plan.warnings.append(
                f"{cluster.scheduler(os.environ).name} gave {self._host} GPUs, but torch can use "
                "none, so the ranks run on CPU. Check the driver, and that torch is not a CPU "
                "build."
            )
        return replace(plan, node_names=tuple(task.node for task in tasks))

    def _accelerate_environment(self, local: LocalPlan) -> dict[str, str]:
        """Resolve Accelerate's arguments for this plan, and return what it would give a rank."""
        is_one_rank = local.world_size == local.tasks and not self._via_accelerate
        env = worker_spec.inherited(os.environ, is_one_rank)
        if self._via_accelerate or self._command.other:
            return env
        with accelerate_cli.environment(env):
            self._resolved = accelerate_cli.resolve(
                self._command.args, local.local_mains, local.assignment.local_world_size
            )
            return accelerate_cli.build_environment(self._resolved, local.world_size > 1)

    def _add_devices(
        self, env: dict[str, str], local: LocalPlan, rendezvous: RendezvousResult | None
    ) -> dict[str, str]:
        """Add the variables that choose the ranks' GPUs and network interfaces."""
        share = local.assignment
        # `deepspeed` shows a node's ranks their own devices and no others, also on CPU.
        is_narrowed = self._command.deepspeed and share.count == share.local_world_size
        own = share.gpus if self._slots or is_narrowed else None
        if is_narrowed and not own:
            own = [str(slot) for slot in self._slots or range(share.count)]
        if visible := share.visible or own:
            env = {**env, **machine.show_gpus(env, self._device_variables, visible)}
        if rendezvous:
            env = {**network.pin(local.pinned, rendezvous.own_address), **env}
        on_cpu = local.world_size > 1 and not self._usable_gpus
        is_simple = self._resolved.mode == Mode.SIMPLE
        if on_cpu and is_simple and "cpu_ranks" not in self._options.guards:
            env = {**env, "ACCELERATE_USE_CPU": "True"}
        return env


class _Attempts:
    """Runs the ranks, again after a failure, until the lead decides that the job is over."""

    def __init__(self, specs: WorkerSpecs, env: dict[str, str], plan: Plan | None) -> None:
        """`plan` is None except on the lead."""
        self._specs, self._env, self._rendezvous = specs, dict(env), specs.rendezvous
        local, args = specs.local, specs.resolved.args
        self._options, self._local = specs.command.options, local
        self._max_restarts = args.max_restarts
        self._scratch = tempfile.mkdtemp(prefix="launch-safe-")
        self._reaper = Reaper(self._scratch)
        signals.handle_all()
        self._ranks = ranks = heartbeat.LocalRanks(self._scratch, specs.host, specs.ranks(env))
        ranks.shared.stops = "stop" in self._options.guards
        starts_ranks = specs.has_rank_variables and not specs.via_accelerate
        self._logs = output.Logs(args) if starts_ranks and output.wants_logs(args) else None
        self._relay = output.Relay(local.world_size, local.tasks, self._options.raw_output)
        self._preloader = Preloader(args, self._options.preload, ranks.shared.stops)
        store = self._rendezvous.store if self._rendezvous else None
        self._coordinator = plan and Coordinator(specs.command, plan, ranks, store)

    def run(self) -> int:
        rendezvous, env, restart = self._rendezvous, self._env, 0
        run = broadcast(rendezvous, RUN, self._identity) if rendezvous else self._identity()
        if run.is_finished or run.is_stopped:
            self._reaper.close()
            return EXIT_ORDERED if run.is_stopped else 0
        worker_spec.add_guards(env, self._options, self._scratch, run.run)
        worker_spec.name_tracker_run(env, self._options, self._max_restarts)
        self._start_threads()
        while (decision := self._attempt(run, restart)).should_restart:
            restart += 1
        self._preloader.close()
        self._relay.drain()
        self._reaper.close()
        return decision.code

    def _identity(self) -> RunIdentity:
        assert self._coordinator
        return self._coordinator.identity

    def _start_threads(self) -> None:
        """Start the threads that last until the launcher exits."""
        local, rendezvous = self._local, self._rendezvous
        if local.nodes > 1 and local.leads_node:
            start_thread("agent.storage-probe", self._serve_storage_probe)
        if self._coordinator:
            self._coordinator.start_threads()
        elif rendezvous:
            sender = heartbeat.HeartbeatSender(rendezvous.store, rendezvous.index, self._ranks)
            repeat("agent.heartbeat", sender.send, heartbeat.interval(local.tasks))

    def _serve_storage_probe(self) -> None:
        store = Store.connect(self._local.address, self._local.port)
        storage_groups.serve(store, self._local.assignment.node, self._local.nodes)

    def _attempt(self, run: RunIdentity, restart: int) -> RestartDecision:
        rendezvous, ranks = self._rendezvous, self._ranks
        debug("start attempt %d of run %s", run.first_attempt + restart, run.run)
        writer = SaveWriter(self._options.background_saves != "off")
        specs = self._make_specs(run, restart, writer)
        writer.env = specs[0].env
        control = ControlClient(rendezvous, restart, signals.wake) if rendezvous else LocalControl()
        on_terminal = self._local.world_size == 1 and os.isatty(0)
        ctrl_c = None
        # On a shared terminal, a program between us and the script would die of the first Ctrl-C.
        is_indirect = self._specs.via_accelerate or self._specs.resolved.args.no_python
        if self._coordinator and not (on_terminal and is_indirect):
            ctrl_c = CtrlC(self._coordinator.steering, ranks.shared, on_terminal)
        supervisor = Supervisor(
            Processes(self._reaper, on_terminal, ranks.shared.stops),
            control,
            ranks.host,
            ranks if self._options.guards else None,
            self._coordinator.write if self._coordinator else lambda *_: None,
            self._relay.stderr_tail,
            writer,
            ctrl_c,
        )
        ranks.begin_attempt()
        if self._coordinator:
            self._coordinator.begin_attempt(restart, control)
        if self._logs:
            self._logs.open(specs)
        for spec in specs:
            self._relay.connect(spec)
        self._preloader.prepare(specs, control.say)

        result = supervisor.run(specs)

        if self._logs:
            self._logs.close(specs, ranks.exceptions)
        self._relay.drain()
        decision = self._decide(supervisor, control, result, restart)
        if (
            decision.should_restart and supervisor.interrupted
        ):  # Too late for the lead to hear of it.
            signals.repeat(supervisor.interrupted.signal)
        control.close()
        return decision

    def _make_specs(self, run: RunIdentity, restart: int, writer: SaveWriter) -> list[Spec]:
        config = RankConfig(
            started=signals.STARTED,
            resume=self._options.resume,
            save_before=self._options.save_before,
            save_every=self._options.save_every,
            background_saves=self._options.background_saves,
            writer=writer.address,
            shard_copies=self._options.shard_copies,
            under_torchrun=self._specs.via_accelerate,
            may_restart=self._max_restarts > 0,
            can_resume_loop=run.resume_words is not None,
            launch=run.launch,
        )
        if self._coordinator:
            config = self._coordinator.add_history(config)
            config = replace(config, loop=self._coordinator.find_loop_checkpoint(restart))
        words = self._resume_words(run, restart, config.loop.checkpoint or "")
        env = {**self._env, variables.ATTEMPT: str(run.first_attempt + restart)}
        specs = self._specs.make(env, config, restart, self._scratch)
        return [replace(spec, argv=[*spec.argv, *words]) for spec in specs]

    def _resume_words(self, run: RunIdentity, restart: int, checkpoint: str) -> list[str]:
        """Return what the script of a hand-written loop gets. The lead's `checkpoint` counts."""
        if not run.resume_words or not (run.first_attempt + restart or self._options.resume):
            return []
        if self._rendezvous:
            checkpoint = broadcast(
                self._rendezvous, LOOP_CHECKPOINT.of(restart), lambda: checkpoint
            )
        words = resume_words.filled(run.resume_words, checkpoint) if checkpoint else []
        if words and self._coordinator:
            say(f"resuming from {checkpoint}: the script gets {shlex.join(words)}")
        return words

    def _decide(
        self, supervisor: Supervisor, control: LocalControl, result: AttemptResult, restart: int
    ) -> RestartDecision:
        """Get the lead's decision. All wait for its report, so that no scheduler cuts that off."""
        control.send_report(report := supervisor.report)
        may_restart = result.restartable and restart < self._max_restarts
        timeout = _LONG_WAIT + signal_grace() if result.signal or may_restart else _SHORT_WAIT
        if self._coordinator:
            supervisor.wait(lambda: control.all_exited, timeout)
            result = control.result or result
            decision = self._coordinator.end_attempt(control, result, restart, self._max_restarts)
            control.publish(decision)
            return decision
        supervisor.wait(lambda: control.decision, timeout + _REQUEUE_WAIT)
        if not control.decision:  # The lead is lost, and these tracebacks would be too.
            own = tuple(each for each in report.failures if not each.error.collateral)
            failure_report.print_failures(None, [NodeReport(report.host, own)])
            if result.failed and not control.lost:
                say(f"{result.text}; the {wrapper_link.scope()} has ended")
        return control.decision or RestartDecision(result.code)
