"""Reads a record for `launch-safe report`, and gives it as text or JSON."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from launch_safe.cli.status_text import date, save_times
from launch_safe.protocol import events
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder
from launch_safe.runs.costs import Costs
from launch_safe.runs.summary import AttemptSummary, Part, attempts_of, reasons_of_bad_nodes
from launch_safe.util.messages import counted, duration, listed, table, warn

_TIMES = ("starting", "training", "saving")
NO_ENDING = "running, or killed"
UNSEEN = "no step of a Trainer or an Accelerate loop was seen, so the time is not divided"
NAMES = {
    Part.USEFUL: "useful training",
    Part.LOST: "lost training",
    Part.SAVING: "saving",
    Part.STARTING: "starting",
    Part.ENDING: "ending",
    Part.QUEUED: "in the queue",
}


class Report:
    def __init__(self, path: Path) -> None:
        try:
            entries = state_folder.load(path)
        except OSError as error:
            raise LaunchError(f"cannot read {path}: {error.strerror}.", 1) from error
        self.path, self.attempts = path, attempts_of(entries)
        if not self.attempts:
            text = f"{path} holds no events. Name a job, or a run's {state_folder.FILE}."
            raise LaunchError(text, 1)
        if any(entry.version > state_folder.VERSION for entry in entries):
            warn(f"a later launch-safe wrote {path}, so this report may leave things out.")
        first = entries[0].event
        self.run = (isinstance(first, events.Plan) and first.run) or path.parent.name
        self.summaries = [attempt.summary for attempt in self.attempts]
        self.costs, self.bad_nodes = Costs.of(self.attempts), reasons_of_bad_nodes(entries)

    def total(self, name: str) -> int:
        return sum(getattr(attempt, name) for attempt in self.summaries)

    def as_json(self) -> dict[str, object]:
        attempts = list(map(asdict, self.summaries))
        about = {"run": self.run, "events": str(self.path), "attempts": attempts}
        return {**about, "bad_nodes": self.bad_nodes, **asdict(self.costs)}

    def as_text(self) -> str:
        attempts, costs = self.summaries, self.costs
        heads = ["attempt", "began", "cause", *_TIMES, "steps", "redone", "ending"]
        lines = [f"run {self.run}: {counted(len(attempts), 'attempt')}, recorded in {self.path}"]
        lines += table([heads, *map(_row, attempts)])
        lines += [_checks(attempt) for attempt in attempts if attempt.verified or attempt.differs]
        if count := self.total("checkpoints"):
            means = (self.total(name) / count for name in ("saving", "committing"))
            lines.append(f"a mean save: {save_times(*means)}")
        lines += [f"bad node {node}: {listed(why)}" for node, why in self.bad_nodes.items()]
        whole, redone = (
            duration(sum(costs.time.values())),
            counted(self.total("steps_redone"), "step"),
        )
        lines.append(f"in all: {whole}, {counted(count, 'checkpoint')}, {redone} redone")
        parts = [f"  {name:<16}{time:>10}{share:>8}" for name, time, share in self.parts().values()]
        lines += [UNSEEN] if costs.goodput is None else parts
        totals = [] if costs.goodput is None else [f"goodput {costs.goodput:.1%}"]
        used = {"node": costs.node_hours, "GPU": costs.gpu_hours}
        totals += [f"{hours(count)} {name} hours" for name, count in used.items() if count]
        used_up = f"on the nodes: {', '.join(totals)}" if totals else ""
        return "\n".join(filter(None, [*lines, used_up, self.advice()]))

    def parts(self) -> dict[Part, tuple[str, str, str]]:
        """Return each part's name, time and share, rounded so that they still add up."""
        times = list(self.costs.time.values())
        shares = _rounded([1000 * each / (sum(times) or 1) for each in times])
        return {
            part: (NAMES[part], duration(seconds), f"{share / 10:.1f}%")
            for part, seconds, share in zip(self.costs.time, _rounded(times), shares)
        }

    def advice(self) -> str:
        if not (found := self.costs.save_interval):
            return ""
        which = "shorter" if found.better < found.used else "longer"
        steps = f" ({counted(found.steps, 'step')})" if found.steps else ""
        return (
            f"a {which} save interval would have paid: every {duration(found.better)}{steps} in "
            f"place of {duration(found.used)} would have taken about {duration(found.gain)} less"
        )


def _rounded(numbers: list[float]) -> list[int]:
    """Round numbers so that their sum is the rounded sum: the largest remainders go up."""
    whole = [int(number) for number in numbers]
    order = sorted(range(len(numbers)), key=lambda n: whole[n] - numbers[n])
    for n in order[: round(sum(numbers)) - sum(whole)]:
        whole[n] += 1
    return whole


def hours(count: float) -> str:
    return f"{count:,.{0 if count >= 100 else 1 if count >= 10 else 2 if count >= 0.1 else 3}f}"


def steps_of(attempt: AttemptSummary) -> str:
    return "-" if attempt.first_step is None else f"{attempt.first_step}-{attempt.last_step}"


def _row(attempt: AttemptSummary) -> list[str]:
    return [
        str(attempt.number),
        date(attempt.began),
        attempt.cause,
        *(duration(getattr(attempt, name)) for name in _TIMES),
        steps_of(attempt),
        str(attempt.steps_redone),
        attempt.ending or NO_ENDING,
    ]


def _checks(attempt: AttemptSummary) -> str:
    differs = f"; not as saved: {listed(attempt.differs)}" if attempt.differs else ""
    return f"attempt {attempt.number} verified {listed(attempt.verified) or 'nothing'}{differs}"
