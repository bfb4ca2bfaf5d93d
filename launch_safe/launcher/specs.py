"""The processes that a launcher starts for one attempt: its ranks, or `accelerate launch`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any

from launch_safe import variables
from launch_safe.coordination.job import Ticket
from launch_safe.coordination.waiting import poll
from launch_safe.guards import deaths
from launch_safe.launcher import rank_env, signals
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.rendezvous import network
from launch_safe.launcher.rendezvous.meeting import Meeting, Part
from launch_safe.launcher.settings import bridge
from launch_safe.launcher.settings.bridge import Resolved
from launch_safe.launcher.settings.command import Command
from launch_safe.messages import EXIT_LOST, LaunchError

# After a signal, the lead gets this long to answer, so that the whole job ends in good order.
_SIGNAL_PATIENCE = 5.0


def from_lead(meeting: Meeting | None, key: str, make: Callable[[], Any]) -> Any:
    """What `make` returns on the lead."""
    if not meeting:
        return make()
    keys = meeting.store
    if meeting.index == 0:
        keys.set(key, make())
    try:
        return poll(lambda: keys.get(key), crowd=meeting.part.tasks)
    except RuntimeError as error:
        raise LaunchError("the lead launcher is gone.", EXIT_LOST) from error


def await_lead(meeting: Meeting | None, key: str, make: Callable[[], Any]) -> Any:
    """Like `from_lead`, but give up on a signal or when the lead is lost.

    A thread asks, because a store whose host has vanished blocks its caller.
    """
    if not meeting or meeting.index == 0:
        return from_lead(meeting, key, make)
    answer = futures.Future[Any]()

    def ask() -> None:
        try:
            answer.set_result(from_lead(meeting, key, make))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="await-lead", daemon=True).start()
    signalled_at = None
    while not futures.wait([answer], timeout=0.1).done:
        if meeting.lifelines.closed:
            raise LaunchError("the lead launcher is gone.", EXIT_LOST)
        if number := signals.ending():
            signalled_at = signalled_at or time.monotonic()
            if time.monotonic() - signalled_at > _SIGNAL_PATIENCE:
                text = f"received {signals.name(number)} while the lead launcher does not answer."
                raise LaunchError(text, 128 + number)
    return answer.result()


class Specs:
    def __init__(
        self,
        command: Command,
        resolved: Resolved,
        part: Part,
        meeting: Meeting | None,
        one_node: bool,
    ) -> None:
        self.command, self.resolved, self.part, self.meeting = command, resolved, part, meeting
        self.via_accelerate = command.options.via == "accelerate"
        self.has_rank_variables = rank_env.has_rank_variables(resolved, part)
        self._one_node, self._host = one_node, part.share.host

    def ranks(self, env: dict[str, str]) -> list[int]:
        """A script that gets no rank variables goes by whatever number it finds."""
        seen = env.get("RANK", "")
        if not self.has_rank_variables and seen.isdecimal():
            return [int(seen)]
        return list(self.part.share.ranks)

    def make(self, shared: dict[str, str], restart: int, scratch: str) -> list[Spec]:
        part, share, env = self.part, self.part.share, dict(shared)
        if part.world_size > 1:
            env[variables.STEP] = rank_env.step_of(env)
            env[variables.JOB] = Ticket(
                *(part.address, part.port, restart, part.world_size),
                *(share.node, part.nodes, share.leader, part.groups),
            ).dumps()
        if self.via_accelerate:
            return [self._stock(env, restart, scratch)]
        is_python = not self.resolved.args.no_python
        if not self.has_rank_variables:
            argv = rank_env.rank_command(self.resolved, part, 0)
            return [Spec(f"rank 0 ({self._host})", argv, env, self.ranks(env)[0])]
        if part.world_size > 1 and is_python:
            env[variables.PARENT] = str(os.getpid())
        port = self._fresh_port(restart, serve=True) if restart else part.port
        specs = []
        for offset, rank in enumerate(share.ranks):
            own = {
                **rank_env.torchrun_defaults(part),
                **env,
                **rank_env.rank_variables(self.resolved, part, offset, restart, port),
            }
            # DeepSpeed insists that the two agree.
            if own.get("OMPI_COMM_WORLD_LOCAL_RANK", own["LOCAL_RANK"]) != own["LOCAL_RANK"]:
                del own["OMPI_COMM_WORLD_LOCAL_RANK"]
            argv = rank_env.rank_command(self.resolved, part, offset)
            specs.append(Spec(f"rank {rank} ({self._host})", argv, own, rank, is_rank=is_python))
        return specs

    def _stock(self, env: dict[str, str], restart: int, scratch: str) -> Spec:
        """`accelerate launch`, with the flags that the plan says are right."""
        part = self.part
        flags = [f"--num_processes={part.world_size}", f"--num_machines={part.tasks}"]
        flags.append("--max_restarts=0")  # torchrun's restarts stumble over the store's old keys.
        if self.meeting:
            flags += [
                f"--machine_rank={self.meeting.index}",
                f"--main_process_ip={part.address}",
                f"--main_process_port={self._fresh_port(restart, serve=False)}",
                "--rdzv_backend=static",
            ]
        given = self.command
        flags += bridge.clean_files(given.args, self.resolved, scratch)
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
        env[variables.OWNER] = deaths.NO_RANK
        name = f"accelerate launch ({self._host})"
        return Spec(name, given.stock(*flags), env, part.share.first_rank)

    def _fresh_port(self, restart: int, serve: bool) -> int:
        """A port on the lead for the ranks' process group, whose old keys would mislead it."""

        def open_port() -> int:
            listener = network.listen([0], self._one_node)
            assert listener
            port = listener.getsockname()[1]
            if serve:
                assert self.meeting and self.meeting.server
                self.meeting.server.host(listener)
            listener.close()
            return port

        return await_lead(self.meeting, f"port/{restart}", open_port)
