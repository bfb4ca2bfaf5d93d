"""What `launch-safe status` and `launch-safe runs` print."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from launch_safe.cluster.base import QueuedJob
from launch_safe.protocol.attempt import JobStatus, ProcessState, StatusRow, TrainingStatus
from launch_safe.runs.observer import Run
from launch_safe.util.messages import counted, duration, listed, table

_MOST_ROWS = 64
_STILL = 10.0  # seconds


def date(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


def save_times(pause: float, to_commit: float) -> str:
    return f"a pause of {pause:.2f} s, and {to_commit:.2f} s to the commit"


def _training(run: Run) -> TrainingStatus:
    """Return the job's own figures. Until it has logged a loss, the record's last one stands."""
    recorded, live = run.record.training, run.live and run.live.training
    if not live:
        return recorded
    if live.step is None:
        limit, left = live.time_to_limit, live.requeues_left
        return TrainingStatus(time_to_limit=limit, requeues_left=left)
    if live.loss is None and not live.diverged and live.step >= (recorded.step or 0):
        return replace(live, loss=recorded.loss, diverged=recorded.diverged)
    return live


def _attempt(run: Run) -> int:
    return max(run.record.history.attempts - 1, 0)


def _about(run: Run) -> dict[str, object]:
    ending = {"attempt": _attempt(run), "ending": run.ending}
    return {"run": run.folder.name, "running": run.live is not None, **ending}


def _now(run: Run) -> dict[str, object]:
    return {"training": asdict(_training(run)), "job_state": run.job and run.job.state}


def as_json(run: Run) -> dict[str, object]:
    commit, when = run.record.history.last_commit, run.record.history.last_commit_time
    live = asdict(run.live or JobStatus())
    if live["stacks"] is None:
        del live["stacks"]
    times = {"time": when, "pause": commit.paused, "seconds": commit.seconds} if commit else {}
    checkpoint = commit and {"path": commit.path, "step": commit.step, **times}
    return {**_about(run), "checkpoint": checkpoint, **live, **_now(run)}


def of_job(job: QueuedJob) -> str:
    return f"job {job.id} is {job.state}"


def _state(run: Run) -> str:
    if run.live:
        return counted(len(run.live.ranks), "rank")
    if run.job:
        return f"{run.ending or 'no answer'}; {of_job(run.job)}"
    return run.ending or "no answer; it was killed, or its mount is stuck"


def _step(training: TrainingStatus) -> str:
    return f"{training.step}" + (f" of {training.steps}" if training.steps else "")


def _loss(training: TrainingStatus) -> str:
    if training.diverged:
        return "NaN or infinite"
    return "" if training.loss is None else f"{training.loss:.4g}"


def _progress(training: TrainingStatus) -> str:
    if training.step is None:
        return ""
    share = f" ({100 * training.step // training.steps}%)" if training.steps else ""
    parts = [f"step {_step(training)}{share}"]
    if loss := _loss(training):
        parts.append(f"loss {loss}")
    if speed := training.steps_per_second:
        parts.append(f"{speed:.{0 if speed >= 100 else 2 if speed >= 0.1 else 4}f} steps/s")
    return ", ".join(parts)


def _outlook(training: TrainingStatus) -> str:
    times = {"finish": training.time_to_finish, "the limit": training.time_to_limit}
    text = ", ".join(f"{duration(t)} to {end}" for end, t in times.items() if t is not None)
    needed, left = training.requeues_needed, training.requeues_left or 0
    if needed is None:
        return text
    if not needed:
        return f"{text}: no requeue needed"
    obstacle = f", but only {left} allowed" if left else ", but this job will not be requeued"
    return f"{text}: {counted(needed, 'requeue')} needed{obstacle if needed > left else ''}"


def _stillness(run: Run) -> str:
    still_for = run.live.still_for if run.live else 0
    return f"no step or collective for {duration(still_for)}" if still_for >= _STILL else ""


def _title(run: Run) -> str:
    return f"run {run.folder.name}, attempt {_attempt(run)}: {_state(run)}"


def as_text(run: Run) -> str:
    live, training = run.live, _training(run)
    lines = [_title(run), _progress(training), _outlook(training)]
    if live:
        slow = next((row for row in live.ranks if row.rank == live.slowest), None)
        whom = f"rank {slow.rank} ({slow.host})" if slow else "none stands out"
        lines += [*_rows(live.ranks), f"slowest: {whom}", _stillness(run)]
    commit = run.record.history.last_commit
    age = duration(max(time.time() - run.record.history.last_commit_time, 0))
    lines.append("last checkpoint: " + (f"{commit.path}, {age} ago" if commit else "none"))
    if commit:
        lines.append(f"its save: {save_times(commit.paused, commit.seconds)}")
    return "\n".join(filter(None, [*lines, live.stacks if live else ""]))


def as_line(run: Run) -> str:
    training = _training(run)
    parts = [_title(run), _progress(training), _outlook(training), _stillness(run)]
    return "; ".join(filter(None, parts + ([run.live.stacks or ""] if run.live else [])))


def news(run: Run) -> object:
    """Return what `--watch` prints at once when it changes."""
    training = _training(run)
    return _title(run), training.step is None, training.diverged, bool(_stillness(run))


def _rows(ranks: tuple[StatusRow, ...]) -> list[str]:
    """Format the ranks. A large job gets one row for each stretch of ranks that are alike."""

    def doing(row: StatusRow) -> str:
        phase = row.phase if row.state == ProcessState.RUNNING else row.state
        return f"{'-' if row.step is None else row.step:>8}  {phase}"

    stretches = [[rank] for rank in ranks]
    if len(ranks) > _MOST_ROWS:
        stretches = [list(alike) for _, alike in itertools.groupby(ranks, doing)]
    cells = [("rank", "host", f"{'step':>8}  phase")]
    for stretch in stretches:
        numbers = "-".join(dict.fromkeys(str(row.rank) for row in (stretch[0], stretch[-1])))
        hosts = listed(dict.fromkeys(row.host for row in stretch), limit=2)
        cells.append((numbers, hosts, doing(stretch[0])))
    first, second = (max(len(row[n]) for row in cells) for n in (0, 1))
    return [f"{numbers:>{first}}  {hosts:<{second}}{rest}" for numbers, hosts, rest in cells]


def listed_as_json(run: Run) -> dict[str, object]:
    history = run.record.history
    program = history.plan and history.plan.program
    return {**_about(run), "program": program, "began": history.began or None, **_now(run)}


def listed_as_text(runs: Sequence[Run]) -> str:
    rows = [["run", "began", "program", "attempts", "step", "loss", "state"]]
    for run in runs:
        history, training = run.record.history, _training(run)
        state = "running" if run.live else _state(run) if run.job else run.ending
        rows.append(
            [
                run.folder.name,
                date(history.began) if history.began else "-",
                history.plan.program.rpartition("/")[2] if history.plan else "-",
                str(history.attempts),
                "-" if training.step is None else _step(training),
                _loss(training) or "-",
                state or "no answer",
            ]
        )
    return "\n".join(table(rows))
