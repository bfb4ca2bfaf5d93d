"""The interface of a scheduler. docs/how-it-works.md says how to add one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class JobInfo:
    id: str  # the same across requeues; each task of an array has its own
    cluster: str = ""
    requeues: int = 0
    batch: bool = True  # it runs a batch script, so it can be requeued
    aliases: tuple[str, ...] = ()  # all that the user may call it in `status` and `report`


class Scheduler:
    """What launch-safe asks of the scheduler whose job it runs in. This base class is none."""

    name = "the scheduler"  # for messages

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env

    def job_id(self) -> str | None:
        """Return the id of the running job, or None outside one. It runs no command."""
        return None

    def job(self) -> JobInfo | None:
        """Describe the job. Called on the lead."""
        return None

    def start_time(self) -> float | None:
        """Ask when this run of the job began, in seconds since 1970."""
        return None

    def end_time(self) -> float | None:
        """Ask when the job will be ended. None means never, or unknown. Called repeatedly."""
        return None

    def requeue(self, terminated: bool) -> bool:
        """Make the job run again, or say why not. `terminated`: it stopped for a SIGTERM."""
        return False

    def granted_gpus(self) -> tuple[str, ...]:
        """Return the GPUs that this task was given."""
        return ()

    def has_supervisor(self) -> bool:
        """Return whether a wrapper waits outside the launchers, to requeue the job."""
        return False

    def request_requeue(self, code: int) -> None:
        """Tell that wrapper of a `REQUEUE_*` code. Called by each launcher before it exits."""
