"""Builds the mpirun and srun commands that start launchers on the hosts of a hostfile."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterable, Sequence

from launch_safe.cluster.base import Start
from launch_safe.cluster.slurm import Slurm
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Environment
from launch_safe.topology.planner import DEVICE_VARIABLES
from launch_safe.util.messages import listed

# Variables that describe one host, one login or one task, and would be wrong on another.
_LOCAL_NAMES = frozenset(
    "_ HOME HOSTNAME HOST LOGNAME USER SHELL SHLVL PWD OLDPWD MAIL DISPLAY TMPDIR TMUX TMUX_PANE "
    "STY KRB5CCNAME DBUS_SESSION_BUS_ADDRESS XDG_RUNTIME_DIR ENVIRONMENT "
    "RANK LOCAL_RANK WORLD_SIZE".split()
).union(DEVICE_VARIABLES)
_LOCAL_PREFIXES = ("SSH_", "XDG_SESSION_", "SLURM", "OMPI_", "PMI", "HYDRA_")
# Debian installs both families side by side, each under a suffix.
_MPIRUNS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra")
_FAMILIES = {None: "", True: " of Open MPI", False: " of MPICH, MVAPICH or Intel MPI"}
_HYDRA_LAUNCHERS = ("mpich", "mvapich", "impi")


def carried(env: Environment) -> list[str]:
    """Return the names of the variables to take along to other hosts."""
    names = (name for name in env if name.isidentifier() and name not in _LOCAL_NAMES)
    return sorted(name for name in names if not name.startswith(_LOCAL_PREFIXES))


def exports(names: Iterable[str]) -> list[str]:
    """Return Open MPI's flags for these. It reads the values itself, so `ps` shows none."""
    return [word for name in names for word in ("-x", name)]


def is_open_mpi(program: str) -> bool:
    """Ask an mpirun whether it is Open MPI's. Any other is taken for a Hydra."""
    version = subprocess.run([program, "--version"], capture_output=True).stdout
    return b"Open MPI" in version or b"OpenRTE" in version


def find_mpirun(open_mpi: bool | None = None, if_missing: str = "") -> str:
    """Return the first mpirun on the PATH, of one family or of any. `if_missing` is the error."""
    for name in filter(shutil.which, _MPIRUNS):
        if open_mpi is None or open_mpi == is_open_mpi(name):
            return name
    default = f"this command needs the mpirun{_FAMILIES[open_mpi]}, and it is not on the PATH."
    raise LaunchError(if_missing or default)


def per_host(launcher: str, hosts: Sequence[str], env: dict[str, str]) -> Start:
    """Return the command for one task per host. `launcher` is DeepSpeed's name for the program."""
    count, names = str(len(hosts)), ",".join(hosts)
    if launcher == "slurm":
        return Slurm(env).start_on(hosts)
    if launcher == "openmpi":  # Unbound, since a task's ranks would inherit a single core.
        flags = ["--map-by", "node", "--bind-to", "none", *exports(carried(env))]
        return [find_mpirun(open_mpi=True), "-n", count, "--host", names, *flags], env
    if launcher in _HYDRA_LAUNCHERS:
        return [find_mpirun(open_mpi=False), "-n", count, "-ppn", "1", "-hosts", names], env
    known = listed(("pdsh", "standard", "openmpi", *_HYDRA_LAUNCHERS, "slurm", "nossh"))
    raise LaunchError(f"--deepspeed_multinode_launcher {launcher} is not one of {known}.")


def per_rank(hosts: Sequence[str], ranks: int, env: dict[str, str]) -> Start:
    """Return the mpirun for so many ranks on each host, placed and bound as Accelerate does it."""
    words = [find_mpirun(), "-n", str(len(hosts) * ranks)]
    if not is_open_mpi(words[0]):
        return [*words, "-ppn", str(ranks), "-hosts", ",".join(hosts)], env
    words += ["--npernode", str(ranks), "--host", ",".join(f"{host}:{ranks}" for host in hosts)]
    return [*words, "--bind-to", "socket", *exports(carried(env))], env
