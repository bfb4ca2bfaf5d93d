"""What the srun wrapper and the lead tell each other, so that a new step can follow a lost one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from launch_safe.protocol.codec import TextEnum

# A node with this many faults is bad, and is left out where another can replace it.
MOST_FAULTS = 2
WAS_LOST = "it was lost"  # the reason of a fault that counts as that many

Faults = dict[str, int]  # by the scheduler's name for the node


def bad_nodes(faults: Faults) -> list[str]:
    return [node for node, count in faults.items() if count >= MOST_FAULTS]


class Outcome(TextEnum):
    RUNNING = "running"  # If the step ends in this state, the lead is lost.
    DECIDED = "decided"  # no step follows
    SILENT = "silent"  # the same, unless a launcher has not answered because its node is lost
    LOST = "lost"  # another launcher is
    MOVE = "move"  # a spare is to take a bad node's place


@dataclass(frozen=True)
class StepState:
    """From the lead to the wrapper, whenever it changes. The next step's lead starts from it."""

    outcome: Outcome = Outcome.RUNNING
    code: int = 0  # of the launchers, once that is known
    nodes: tuple[str, ...] = ()  # the lead's first
    lost: Optional[str] = None  # the node of the launcher that is
    run: Optional[str] = None
    certain: bool = True  # as `RankConfig` has it
    record: Optional[str] = None  # the run's folder
    attempt: int = -1  # the latest
    restarts: int = 0  # that this launch has used
    max_restarts: int = 0
    no_requeue: Optional[str] = None  # why a loss must not lead to one
    faults: dict[str, int] = field(default_factory=dict)
    for_good: bool = False  # `launch-safe stop` has been accepted, so nothing follows this step


@dataclass(frozen=True)
class StepStart:
    """From the wrapper to the launchers of one step, in their environment."""

    job: str  # It counts in no job that only inherits the variable.
    launch: str  # the id that all of the wrapper's steps share
    host: str  # where the wrapper listens for the lead
    port: int
    token: str = field(repr=False)
    number: int = 0  # of this step, from 0
    elapsed: float = 0.0  # since the first step began
    spare_nodes: Optional[int] = None  # these two flags, as the wrapper has read them
    min_nodes: Optional[int] = None
    nodes: int = 0  # in this step
    full_size: int = 0  # the nodes of the first step
    spares: int = 0  # the sound nodes that are still held back
    last: StepState = StepState()


@dataclass(frozen=True)
class Watch:
    """From the wrapper to its watchers, every few seconds."""

    watchers: tuple[str, ...]  # their nodes. The first that is left acts
    state: StepState
