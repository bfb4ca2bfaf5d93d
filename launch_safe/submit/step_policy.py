"""Decides what follows a step of the srun wrapper, and on which nodes. Pure functions."""

from __future__ import annotations

import enum
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from launch_safe.protocol.exit_codes import EXIT_LOST
from launch_safe.protocol.steps import Faults, Outcome, StepState, bad_nodes
from launch_safe.util.messages import counted, listed

_KILLED = 128 + signal.SIGKILL


class Action(enum.Enum):
    EXIT = "exit"
    STEP = "step"
    REQUEUE = "requeue"


@dataclass(frozen=True)
class Decision:
    action: Action
    code: int
    reason: str  # for the debug log
    message: str = ""  # for the user
    nodes: tuple[str, ...] = ()  # of the next step
    restarts: int = 0  # that it begins with


@dataclass(frozen=True)
class StepEnd:
    """What the wrapper knows when a step is over."""

    code: int  # srun's
    state: StepState  # the latest, which may be an earlier step's
    reported: bool = True  # this step's lead has sent it
    number: int = 0
    nodes: tuple[str, ...] = ()  # of the step; none if the wrapper cannot tell
    spares: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()  # among both
    min_nodes: int = 0  # 0: the job does not shrink

    @property
    def lost_launcher(self) -> bool:
        if self.reported:
            return self.state.outcome in (Outcome.RUNNING, Outcome.LOST)
        # No rank has started. A command that has started before is not at fault itself.
        return self.code == _KILLED or (self.code != 0 and self.number > 0)

    @property
    def plain_code(self) -> int:
        """Return the wrapper's exit code if nothing follows. srun's depends on who died first."""
        if not self.reported:
            return self.code
        return EXIT_LOST if self.lost_launcher else self.state.code


def choose_nodes(sound: Sequence[str], faults: Faults, count: int) -> tuple[str, ...]:
    """Return the first `count` nodes, with bad ones only where there are too few others."""
    bad = set(bad_nodes(faults))
    return tuple(sorted(sound, key=bad.__contains__)[:count])


def decide(end: StepEnd) -> Decision:
    """Decide after a step that the lead has not ended for good."""
    state, lost = end.state, [node for node in end.nodes if node in end.lost]
    sound = [node for node in (*end.nodes, *end.spares) if node not in end.lost]
    nodes = choose_nodes(sound, state.faults, len(end.nodes))
    if state.for_good:
        text = "no new step and no requeue, since `launch-safe stop` has ended the job"
        return Decision(Action.EXIT, end.plain_code, "stopped for good", text)
    if lost:
        what = f"{listed(lost)} {'is' if len(lost) == 1 else 'are'} lost"
        if len(nodes) < (end.min_nodes or len(end.nodes)):
            few = f"--min-nodes is {end.min_nodes}" if end.min_nodes else "no spare node is left"
            return _give_up(state, f"{what}, and {few}")
        # The spares and --min-nodes bound this, so it uses up no restart.
        text = f"{what}; {_change(end.nodes, nodes)}"
        return Decision(Action.STEP, EXIT_LOST, "a node is lost", text, nodes, state.restarts)
    if end.reported and state.outcome == Outcome.MOVE:  # The lead has counted the restart.
        text = _change(end.nodes, nodes)
        return Decision(Action.STEP, state.code, "a node is bad", text, nodes, state.restarts)
    if not end.lost_launcher:
        return Decision(Action.EXIT, end.plain_code, "nothing is lost")
    what = f"the launcher on {state.lost} is lost" if state.lost else "a launcher is lost"
    if state.restarts >= state.max_restarts:
        if state.attempt < 0:  # Nothing counts such launches, so they could be requeued for ever.
            return Decision(Action.EXIT, end.code, "it has never started")
        return _give_up(state, f"{what}, and no restart is left")
    restarts = state.restarts + 1
    text = f"{what}; restart {restarts} of {state.max_restarts}: {_change(end.nodes, nodes)}"
    return Decision(Action.STEP, EXIT_LOST, "restarts left", text, nodes, restarts)


def _give_up(state: StepState, cause: str) -> Decision:
    if state.no_requeue:
        text = f"{cause}; the job has ended\nnot requeued: {state.no_requeue}"
        return Decision(Action.EXIT, EXIT_LOST, "no requeue", text)
    return Decision(Action.REQUEUE, EXIT_LOST, "requeues left", cause)


def _change(before: Sequence[str], after: Sequence[str]) -> str:
    old, new = set(before), set(after)
    added, dropped = [n for n in after if n not in old], [n for n in before if n not in new]
    text = "a new step begins"
    if len(after) < len(before):
        return f"{text} on {counted(len(after), 'node')}: {listed(after)}"
    return f"{text}, with {listed(added)} in place of {listed(dropped)}" if added else text
