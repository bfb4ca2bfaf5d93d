"""Adds to the user's flags and variables for mpirun what a correct job needs."""

from collections.abc import Mapping, Sequence

from launch_safe import cluster
from launch_safe.cluster import block_sigterm, commands
from launch_safe.protocol.exit_codes import LaunchError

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


def _given(flags: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """Return the names of the flags, with one dash or two, and of the MCA parameters."""
    if ":" in flags:
        raise LaunchError(
            "`:` separates programs, and launch-safe mpirun starts one. Leave it out."
        )
    names = {word.lstrip("-").partition("=")[0] for word in flags if word.startswith("-")}
    names |= {word for before, word in zip(flags, flags[1:]) if before.endswith("mca")}
    return names | {name.partition("_MCA_")[2] for name in env if name.startswith(_MCA_PREFIXES)}


def open_mpi(flags: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return Open MPI's flags, and the variables to add."""
    given, words, more = _given(flags, env), list(flags), {}
    if not given & (_COUNTS - {"machinefile"}) and "SLURM_NTASKS" not in env:
        words += ["--map-by", "ppr:1:node"]
    mapping = [*flags, *(value for name, value in env.items() if name.endswith("_mapping_policy"))]
    if not given & _BINDINGS and not any(":pe=" in word.lower() for word in mapping):
        words += ["--bind-to", "none"]  # A launcher's ranks would all inherit its one core.
    # Under a batch supervisor, srun starts Open MPI's daemons, unless `plm` names another way.
    can_wrap = not given & {*_AGENTS, "plm"} and " " not in "".join(block_sigterm.FOR_DAEMON)
    if can_wrap and cluster.scheduler(env).has_supervisor():
        # The variables of Open MPI 4 and of 5. Where a release reads both, its own wins.
        more["OMPI_MCA_orte_launch_agent"] = " ".join([*block_sigterm.FOR_DAEMON, "orted"])
        more["PRTE_MCA_prte_launch_agent"] = " ".join([*block_sigterm.FOR_DAEMON, "prted"])
    exported = {word.partition("=")[0] for flag, word in zip(flags, flags[1:]) if flag == "-x"}
    names = commands.carried(env) + [name for name in _JOB if name in env]
    names = [name for name in names if name not in exported]
    # Open MPI refuses -x beside this list. Later entries win.
    if _ENV_LIST in words[:-1]:
        place = words.index(_ENV_LIST) + 1
        words[place] = ";".join([*names, words[place]])
    elif _ENV_LIST in given:
        more[f"OMPI_MCA_{_ENV_LIST}"] = ";".join([*names, env[f"OMPI_MCA_{_ENV_LIST}"]])
    else:
        words += commands.exports(names)
    return words, more


def hydra(flags: Sequence[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return Hydra's flags, and variables against Intel's and MVAPICH's default binding."""
    given, words, more = _given(flags, env), list(flags), {}  # Hydra carries all variables itself.
    if not given & _COUNTS and not env.keys() & {"SLURM_NTASKS", "I_MPI_PERHOST"}:
        words += ["-ppn", "1"]
    settings = [*env, *flags]
    if not given & {"bind-to", "binding"} and "HYDRA_BINDING" not in env:
        if not any(word.startswith("I_MPI_PIN") for word in settings):
            more["I_MPI_PIN"] = "0"
        if not any(word.startswith(("MV2_ENABLE_AFFINITY", "MV2_CPU_")) for word in settings):
            more["MV2_ENABLE_AFFINITY"] = "0"
    return words, more
