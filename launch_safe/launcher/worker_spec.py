"""The processes that a launcher starts for one attempt: its ranks, or `accelerate launch`.

The environment and command line of each rank.
"""

from __future__ import annotations

import os
import string
import sys
from collections.abc import Mapping
from dataclasses import replace

from launch_safe import cluster, guards
from launch_safe.launcher import accelerate_cli
from launch_safe.launcher.accelerate_cli import AccelerateArgs
from launch_safe.launcher.command import Command, Options
from launch_safe.launcher.control import await_lead
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.rendezvous.params import LocalPlan, RendezvousResult
from launch_safe.protocol import codec, config, variables
from launch_safe.protocol.config import JobConfig
from launch_safe.util import network


class WorkerSpecs:
    def __init__(
        self,
        command: Command,
        resolved: AccelerateArgs,
        part: LocalPlan,
        meeting: RendezvousResult | None,
        one_node: bool,
    ) -> None:
        self.command, self.resolved, self.part, self.meeting = command, resolved, part, meeting
        self.via_accelerate = command.options.via == "accelerate"
        self.has_rank_variables = has_rank_variables(resolved, part)
        self._one_node, self._host = one_node, part.share.host

    def ranks(self, env: dict[str, str]) -> list[int]:
        """A script that gets no rank variables goes by whatever number it finds."""
        seen = env.get("RANK", "")
        if not self.has_rank_variables and seen.isdecimal():
            return [int(seen)]
        return list(self.part.share.ranks)

    def make(
        self, shared: dict[str, str], rank_config: config.RankConfig, restart: int, scratch: str
    ) -> list[Spec]:
        part, share, env = self.part, self.part.share, dict(shared)
        if part.world_size > 1:
            env[variables.STEP] = cluster.step_of(env)
            job = JobConfig(
                *(part.address, part.port, restart, part.world_size),
                *(share.node, part.nodes, share.leader, part.groups),
            )
            rank_config = replace(rank_config, job=job)
        env[variables.CONFIG] = codec.dumps(rank_config)
        if self.via_accelerate:
            return [self._stock(env, restart, scratch)]
        is_python = not self.resolved.args.no_python
        if not self.has_rank_variables:
            argv = rank_command(self.resolved, part, 0)
            return [Spec(f"rank 0 ({self._host})", argv, env, self.ranks(env)[0])]
        if part.world_size > 1 and is_python:
            env[variables.PARENT] = str(os.getpid())
        port = self._fresh_port(restart, serve=True) if restart else part.port
        specs = []
        for offset, rank in enumerate(share.ranks):
            own = {
                **torchrun_defaults(part),
                **env,
                **rank_variables(self.resolved, part, offset, restart, port),
            }
            # DeepSpeed insists that the two agree.
            if own.get("OMPI_COMM_WORLD_LOCAL_RANK", own["LOCAL_RANK"]) != own["LOCAL_RANK"]:
                del own["OMPI_COMM_WORLD_LOCAL_RANK"]
            argv = rank_command(self.resolved, part, offset)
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
        flags += accelerate_cli.clean_files(given.args, self.resolved, scratch)
        if self.resolved.mode == accelerate_cli.DEEPSPEED:
            flags.append("--deepspeed_multinode_launcher=standard")
        elif self.resolved.mode == accelerate_cli.SIMPLE and part.world_size > 1:
            # Only its multi-GPU mode starts several processes, on CPU too.
            given = replace(given, flags=[flag for flag in given.flags if flag != "--cpu"])
            flags.append("--multi_gpu")
            if self.resolved.on_cpu:
                env["ACCELERATE_USE_CPU"] = "True"
        if part.share.visible:
            flags.append("--gpu_ids=all")
        env[variables.OWNER] = variables.NO_RANK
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


STUB_FOLDER = os.path.join(os.path.dirname(guards.__file__), "stub")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_MPI_IDENTITY = (
    *("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "OMPI_UNIVERSE_SIZE"),
    *("OMPI_APP_CTX_", "OMPI_NUM_APP_CTX", "OMPI_FIRST_RANKS", "PMIX_", "PMI_"),
    *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_"),
)


def inherited(env: Mapping[str, str], one_rank_per_task: bool) -> dict[str, str]:
    """Several ranks cannot all be the one MPI process that their launcher was started as."""
    dropped = (variables.PRIVATE_PREFIX, *(() if one_rank_per_task else _MPI_IDENTITY))
    if "WANDB_RUN_ID" in env and env["WANDB_RUN_ID"] == env.get(variables.RUN):
        dropped += ("WANDB_RUN_ID", "WANDB_RESUME")  # A rank of another run has submitted this job.
    return {name: value for name, value in env.items() if not name.startswith(dropped)}


def add_guards(env: dict[str, str], options: Options, inbox: str, run: str) -> None:
    env[variables.RUN] = run
    env[variables.CHECKSUMS] = str(options.checksums).lower()
    env[variables.SAVE_ON_EACH_NODE] = options.save_on_each_node
    env.pop(variables.NO_GUARD, None)
    if options.no_guard:
        env[variables.NO_GUARD] = ",".join(options.no_guard)
    if options.guards:
        env[variables.REPORTS] = inbox
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (STUB_FOLDER, env.get("PYTHONPATH"))))


def name_tracker_run(env: dict[str, str], options: Options, restarts: int) -> None:
    """Where a run can have several attempts, Weights & Biases is to draw one curve for them."""
    may_return = restarts or cluster.scheduler(env).job_id()
    is_named = {
        "WANDB_RUN_ID",
        "WANDB_SWEEP_ID",
        "WANDB_RESUME_FROM",
        "WANDB_FORK_FROM",
    } & env.keys()
    if may_return and not is_named and "resume" in options.guards:
        env["WANDB_RUN_ID"] = env[variables.RUN]
        env.setdefault("WANDB_RESUME", "allow")


def has_rank_variables(resolved: AccelerateArgs, part: LocalPlan) -> bool:
    """A plain one-process job gets none: it may start workers of its own, on its own port."""
    return part.world_size > 1 or resolved.mode != accelerate_cli.SIMPLE


def rank_variables(
    resolved: AccelerateArgs, part: LocalPlan, offset: int, attempt: int, port: int
) -> dict[str, str]:
    """What torchrun would set."""
    share, args = part.share, resolved.args
    values = {
        "RANK": share.first_rank + offset,
        "WORLD_SIZE": part.world_size,
        "LOCAL_RANK": share.first_local_rank + offset,
        "LOCAL_WORLD_SIZE": share.local_world_size,
        "GROUP_RANK": share.group_rank,
        "GROUP_WORLD_SIZE": part.groups,
        "ROLE_NAME": args.role,
        "ROLE_RANK": share.first_rank + offset,
        "ROLE_WORLD_SIZE": part.world_size,
        "MASTER_ADDR": part.address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": args.max_restarts,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if deepspeed_launcher(resolved, part):
        values.update(
            LOCAL_SIZE=share.local_world_size, CROSS_RANK=share.group_rank, CROSS_SIZE=part.groups
        )
    return {name: str(value) for name, value in values.items()}


def torchrun_defaults(part: LocalPlan) -> dict[str, str]:
    """What torchrun sets unless the user has."""
    threads = {"OMP_NUM_THREADS": "1"} if part.share.local_world_size > 1 else {}
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}


def deepspeed_launcher(resolved: AccelerateArgs, part: LocalPlan) -> str | None:
    """The launcher of DeepSpeed's own that Accelerate would have used in torchrun's place."""
    if (
        resolved.mode != accelerate_cli.DEEPSPEED
        or part.nodes == 1
        or not resolved.args.deepspeed_hostfile
    ):
        return None
    launcher = resolved.args.deepspeed_multinode_launcher or "pdsh"
    return None if launcher == "standard" else launcher


def rank_command(resolved: AccelerateArgs, part: LocalPlan, offset: int) -> list[str]:
    args, local_rank = resolved.args, part.share.first_local_rank + offset
    words = list(args.training_script_args)
    python = [sys.executable]
    launcher = deepspeed_launcher(resolved, part)
    if launcher == "nossh":
        words.insert(0, f"--local_rank={local_rank}")
    elif resolved.mode != accelerate_cli.SIMPLE and not launcher:
        python = [os.environ.get("PYTHON_EXEC", sys.executable)]
        words = [string.Template(word).safe_substitute(local_rank=local_rank) for word in words]
    if has_rank_variables(resolved, part):
        python.append("-u")
    if args.module:
        python.append("-m")
    return [*([] if args.no_python else python), args.training_script, *words]
