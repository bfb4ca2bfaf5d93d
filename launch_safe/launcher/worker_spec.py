"""Builds the command line and the environment of each rank, or of `accelerate launch`."""

from __future__ import annotations

import os
import string
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

import launch_safe
from launch_safe import cluster
from launch_safe.launcher import accelerate_cli
from launch_safe.launcher.accelerate_cli import AccelerateArgs, Mode
from launch_safe.launcher.command import Command, Options
from launch_safe.launcher.control import broadcast
from launch_safe.launcher.processes import Spec
from launch_safe.launcher.rendezvous import RendezvousResult
from launch_safe.protocol import codec, variables
from launch_safe.protocol.config import JobConfig, RankConfig
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.rendezvous import GROUP_PORT, LocalPlan
from launch_safe.util import network

STUB_FOLDER = os.path.join(os.path.dirname(launch_safe.__file__), "guards", "stub")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_MPI_IDENTITY = (
    *("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "OMPI_UNIVERSE_SIZE"),
    *("OMPI_APP_CTX_", "OMPI_NUM_APP_CTX", "OMPI_FIRST_RANKS", "PMIX_", "PMI_"),
    *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_"),
)
# What `deepspeed` sets as torchrun does, and two variables that make torch use our store.
_UNDER_DEEPSPEED = (
    *(*RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT"),
)
_NAMES_TRACKER_RUN = {"WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME_FROM", "WANDB_FORK_FROM"}


def inherited(env: Mapping[str, str], one_rank_per_task: bool) -> dict[str, str]:
    """Return the variables that ranks inherit. Several cannot all be their task's MPI process."""
    dropped = (variables.PRIVATE_PREFIX, *(() if one_rank_per_task else _MPI_IDENTITY))
    if "WANDB_RUN_ID" in env and env["WANDB_RUN_ID"] == env.get(variables.RUN):
        dropped += ("WANDB_RUN_ID", "WANDB_RESUME")  # A rank of another run has submitted this job.
    return {name: value for name, value in env.items() if not name.startswith(dropped)}


def add_guards(env: dict[str, str], options: Options, reports: str, run: str) -> None:
    env[variables.RUN] = run
    env[variables.CHECKSUMS] = str(options.checksums).lower()
    env[variables.SAVE_ON_EACH_NODE] = options.save_on_each_node
    env.pop(variables.NO_GUARD, None)
    if options.no_guard:
        env[variables.NO_GUARD] = ",".join(options.no_guard)
    if options.guards:
        env[variables.REPORTS] = reports
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (STUB_FOLDER, env.get("PYTHONPATH"))))


def name_tracker_run(env: dict[str, str], options: Options, max_restarts: int) -> None:
    """Make Weights & Biases draw one curve for a run that can have several attempts."""
    may_return = max_restarts or cluster.scheduler(env).job_id()
    if may_return and _NAMES_TRACKER_RUN.isdisjoint(env) and "resume" in options.guards:
        env["WANDB_RUN_ID"] = env[variables.RUN]
        env.setdefault("WANDB_RESUME", "allow")


def has_rank_variables(resolved: AccelerateArgs, world_size: int) -> bool:
    """Return False for a plain one-process job: it may start workers, on a port of its own."""
    return world_size > 1 or resolved.mode != Mode.SIMPLE


def _nccl_error_variable() -> str:
    import torch

    return f"{'' if torch.__version__ < (2, 2) else 'TORCH_'}NCCL_ASYNC_ERROR_HANDLING"


def _log_each_rank(specs: list[Spec], folder: str) -> None:
    """Give each rank the file that DeepSpeed's --enable_each_rank_log would."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise LaunchError(
            f"cannot make {folder} for --enable_each_rank_log: {error.strerror}."
        ) from error
    now = time.strftime("%Y%m%d%H%M%S")
    for spec in specs:
        spec.stdout = spec.stderr = os.path.join(folder, f"{now}_rank{spec.rank}.log")


class WorkerSpecs:
    def __init__(
        self,
        command: Command,
        resolved: AccelerateArgs,
        local: LocalPlan,
        rendezvous: RendezvousResult | None,
        one_node: bool,
    ) -> None:
        self.command, self.resolved, self.local = command, resolved, local
        self.rendezvous, self._one_node, self.host = rendezvous, one_node, local.assignment.host
        self.via_accelerate = command.options.via == "accelerate"
        self.has_rank_variables = has_rank_variables(resolved, local.world_size)
        self._deepspeed_launcher = resolved.deepspeed_launcher if local.nodes > 1 else None

    def ranks(self, env: dict[str, str]) -> list[int]:
        """Return the ranks' numbers. A script that gets none goes by whichever it finds."""
        seen = env.get("RANK", "")
        if not self.has_rank_variables and seen.isdecimal():
            return [int(seen)]
        return list(self.local.assignment.ranks)

    def make(
        self, shared: dict[str, str], config: RankConfig, restart: int, scratch: str
    ) -> list[Spec]:
        """Return the processes of one attempt. All launchers call this together."""
        local, assignment, env = self.local, self.local.assignment, dict(shared)
        if local.world_size > 1:
            env[variables.STEP] = cluster.step_of(env)
            node = (assignment.node, local.nodes, assignment.leader, local.local_mains)
            job = JobConfig(local.address, local.port, restart, local.world_size, *node)
            config = replace(config, job=job)
        env[variables.CONFIG] = codec.dumps(config)
        if self.via_accelerate:
            return [self._accelerate_launch(env, restart, scratch)]
        if not self.has_rank_variables:
            return [Spec(f"rank 0 ({self.host})", self.argv(0), env, self.ranks(env)[0])]
        is_python = not self.resolved.args.no_python
        if local.world_size > 1 and is_python:
            env[variables.PARENT] = str(os.getpid())
        deepspeed = self.command.deepspeed
        if not deepspeed:  # torchrun sets these unless the user has.
            env.setdefault(_nccl_error_variable(), "1")
            if assignment.local_world_size > 1:
                env.setdefault("OMP_NUM_THREADS", "1")
        port = self._fresh_port(restart, serve=True) if restart else local.port
        specs = []
        for offset, rank in enumerate(assignment.ranks):
            own = {**env, **self._rank_variables(offset, restart, port)}
            if not deepspeed:
                own["TORCHELASTIC_ERROR_FILE"] = os.path.join(scratch, f"error-{rank}.json")
            # DeepSpeed insists that the two agree.
            if own.get("OMPI_COMM_WORLD_LOCAL_RANK", own["LOCAL_RANK"]) != own["LOCAL_RANK"]:
                del own["OMPI_COMM_WORLD_LOCAL_RANK"]
            name = f"rank {rank} ({self.host})"
            specs.append(Spec(name, self.argv(offset), own, rank, is_rank=is_python))
        if deepspeed and deepspeed.log_folder:
            _log_each_rank(specs, deepspeed.log_folder)
        return specs

    def argv(self, offset: int) -> list[str]:
        """Return the command line of this launcher's rank number `offset`."""
        args, local_rank = self.resolved.args, self.local.assignment.first_local_rank + offset
        python, words = [sys.executable], list(args.training_script_args)
        if deepspeed := self.command.deepspeed:
            words[:0] = [f"--local_rank={local_rank}"] * deepspeed.passes_local_rank
        elif self._deepspeed_launcher == "nossh":
            words.insert(0, f"--local_rank={local_rank}")
        elif self.resolved.mode != Mode.SIMPLE and not self._deepspeed_launcher:
            python = [os.environ.get("PYTHON_EXEC", sys.executable)]
            words = [string.Template(word).safe_substitute(local_rank=local_rank) for word in words]
        if self.has_rank_variables:
            python.append("-u")
        if args.module:
            python.append("-m")
        return [*([] if args.no_python else python), args.training_script, *words]

    def _rank_variables(self, offset: int, restart: int, port: int) -> dict[str, str]:
        """Return what torchrun or `deepspeed` would set."""
        local, assignment, args = self.local, self.local.assignment, self.resolved.args
        values = {
            "RANK": assignment.first_rank + offset,
            "WORLD_SIZE": local.world_size,
            "LOCAL_RANK": assignment.first_local_rank + offset,
            "LOCAL_WORLD_SIZE": assignment.local_world_size,
            "GROUP_RANK": assignment.group_rank,
            "GROUP_WORLD_SIZE": local.local_mains,
            "ROLE_NAME": args.role,
            "ROLE_RANK": assignment.first_rank + offset,
            "ROLE_WORLD_SIZE": local.world_size,
            "MASTER_ADDR": local.address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RESTART_COUNT": restart,
            "TORCHELASTIC_MAX_RESTARTS": args.max_restarts,
            "TORCHELASTIC_RUN_ID": self.command.other.run_id if self.command.other else "none",
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        if self.command.deepspeed:
            values = {name: values[name] for name in _UNDER_DEEPSPEED}
        if self._deepspeed_launcher or self.command.deepspeed:
            values["LOCAL_SIZE"] = assignment.local_world_size
            values.update(CROSS_RANK=assignment.group_rank, CROSS_SIZE=local.local_mains)
        return {name: str(value) for name, value in values.items()}

    def _accelerate_launch(self, env: dict[str, str], restart: int, scratch: str) -> Spec:
        """Return `accelerate launch`, with the flags that the plan says are right."""
        local, command = self.local, self.command
        flags = [f"--num_processes={local.world_size}", f"--num_machines={local.tasks}"]
        flags.append("--max_restarts=0")  # torchrun's restarts stumble over the store's old keys.
        if self.rendezvous:
            flags += [
                f"--machine_rank={self.rendezvous.index}",
                f"--main_process_ip={local.address}",
                f"--main_process_port={self._fresh_port(restart, serve=False)}",
                "--rdzv_backend=static",
            ]
        flags += accelerate_cli.clean_files(command.args, self.resolved, scratch)
        if self.resolved.mode == Mode.DEEPSPEED:
            flags.append("--deepspeed_multinode_launcher=standard")
        elif self.resolved.mode == Mode.SIMPLE and local.world_size > 1:
            # Only its multi-GPU mode starts several processes, on CPU too.
            command = replace(command, flags=[flag for flag in command.flags if flag != "--cpu"])
            flags.append("--multi_gpu")
            if self.resolved.on_cpu:
                env["ACCELERATE_USE_CPU"] = "True"
        if local.assignment.visible:
            flags.append("--gpu_ids=all")
        env[variables.OWNER] = variables.NO_RANK
        name = f"accelerate launch ({self.host})"
        return Spec(name, command.stock(*flags), env, local.assignment.first_rank)

    def _fresh_port(self, restart: int, serve: bool) -> int:
        """Get a port on the lead for the ranks' process group, whose old keys would mislead it."""
        rendezvous = self.rendezvous
        assert rendezvous

        def open_port() -> int:
            listener = network.listen([0], self._one_node)
            assert listener and rendezvous.host_store
            with listener:
                port = listener.getsockname()[1]
                if serve:
                    rendezvous.host_store(listener)
            return port

        return broadcast(rendezvous, GROUP_PORT.of(restart), open_port)
