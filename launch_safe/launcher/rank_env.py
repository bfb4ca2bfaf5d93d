"""The environment and command line of each rank."""

from __future__ import annotations

import os
import string
import sys
from collections.abc import Mapping

from launch_safe import guards, variables
from launch_safe.launcher.rendezvous.meeting import Part
from launch_safe.launcher.settings import bridge
from launch_safe.launcher.settings.bridge import Resolved
from launch_safe.launcher.settings.options import Options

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


def step_of(env: Mapping[str, str]) -> str:
    """Changes when a rank submits or starts a job of its own, which inherits its variables."""
    return " ".join(
        env.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
    )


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
    may_return = restarts or "SLURM_JOB_ID" in env
    is_named = {
        "WANDB_RUN_ID",
        "WANDB_SWEEP_ID",
        "WANDB_RESUME_FROM",
        "WANDB_FORK_FROM",
    } & env.keys()
    if may_return and not is_named and "resume" in options.guards:
        env["WANDB_RUN_ID"] = env[variables.RUN]
        env.setdefault("WANDB_RESUME", "allow")


def has_rank_variables(resolved: Resolved, part: Part) -> bool:
    """A plain one-process job gets none: it may start workers of its own, on its own port."""
    return part.world_size > 1 or resolved.mode != bridge.SIMPLE


def rank_variables(
    resolved: Resolved, part: Part, offset: int, attempt: int, port: int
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


def torchrun_defaults(part: Part) -> dict[str, str]:
    """What torchrun sets unless the user has."""
    threads = {"OMP_NUM_THREADS": "1"} if part.share.local_world_size > 1 else {}
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}


def deepspeed_launcher(resolved: Resolved, part: Part) -> str | None:
    """The launcher of DeepSpeed's own that Accelerate would have used in torchrun's place."""
    if resolved.mode != bridge.DEEPSPEED or part.nodes == 1 or not resolved.args.deepspeed_hostfile:
        return None
    launcher = resolved.args.deepspeed_multinode_launcher or "pdsh"
    return None if launcher == "standard" else launcher


def rank_command(resolved: Resolved, part: Part, offset: int) -> list[str]:
    args, local_rank = resolved.args, part.share.first_local_rank + offset
    words = list(args.training_script_args)
    python = [sys.executable]
    launcher = deepspeed_launcher(resolved, part)
    if launcher == "nossh":
        words.insert(0, f"--local_rank={local_rank}")
    elif resolved.mode != bridge.SIMPLE and not launcher:
        python = [os.environ.get("PYTHON_EXEC", sys.executable)]
        words = [string.Template(word).safe_substitute(local_rank=local_rank) for word in words]
    if has_rank_variables(resolved, part):
        python.append("-u")
    if args.module:
        python.append("-m")
    return [*([] if args.no_python else python), args.training_script, *words]
