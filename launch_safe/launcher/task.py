"""The life of a launcher that runs ranks: plan, start, supervise, restart."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace

from launch_safe import variables
from launch_safe.checkpoint import storage
from launch_safe.coordination.job import Ticket, attempt_store
from launch_safe.coordination.store import Store, poll
from launch_safe.launcher import bridge, machine, network, rank_env, rendezvous, summary
from launch_safe.launcher.bridge import Resolved
from launch_safe.launcher.command import Command
from launch_safe.launcher.liaison import Liaison, StoreLiaison
from launch_safe.launcher.logs import Logs
from launch_safe.launcher.meeting import FAREWELL, Invitation, Meeting, Part, part_of
from launch_safe.launcher.processes import Processes, Spec
from launch_safe.launcher.reaper import Reaper
from launch_safe.launcher.signals import Signals
from launch_safe.launcher.supervisor import Supervisor
from launch_safe.messages import EXIT_LOST, LaunchError, say, warn
from launch_safe.topology.plan import make_plan
from launch_safe.topology.records import Gpus, Placement, Plan, Request, Task


class TaskLauncher:
    def __init__(
        self,
        command: Command,
        request: Request,
        resolved: Resolved,
        placement: Placement,
        slots: list[int] | None = None,
    ) -> None:
        """`slots`: the devices that DeepSpeed's host filters leave on this node."""
        self.command, self.request, self.placement = command, request, placement
        self.options, self.resolved, self.slots = command.options, resolved, slots
        self.via_accelerate = self.options.via == "accelerate"
        self.host = socket.gethostname()
        self.device_variables, self.usable_gpus = machine.devices()
        self.meeting: Meeting | None = None
        self._stores: list[Store] = []

    def run(self) -> int:
        if not self.options.dry_run:
            self.command.check_script()
        plan, part = self._plan()
        base = rank_env.inherited(os.environ, part.one_rank_per_task and not self.via_accelerate)
        with bridge.environment(base):
            if not self.via_accelerate:
                self.resolved = bridge.resolve(
                    self.command.args, part.groups, part.share.local_world_size
                )
                base = bridge.build_environment(self.resolved, part.world_size > 1)
        if plan:
            self._announce(plan, part)
        code = 0 if self.options.dry_run else self._run_attempts(part, base)
        self._leave()
        return code

    def _describe(self) -> Task:
        gpu_ids = self.resolved.args.gpu_ids
        if self.slots:
            gpu_ids = ",".join(map(str, self.slots))
        gpus = machine.visible_gpus(os.environ, self.device_variables, self.usable_gpus, gpu_ids)
        stale = {name: os.environ.get(name, "") for name in rank_env.RANK_VARIABLES}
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
                f"Slurm gave {self.host} GPUs, but torch can use none, so the ranks run on CPU. "
                "Check the driver, and that torch is not a CPU build."
            )
        return plan

    def _plan(self) -> tuple[Plan | None, Part]:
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
            return plan, part_of(plan, placement.task or 0)
        if placement.tasks == 1:
            plan = self._make_plan([task])
            part = part_of(plan, 0)
            needs_store = rank_env.has_rank_variables(self.resolved, part)
            if self.options.dry_run or not needs_store:
                return plan, part
        self.meeting = rendezvous.meet(self._invitation(task), self._make_plan)
        return self.meeting.plan, self.meeting.part

    def _invitation(self, task: Task) -> Invitation:
        wiring, placement = self.request.merged, self.placement
        address = wiring.main_process_ip
        if not address and placement.scheduled and placement.tasks > 1:
            address = os.environ.get("MASTER_ADDR")
        several_each = (self.request.flags.num_processes or 0) > placement.tasks
        unplaced = placement.kind == "mpi" and not (
            placement.hosts or placement.one_node or address
        )
        return Invitation(
            placement=placement,
            task=task,
            address=address or None,
            port=wiring.main_process_port,
            digest=self.command.digest,
            timeout=self.command.join_timeout,
            may_use_mpi=unplaced and several_each,
        )

    def _announce(self, plan: Plan, part: Part) -> None:
        options = self.options
        text = summary.as_text(self.placement, plan, part, options)
        if options.dry_run:
            argv = rank_env.rank_command(self.resolved, part, 0)
            if options.json:
                text = json.dumps(summary.as_json(self.placement, plan, part, options, argv))
            else:
                text += f"\ncommand: {shlex.join(argv)}"
            print(text, flush=True)
        elif not self.command.args.quiet:
            say(text)
        for warning in plan.warnings:
            warn(warning)

    def _run_attempts(self, part: Part, base: dict[str, str]) -> int:
        scratch = tempfile.mkdtemp(prefix="launch-safe-")
        reaper, signals = Reaper(scratch), Signals()
        env = self._shared_environment(part, base, scratch)
        has_ranks = rank_env.has_rank_variables(self.resolved, part) and not self.via_accelerate
        logs = Logs(self.resolved.args, scratch) if has_ranks else None
        restarts = self.resolved.args.max_restarts if has_ranks else 0
        self._serve_storage(part)
        attempt = 0
        while True:
            specs = self._specs(part, env, attempt)
            liaison = (
                StoreLiaison(self.meeting, attempt, signals.wake) if self.meeting else Liaison()
            )
            processes = Processes(reaper, on_terminal=part.world_size == 1 and os.isatty(0))
            inbox = scratch if self.options.guards else None
            supervisor = Supervisor(processes, liaison, signals, self.host, inbox)
            if logs:
                logs.open(specs)
            verdict = supervisor.run(specs)
            if logs:
                logs.close()
            again = verdict.restartable and attempt < restarts and liaison.all_stopped
            again = again and not liaison.lost and not supervisor.interrupted
            attempt += 1
            if verdict.failed and liaison.speaks:
                outcome = f"restart {attempt} of {restarts}" if again else "the job has ended"
                say(f"{verdict.text}; {outcome}")
            if not again:
                reaper.close()
                return verdict.code

    def _shared_environment(self, part: Part, base: dict[str, str], inbox: str) -> dict[str, str]:
        env = dict(base)
        visible = part.share.visible or (part.share.gpus if self.slots else None)
        if visible:
            env.update(machine.show_gpus(env, self.device_variables, visible))
        if self.meeting:
            env = {**network.pin(part.pinned, self.meeting.own_address), **env}
        unjoined = "cpu_ranks" not in self.options.guards and self.resolved.mode == bridge.SIMPLE
        if part.world_size > 1 and not self.usable_gpus and unjoined:
            env["ACCELERATE_USE_CPU"] = "True"
        rank_env.add_guards(env, self.options, inbox, part.run)
        return env

    def _serve_storage(self, part: Part) -> None:
        def serve() -> None:
            with contextlib.suppress(RuntimeError):  # The store has closed.
                storage.serve(Store.connect(part.address, part.port), part.share.node, part.nodes)

        if part.nodes > 1 and part.share.first_rank == part.share.leader:
            threading.Thread(target=serve, daemon=True).start()

    def _specs(self, part: Part, shared: dict[str, str], attempt: int) -> list[Spec]:
        share, env = part.share, dict(shared)
        if part.world_size > 1:
            env[variables.STEP] = rank_env.step_of(env)
            env[variables.JOB] = Ticket(
                *(part.address, part.port, attempt, part.world_size),
                *(share.node, part.nodes, share.leader, part.groups),
            ).dumps()
        if self.via_accelerate:
            return [self._stock_spec(part, env)]
        if not rank_env.has_rank_variables(self.resolved, part):
            seen = env.get("RANK", "")  # The stub reports under whatever number it finds.
            argv = rank_env.rank_command(self.resolved, part, 0)
            return [Spec(f"rank 0 ({self.host})", argv, env, int(seen) if seen.isdecimal() else 0)]
        port = self._fresh_port(attempt, serve=True) if attempt else part.port
        specs = []
        for offset, rank in enumerate(share.ranks):
            own = {
                **rank_env.torchrun_defaults(part),
                **env,
                **rank_env.rank_variables(self.resolved, part, offset, attempt, port),
            }
            # DeepSpeed insists that the two agree.
            if own.get("OMPI_COMM_WORLD_LOCAL_RANK", own["LOCAL_RANK"]) != own["LOCAL_RANK"]:
                del own["OMPI_COMM_WORLD_LOCAL_RANK"]
            argv = rank_env.rank_command(self.resolved, part, offset)
            specs.append(Spec(f"rank {rank} ({self.host})", argv, own, rank))
        return specs

    def _stock_spec(self, part: Part, env: dict[str, str]) -> Spec:
        """`accelerate launch`, with the flags that the plan says are right."""
        flags = [f"--num_processes={part.world_size}", f"--num_machines={part.tasks}"]
        if self.meeting:
            flags += [
                f"--machine_rank={self.meeting.index}",
                f"--main_process_ip={part.address}",
                f"--main_process_port={self._fresh_port(0, serve=False)}",
                "--rdzv_backend=static",
            ]
        given = self.command
        if self.resolved.mode == bridge.DEEPSPEED:
            flags.append("--deepspeed_multinode_launcher=standard")
        elif self.resolved.mode == bridge.SIMPLE and part.world_size > 1:
            # Only its multi-GPU mode starts several processes, on CPU too.
            given = replace(given, flags=[flag for flag in given.flags if flag != "--cpu"])
            flags.append("--multi_gpu")
            if self.resolved.on_cpu:
                env["ACCELERATE_USE_CPU"] = "True"
        if part.share.visible:
            flags.append("--gpu_ids=all")
        name = f"accelerate launch ({self.host})"
        return Spec(name, given.stock(*flags), env, part.share.first_rank)

    def _fresh_port(self, attempt: int, serve: bool) -> int:
        """A port on the lead for the ranks' process group, whose old keys would mislead it."""
        assert self.meeting
        keys = attempt_store(self.meeting.store, attempt)
        if self.meeting.index == 0:
            listener = network.listen([0], self.placement.one_node)
            assert listener
            port = listener.getsockname()[1]
            self._stores = [Store.host(listener)] if serve else []
            listener.close()
            keys.set("port", port)
        try:
            return poll(lambda: keys.get("port")) or 0
        except RuntimeError as error:
            raise LaunchError("the lead launcher is gone.", EXIT_LOST) from error

    def _leave(self) -> None:
        """The lead's store stays open until the others have no more use for it."""
        meeting = self.meeting
        if meeting and meeting.index == 0:
            others = meeting.part.tasks - 1
            poll(lambda: len(meeting.lifelines.closed) >= others, timeout=FAREWELL)
