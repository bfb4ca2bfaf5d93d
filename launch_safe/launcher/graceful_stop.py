"""A launcher's side of a stop: it passes the request on, and sees that the wait has an end."""

from __future__ import annotations

import enum
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launch_safe import cluster
from launch_safe.protocol.exit_codes import EXIT_STOPPED
from launch_safe.protocol.shm import NodeState, Phase, RankState, StopReason
from launch_safe.util.log import debug

# After the last save, uploads and trackers get this long, and no longer than the deadline allows.
_WIND_DOWN, _SHORTEST_WIND_DOWN, _TIME_TO_REQUEUE = 60.0, 5.0, 5.0
_SIGNAL_GRACE = 30.0  # torchrun's
# After SIGTERM, a hand-written loop's own save must come this soon, or this long before the job's
# end. Slurm kills a job 30 s after its time limit, and it must have requeued itself by then.
_WAIT_FOR_SAVE, _TIME_TO_END = 15.0, 12.0


class Action(enum.Enum):
    WAIT = "wait"
    PASS_ON_SIGTERM = "pass SIGTERM on"
    WARN = "warn"
    INTERRUPT = "end without a save"
    KILL = "kill"
    END_OTHERS = "end the ranks that know nothing of the stop"


@dataclass(frozen=True)
class StopState:
    """What one decision leaves for the next."""

    grace: float = _SIGNAL_GRACE
    scheduled: bool = False  # a scheduler has its own limit on the time after SIGTERM
    progress: int = -1  # the sum of the ranks' progress counts
    progress_at: float = 0.0
    kill_at: float = math.inf
    terminated_at: float = math.inf


def signal_grace() -> float:
    setting = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    return float(setting) if setting.isdecimal() else _SIGNAL_GRACE


def sigterm_timeout(grace: float, longest_step: float) -> float:
    """Return how long a job may make no progress after SIGTERM, before it ends without a save."""
    return max(grace, 3 * longest_step)


def decide(
    state: StopState,
    ranks: Sequence[RankState],
    terminated: bool,
    time_left: float,
    now: float,
    save_in: float | None = None,
) -> tuple[StopState, Action, str]:
    """Return the next state, what the launcher does about ranks that still run, and why. Pure.

    `terminated`: the ranks have been asked to save for a SIGTERM. `time_left`: until the deadline.
    `save_in`: the seconds to a hand-written loop's next commit, on the lead.
    Whether a slow save is a deadlock takes all ranks' stacks, so `hangs` decides that.
    """
    # A hand-written loop runs on to its next step. Instead, it may be writing its final model.
    loops = [rank for rank in ranks if rank.saved and rank.stops_at_save]
    is_pressed = terminated or time_left < _TIME_TO_REQUEUE + _SHORTEST_WIND_DOWN
    is_saved = bool(ranks) and all(rank.saved for rank in ranks)
    if state.kill_at == math.inf and ((is_pressed or loops[0].is_leaving) if loops else is_saved):
        wind_down = max(min(time_left - _TIME_TO_REQUEUE, _WIND_DOWN), _SHORTEST_WIND_DOWN)
        state = replace(state, kill_at=now + wind_down)
    if not terminated and any(rank.got_sigterm and rank.holds_sigterm for rank in ranks):
        return state, Action.PASS_ON_SIGTERM, "a rank has received SIGTERM"
    if loops and (now > state.kill_at or (loops[0].stops_alone and loops[0].is_leaving)):
        return state, Action.END_OTHERS, "the loop has saved, and not all its ranks will exit"
    if now > state.kill_at:
        return state, Action.KILL, "the script outlasts its last save"
    is_agreed = any(rank.stop for rank in ranks)
    if not is_agreed and (terminated or any(rank.got_sigterm for rank in ranks)):
        if not terminated or not any(rank.holds_sigterm for rank in ranks):
            return state, Action.INTERRUPT, "the training has ended"
        state = replace(state, terminated_at=min(state.terminated_at, now))
        if save_in is not None and not any(rank.phase == Phase.SAVING for rank in ranks):
            to_end = time_left - _TIME_TO_END if state.scheduled and time_left < math.inf else 0
            if max(save_in, 0) >= max(state.terminated_at + _WAIT_FOR_SAVE - now, to_end):
                return state, Action.INTERRUPT, "the script's next save would come too late"
        progress = sum(rank.progress_count for rank in ranks)
        slow = (Phase.SAVING, Phase.EVALUATING) if state.scheduled else (Phase.SAVING,)
        if progress != state.progress or any(rank.phase in slow for rank in ranks):
            state = replace(state, progress=progress, progress_at=now)
        timeout = sigterm_timeout(state.grace, max(rank.longest_step for rank in ranks))
        if now - state.progress_at > timeout:
            return state, Action.INTERRUPT, "no progress since SIGTERM"
    if time_left < 0 and not any(rank.call or rank.stops_at_save or rank.loop for rank in ranks):
        return state, Action.WARN, "nothing that can stop trains at the deadline"
    return state, Action.WAIT, "the ranks are stopping" if is_agreed else "the ranks run"


class GracefulStop:
    """Connects `decide` to the clock and to the memory that the ranks share, for one attempt."""

    def __init__(self, shared: NodeState) -> None:
        self._shared, self._control, self._logged = shared, shared.control, ""
        self._state = StopState(signal_grace(), bool(cluster.scheduler(os.environ).job_id()))

    @property
    def reason(self) -> StopReason | None:
        """Why the ranks have stopped."""
        number = max((rank.stop for rank in self._shared.ranks.values()), default=0)
        return StopReason(number) if number else None

    def request(self, number: int) -> str | None:
        """Ask the ranks to answer a signal with a save. Return a message if they will."""
        trains = any(rank.holds_sigterm for rank in self._shared.ranks.values())
        at_save = any(rank.stops_at_save for rank in self._shared.ranks.values())
        if number == signal.SIGTERM and trains:
            self._shared.ask_to_stop(StopReason.TERMINATED)
            if at_save:
                return "received SIGTERM: the job ends now, unless the script's next save is near"
            return "received SIGTERM: the job ends after its next step is saved. Ctrl-C ends it now"
        if number != signal.SIGUSR1:
            return None
        self._shared.ask_to_stop(StopReason.ASKED)
        if not self._shared.stops:
            return None
        if at_save:
            return "received SIGUSR1: the job stops after the script's next save_state"
        if trains:
            return "received SIGUSR1: the job stops after its next step is saved"
        return "received SIGUSR1: the job stops once its training has come to a save"

    def exit_is_clean(self, rank: int, code: int) -> bool:
        """Return whether a rank that exits with this code has stopped, and not failed."""
        own = self._shared.ranks.get(rank)
        return bool(own and (own.saved or (own.stop and code == EXIT_STOPPED)))

    def winds_down(self, rank: int) -> bool:
        """Return whether a rank that has stopped alone still has time for its own exit."""
        own = self._shared.ranks.get(rank)
        return bool(own and own.is_leaving and time.monotonic() < self._state.kill_at)

    def next_action(self) -> Action:
        ranks, stop = list(self._shared.ranks.values()), self._control.stop
        time_left = (self._control.deadline or math.inf) - time.time()
        due = (
            rank.next_save - time.time() for rank in ranks if rank.stops_at_save and rank.next_save
        )
        self._state, action, reason = decide(
            self._state,
            ranks,
            stop == StopReason.TERMINATED,
            time_left,
            time.monotonic(),
            next(due, None),
        )
        if reason != self._logged:
            debug("stop decision: %s, %s", action.value, reason)
            self._logged = reason
        return action
