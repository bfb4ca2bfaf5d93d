"""The words that go before a launcher's command line, to run it on other nodes."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence

from launch_safe.protocol.plan import Allocation
from launch_safe.submit import srun
from launch_safe.topology.devices import DEVICE_VARIABLES

# Variables that describe one host, one login or one task, and would be wrong on another.
_LOCAL_NAMES = frozenset(
    "_ HOME HOSTNAME HOST LOGNAME USER SHELL SHLVL PWD OLDPWD MAIL DISPLAY TMPDIR TMUX TMUX_PANE "
    "STY KRB5CCNAME DBUS_SESSION_BUS_ADDRESS XDG_RUNTIME_DIR ENVIRONMENT "
    "RANK LOCAL_RANK WORLD_SIZE".split()
).union(DEVICE_VARIABLES)
_LOCAL_PREFIXES = ("SSH_", "XDG_SESSION_", "SLURM", "OMPI_", "PMI", "HYDRA_")
# The user has not typed srun, so one Ctrl-C must reach the job and not only print its state.
_SRUN = ("srun", "--export=ALL", "--disable-status")
_TASKS_PER_GPU = ("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES")


def carried(env: Mapping[str, str]) -> list[str]:
    """The names of the variables to take along to other hosts."""
    return sorted(
        name
        for name in env
        if name.isidentifier() and name not in _LOCAL_NAMES and not name.startswith(_LOCAL_PREFIXES)
    )


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """`env` for the srun commands below: srun refuses --ntasks-per-node beside these variables."""
    return {name: value for name, value in env.items() if not name.startswith(_TASKS_PER_GPU)}


def srun_in_allocation(env: Mapping[str, str], allocation: Allocation, nodes: int) -> list[str]:
    """One task on each node, with all that the allocation has there."""
    if allocation.components > 1:
        return [
            *_SRUN,
            "--ntasks-per-node=1",
            f"--het-group=0-{allocation.components - 1}",
        ]
    allocated = max((allocation.tasks or 0) // len(allocation.hosts), 1)
    # No step may have more GPUs per task than its job, so such a job keeps its tasks.
    per_node = allocated if "SLURM_GPUS_PER_TASK" in env else 1
    words = [*_SRUN, f"--nodes={nodes}", f"--ntasks={nodes * per_node}"]
    words.append(f"--ntasks-per-node={per_node}")
    if (cpus := env.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        words.append(f"--cpus-per-task={int(cpus) * allocated // per_node}")
    if per_node > 1:
        words += srun.unbind_gpus({}, env)
    if "SLURM_STEP_ID" in env:  # The shell is itself a step, and holds the resources.
        words.append("--overlap")
    return words


def srun_on(hosts: Sequence[str]) -> list[str]:
    count = len(hosts)
    return [
        *(*_SRUN, "--ntasks-per-node=1"),
        *(f"--nodes={count}", f"--ntasks={count}", f"--nodelist={','.join(hosts)}"),
    ]


def exports(names: Iterable[str]) -> list[str]:
    """Names alone: mpirun takes the values from its environment, so `ps` shows none."""
    return [word for name in names for word in ("-x", name)]


def open_mpi_on(program: str, hosts: Sequence[str], names: Iterable[str]) -> list[str]:
    """One task per host. Unbound, since its ranks would inherit a single core."""
    return [
        *(program, "-n", str(len(hosts)), "--host", ",".join(hosts)),
        *("--map-by", "node", "--bind-to", "none", *exports(names)),
    ]


def hydra_on(program: str, hosts: Sequence[str], per_host: int = 1) -> list[str]:
    total = str(len(hosts) * per_host)
    return [program, "-n", total, "-ppn", str(per_host), "-hosts", ",".join(hosts)]


def mpirun_per_rank(
    program: str, hosts: Sequence[str], per_host: int, names: Iterable[str] | None
) -> list[str]:
    """Placed and bound as Accelerate does it. `names` is None for Hydra, which carries all."""
    if names is None:
        return hydra_on(program, hosts, per_host)
    return [
        *(program, "-n", str(len(hosts) * per_host), "--npernode", str(per_host)),
        *("--host", ",".join(f"{host}:{per_host}" for host in hosts)),
        *("--bind-to", "socket", *exports(names)),
    ]


def ssh_to(host: str, env: Mapping[str, str], remote: Sequence[str]) -> list[str]:
    extra = shlex.split(env.get("PDSH_SSH_ARGS_APPEND", ""))
    return ["ssh", "-T", "-o", "BatchMode=yes", *extra, "--", host, shlex.join(remote)]
