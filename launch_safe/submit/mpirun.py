"""mpirun's flags and variables: the user's, and what a correct job needs besides."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping, Sequence

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import block_sigterm, remote

_COUNTS = set(
    "n np c N npernode pernode npersocket ppr map-by rankfile rf rmaps_base_mapping_policy "
    "rmaps_default_mapping_policy ppn perhost rr grr machinefile".split()
)
_BINDINGS = set(
    "bind-to bind-to-core bind-to-socket cpu-set cpu-list cpus-per-proc cpus-per-rank rankfile rf "
    "hwloc_base_binding_policy hwloc_default_binding_policy".split()
)
# What the launchers need to know of a Slurm job, where ssh and not srun reaches the other hosts.
_JOB = "SLURM_JOB_ID SLURM_CLUSTER_NAME SLURM_RESTART_COUNT SLURM_JOB_END_TIME ENVIRONMENT".split()
_ENV_LIST = "mca_base_env_list"
_MCA_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")
_AGENTS = {"launch-agent", "orte_launch_agent", "prte_launch_agent"}


def is_open_mpi(program: str) -> bool:
    version = subprocess.run([program, "--version"], capture_output=True).stdout
    return b"Open MPI" in version or b"OpenRTE" in version


def find() -> tuple[str, bool]:
    """The program, and whether it is Open MPI's. Any other is taken for a Hydra."""
    for program in filter(shutil.which, ("mpirun", "mpiexec")):
        return program, is_open_mpi(program)
    raise LaunchError("mpirun is not on the PATH. Load its module first, or in a --setup file.")


def _said(flags: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """Flags take one dash or two, and an MCA parameter says the same as its flag."""
    if ":" in flags:
        raise LaunchError(
            "`:` separates programs, and launch-safe mpirun starts one. Leave it out."
        )
    names = {word.lstrip("-").partition("=")[0] for word in flags if word.startswith("-")}
    names |= {word for before, word in zip(flags, flags[1:]) if before.endswith("mca")}
    return names | {name.partition("_MCA_")[2] for name in env if name.startswith(_MCA_PREFIXES)}


def open_mpi(
    flags: Sequence[str], env: Mapping[str, str], resident: bool
) -> tuple[list[str], dict[str, str]]:
    """The flags, and the variables to add."""
    said, words, more = _said(flags, env), list(flags), {}
    if not said & (_COUNTS - {"machinefile"}) and "SLURM_NTASKS" not in env:
        words += ["--map-by", "ppr:1:node"]
    mapping = [*flags, *(value for name, value in env.items() if name.endswith("_mapping_policy"))]
    if not said & _BINDINGS and not any(":pe=" in word.lower() for word in mapping):
        words += ["--bind-to", "none"]  # A launcher's ranks would all inherit its one core.
    if resident and not said & _AGENTS and _under_srun(said):
        more.update(_shielded_daemons())
    given = {word.partition("=")[0] for before, word in zip(flags, flags[1:]) if before == "-x"}
    names = remote.carried(env) + [name for name in _JOB if name in env]
    names = [name for name in names if name not in given]
    # Open MPI refuses -x beside this list. Later entries win.
    if _ENV_LIST in words[:-1]:
        place = words.index(_ENV_LIST) + 1
        words[place] = ";".join([*names, words[place]])
    elif _ENV_LIST in said:
        more[f"OMPI_MCA_{_ENV_LIST}"] = ";".join([*names, env[f"OMPI_MCA_{_ENV_LIST}"]])
    else:
        words += remote.exports(names)
    return words, more


def _under_srun(said: set[str]) -> bool:
    """Whether srun will start Open MPI's daemons, and the shield's path can be passed to it."""
    return "plm" not in said and " " not in "".join(block_sigterm.FOR_DAEMON)


def _shielded_daemons() -> dict[str, str]:
    """The variables of Open MPI 4 and of 5. Where a release reads both, its own wins."""
    command = " ".join(block_sigterm.FOR_DAEMON)
    return {
        "OMPI_MCA_orte_launch_agent": f"{command} orted",
        "PRTE_MCA_prte_launch_agent": f"{command} prted",
    }


def hydra(flags: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Hydra carries the whole environment by itself. Intel's and MVAPICH's bind by default."""
    said, words, more = _said(flags, env), list(flags), {}
    if not said & _COUNTS and not env.keys() & {"SLURM_NTASKS", "I_MPI_PERHOST"}:
        words += ["-ppn", "1"]
    settings = [*env, *flags]
    if not said & {"bind-to", "binding"} and "HYDRA_BINDING" not in env:
        if not any(word.startswith("I_MPI_PIN") for word in settings):
            more["I_MPI_PIN"] = "0"
        if not any(word.startswith(("MV2_ENABLE_AFFINITY", "MV2_CPU_")) for word in settings):
            more["MV2_ENABLE_AFFINITY"] = "0"
    return words, more
