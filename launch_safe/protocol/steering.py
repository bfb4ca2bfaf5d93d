"""What `launch-safe save` and `stop` exchange with the lead, which may be of another release."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from launch_safe.protocol.codec import TextEnum


class Order(TextEnum):
    SAVE = "save"
    STOP = "stop"


class Progress(TextEnum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"  # also if it was refused


@dataclass(frozen=True)
class Request:
    id: str
    token: str  # from `Replies`, so that no other attempt obeys it
    order: Order


@dataclass(frozen=True)
class Reply:
    progress: Progress
    text: str = ""  # for the user
    path: Optional[str] = None  # of the checkpoint, once it is committed
    step: Optional[int] = None


@dataclass(frozen=True)
class BatchJob:
    """One run of a job that the scheduler can put back in its queue."""

    id: str
    cluster: str
    restarts: int


@dataclass(frozen=True)
class Replies:
    """All that the lead publishes. It outlasts the launch."""

    token: str  # new for each attempt, and empty while none runs
    by_id: dict[str, Reply]  # of the latest requests
    count: int = 0  # rises each second while a request is pending
    job: Optional[BatchJob] = None
    for_good: bool = False  # the lead has accepted a stop
