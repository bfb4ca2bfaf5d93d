"""The life of a launcher that runs ranks: it meets the others, and then runs its part."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import threading
from collections.abc import Sequence
from dataclasses import replace

from launch_safe.checkpoint import storage
from launch_safe.coordination.store import Store
from launch_safe.coordination.waiting import poll
from launch_safe.launcher import machine, rank_env, summary
from launch_safe.launcher.attempts import Attempts
from launch_safe.launcher.joint_exit import JointExit
from launch_safe.launcher.rendezvous import network
from launch_safe.launcher.rendezvous.meet import meet
from launch_safe.launcher.rendezvous.meeting import FAREWELL, Invitation, Meeting, Part, part_of
from launch_safe.launcher.settings import bridge
from launch_safe.launcher.settings.bridge import Resolved
from launch_safe.launcher.settings.command import Command
from launch_safe.launcher.specs import Specs
from launch_safe.messages import say, warn
from launch_safe.submit import requeue_request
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
        joint_exit = self._joint_exit()
        code = 0 if self.options.dry_run else self._run_ranks(plan, part, base)
        requeue_request.send(os.environ, code)
        self._await_followers()
        if code and joint_exit:
            joint_exit.leave(code)
        return code

    def _joint_exit(self) -> JointExit | None:
        in_step = self.placement.kind == "slurm" and self.placement.tasks > 1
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
        self.meeting = meet(self._invitation(task), self._make_plan)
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

    def _run_ranks(self, plan: Plan | None, part: Part, base: dict[str, str]) -> int:
        specs = Specs(self.command, self.resolved, part, self.meeting, self.placement.one_node)
        self._serve_storage(part)
        return Attempts(specs, self._shared_environment(part, base), plan).run()

    def _shared_environment(self, part: Part, base: dict[str, str]) -> dict[str, str]:
        env = dict(base)
        visible = part.share.visible or (part.share.gpus if self.slots else None)
        if visible:
            env.update(machine.show_gpus(env, self.device_variables, visible))
        if self.meeting:
            env = {**network.pin(part.pinned, self.meeting.own_address), **env}
        unjoined = "cpu_ranks" not in self.options.guards and self.resolved.mode == bridge.SIMPLE
        if part.world_size > 1 and not self.usable_gpus and unjoined:
            env["ACCELERATE_USE_CPU"] = "True"
        return env

    def _serve_storage(self, part: Part) -> None:
        def serve() -> None:
            with contextlib.suppress(RuntimeError):  # The store has closed.
                storage.serve(Store.connect(part.address, part.port), part.share.node, part.nodes)

        if part.nodes > 1 and part.share.first_rank == part.share.leader:
            threading.Thread(target=serve, daemon=True).start()

    def _await_followers(self) -> None:
        """The lead's store stays open until the others have no more use for it."""
        meeting = self.meeting
        if meeting and meeting.index == 0:
            others = meeting.part.tasks - 1
            poll(lambda: len(meeting.lifelines.closed) >= others, timeout=FAREWELL)
