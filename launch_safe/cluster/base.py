"""The interface of a scheduler. docs/how-it-works.md says how to add one."""

from __future__ import annotations

import contextlib
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launch_safe.protocol.exit_codes import REQUEUE_STOPPED, REQUEUE_TERMINATED
from launch_safe.protocol.plan import Allocation, Environment, Placement
from launch_safe.protocol.variables import SUPERVISED
from launch_safe.util.log import debug

COMMAND_TIMEOUT = 15.0
REQUEUE_TIMEOUT = 100.0  # The other launchers wait two minutes for the lead.
REQUEUE_CODES = (REQUEUE_STOPPED, REQUEUE_TERMINATED)

Ancestors = Mapping[int, Sequence[str]]  # the command line of each, by pid, the parent first
Start = tuple[list[str], dict[str, str]]  # the words before a launcher's command, and their env


@dataclass(frozen=True)
class JobInfo:
    id: str  # the same across requeues; each task of an array has its own. No `-`, `/` or `:`
    cluster: str = ""
    requeues: int = 0
    batch: bool = True  # it runs a batch script that `Scheduler.requeue` can run again
    aliases: tuple[str, ...] = ()  # all that the user may call it in `status` and `report`


@dataclass(frozen=True)
class QueuedJob:
    """A job that has not ended, as a login node sees it."""

    id: str
    names: tuple[str, ...]  # all that the user may call it
    state: str  # for the user: "pending (Priority)"
    waits: bool  # its script is not running
    submitted: float


class Scheduler:
    """What launch-safe asks of the scheduler whose job it runs in. Outside a job, this is used.

    Objects are cheap and short-lived. Only the methods that say "ask" may run a command.
    """

    name = "the scheduler"  # for messages
    volatile = ""  # a pattern for the names of its variables that differ between a job's runs

    def __init__(self, env: Environment) -> None:
        self.env = env

    def job_id(self) -> str | None:
        """Return the id of the running job, or None outside one."""
        return None

    def is_present(self) -> bool:
        """Return whether the environment is this scheduler's."""
        return bool(self.job_id())

    def aliases(self) -> tuple[str, ...]:
        """Return the job's names for `status` and `report`, for when `job` has no answer."""
        return tuple(filter(None, [self.job_id()]))

    def job(self) -> JobInfo | None:
        """Ask which run of which job this is. Called on the lead. With None, it is a new run."""
        return None

    def start_time(self) -> float | None:
        """Ask when this run of the job began, in seconds since 1970."""
        return None

    def end_time(self) -> float | None:
        """Ask when the job will be ended, in seconds since 1970. None means never, or unknown."""
        return None

    # For a scheduler that starts tasks itself, and not only through mpirun:

    def placement(self) -> Placement | None:
        """Return this task's place in its step, or None outside one."""
        return None

    def step_id(self) -> str:
        return ""

    def task_number(self) -> str:
        return ""

    def node_name(self) -> str:
        return socket.gethostname()

    def starter_address(self) -> str | None:
        """Return the address of the host on which this step was started."""
        return None

    def failed_nodes(self, hosts: Sequence[str]) -> list[str]:
        """Ask which of these the scheduler has given up."""
        return []

    def without_inherited_step(self, ancestors: Ancestors) -> dict[str, str]:
        """Return the environment, less a step that this process is no task of."""
        return dict(self.env)

    def allocation(self) -> Allocation | None:
        """Return the job's nodes. A scheduler that does so also has `start_step`."""
        return None

    def start_step(self, allocation: Allocation, nodes: int) -> Start:
        """Return the command that runs a launcher on each of so many nodes of the job."""
        raise NotImplementedError

    def granted_gpus(self, or_job: bool = False) -> tuple[str, ...]:
        """Return the GPUs that this task was given. `or_job`: outside a step, the job's."""
        return ()

    def physical_gpus(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        """Return names that are unique on the node, if these visible GPUs' labels are not."""
        return ()

    # For a scheduler that lets a job requeue itself:

    def can_requeue(self) -> bool:
        """Return whether this is such a job. A wrapper then stays as its batch supervisor."""
        return False

    def requeue(
        self, terminated: bool, timeout: float = REQUEUE_TIMEOUT, avoid: Sequence[str] = ()
    ) -> bool:
        """Ask for the job to run again, or say why not.

        `terminated`: it stopped for a SIGTERM. `avoid`: nodes to leave out, where others can serve.
        """
        return False

    def launcher_env(self) -> dict[str, str]:
        """Ask for what launchers in a container cannot, and add it to the environment."""
        return dict(self.env)

    # For `logs`, `runs` and `status`:

    def starter_pid(self) -> int | None:
        """Return the process that carries this step's output, if it runs on this host."""
        return None

    def log_files(self) -> list[str]:
        """Ask for the paths of the batch job's output."""
        return []

    def appends_to_logs(self) -> bool:
        """Ask whether a requeued job keeps what those files hold."""
        return True

    def queued_jobs(self) -> list[QueuedJob]:
        """Ask for this user's jobs, from outside them. It may raise `CommandError`."""
        return []

    def first_job(self, job: str) -> str:
        """Ask for the `JobInfo.id` of a queued job, which differs if `requeue` has submitted it."""
        return job

    # The same for all schedulers:

    def has_supervisor(self) -> bool:
        """Return whether a wrapper of this very job waits outside the launchers, to requeue it."""
        return SUPERVISED in self.env and self.env[SUPERVISED].partition(" ")[0] == self.job_id()

    def supervisor_address(self) -> str:
        """Return that wrapper's abstract Unix socket, which a container on its host can reach."""
        return f"\0launch-safe {self.env[SUPERVISED]}"

    def request_requeue(self, code: int) -> None:
        """Tell that wrapper of a `REQUEUE_*` code. Called by each launcher before it exits."""
        if code in REQUEUE_CODES and self.has_supervisor():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(self.supervisor_address())  # On other hosts nobody listens.
                connection.send(bytes([code]))


class CommandError(Exception):
    """A scheduler's command is missing, has failed or has not answered."""


class NoAnswer(CommandError):
    """The scheduler has not answered. It may still carry the request out."""


def run(
    argv: Sequence[str], env: Environment, timeout: float = COMMAND_TIMEOUT, feed: str = ""
) -> str:
    """Run a scheduler's command with `feed` as its input, and return its output."""
    debug("running %s, for at most %.0f s", argv[0], timeout)
    # A job that ends sends SIGTERM to all its processes. The command inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))
    try:
        done = subprocess.run(
            argv,
            env=env,
            input=feed,
            capture_output=True,
            timeout=timeout,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{argv[0]} gave no answer in {timeout:.0f} s") from None
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise CommandError(" ".join((done.stderr or done.stdout or f"{argv[0]} failed").split()))
    return done.stdout
