"""`launch-safe status` shows what a running job does, and `launch-safe report` sums up a run."""

import argparse
import itertools
import json
import time
from dataclasses import asdict
from pathlib import Path

from launch_safe.protocol import events
from launch_safe.protocol.attempt import JobStatus, ProcessState, StatusRow
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder, status_channel
from launch_safe.runs.history import History
from launch_safe.runs.summary import AttemptSummary, reasons_of_bad_nodes, summarize
from launch_safe.util.messages import counted, duration, listed, table, warn

JSON_VERSION = 1
_STATUS_TIMEOUT = 20.0
_MOST_ROWS = 64
_TIMES = ("starting", "training", "saving")


def status_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe status", description="Show a running job.")
    parser.add_argument("job", nargs="?", metavar="JOB", help="a job or run id (default: the last)")
    parser.add_argument("--stacks", action="store_true", help="also get each rank's Python stack")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


class _Status:
    """One run's record, and its job's answer if it is running."""

    def __init__(self, folder: Path, stacks: bool) -> None:
        try:
            self.live = status_channel.ask(folder, stacks, _STATUS_TIMEOUT)
            entries = state_folder.load(folder / state_folder.FILE)
        except OSError as error:
            raise LaunchError(f"cannot ask {folder}: {error.strerror}.", 1) from error
        self._run, self._history = folder.name, History(entries)
        self._attempt = max(self._history.attempts - 1, 0)
        self._ending = summarize(entries)[-1].ending if entries else None

    def as_json(self) -> dict[str, object]:
        commit, when = self._history.last_commit, self._history.last_commit_time
        live = asdict(self.live or JobStatus())
        if live["stacks"] is None:
            del live["stacks"]
        times = {"time": when, "pause": commit.paused, "seconds": commit.seconds} if commit else {}
        return {
            "run": self._run,
            "running": self.live is not None,
            "attempt": self._attempt,
            "ending": self._ending,
            "checkpoint": commit and {"path": commit.path, "step": commit.step, **times},
            **live,
        }

    def as_text(self) -> str:
        title, live = f"run {self._run}, attempt {self._attempt}", self.live
        if live:
            lines = [f"{title}: {counted(len(live.ranks), 'rank')}", *_rows(live.ranks)]
            slow = next((row for row in live.ranks if row.rank == live.slowest), None)
            whom = f"rank {slow.rank} ({slow.host})" if slow else "none stands out"
            lines.append(f"slowest: {whom}")
            if live.still_for >= 10:
                lines.append(f"no step or collective for {duration(live.still_for)}")
        else:
            ending = self._ending or "no answer; it was killed, or its mount is stuck"
            lines = [f"{title}: {ending}"]
        commit = self._history.last_commit
        age = duration(max(time.time() - self._history.last_commit_time, 0))
        lines.append("last checkpoint: " + (f"{commit.path}, {age} ago" if commit else "none"))
        if commit:
            lines.append(f"its save: {_save_times(commit.paused, commit.seconds)}")
        return "\n".join(lines + ([live.stacks] if live and live.stacks else []))


def _save_times(pause: float, to_commit: float) -> str:
    return f"a pause of {pause:.2f} s, and {to_commit:.2f} s to the commit"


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


def run_status(argv: list[str]) -> int:
    args = status_parser().parse_args(argv)
    found = [_Status(folder, args.stacks) for folder in state_folder.find(args.job, args.state_dir)]
    running = [status for status in found if status.live]
    shown = running or found[:1]
    as_json = json.dumps({"version": JSON_VERSION, "runs": [each.as_json() for each in shown]})
    print(as_json if args.json else "\n\n".join(each.as_text() for each in shown))
    return 0 if running else 1


def report_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe report", description="Sum up a run's attempts.")
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="a job id, run id or event file (default: the last)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _read(path: Path) -> tuple[str, list[AttemptSummary], dict[str, list[str]]]:
    try:
        entries = state_folder.load(path)
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}.", 1) from error
    if not entries:
        raise LaunchError(f"{path} holds no events. Name a job, or a run's {state_folder.FILE}.", 1)
    if any(entry.version > state_folder.VERSION for entry in entries):
        warn(f"a later launch-safe wrote {path}, so this report may leave things out.")
    first = entries[0].event
    run = (isinstance(first, events.Plan) and first.run) or path.parent.name
    return run, summarize(entries), reasons_of_bad_nodes(entries)


def _row(attempt: AttemptSummary) -> list[str]:
    steps = "-" if attempt.first_step is None else f"{attempt.first_step}-{attempt.last_step}"
    return [
        str(attempt.number),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.began)),
        attempt.cause,
        *(duration(getattr(attempt, name)) for name in _TIMES),
        steps,
        str(attempt.steps_redone),
        attempt.ending or "running, or killed",
    ]


def _report_text(
    path: Path, run: str, attempts: list[AttemptSummary], bad: dict[str, list[str]]
) -> str:
    title = f"run {run}: {counted(len(attempts), 'attempt')}, recorded in {path}"
    heads = ["attempt", "began", "cause", *_TIMES, "steps", "redone", "ending"]
    totals = [f"{duration(sum(getattr(a, name) for a in attempts))} {name}" for name in _TIMES]
    totals.append(counted(sum(attempt.checkpoints for attempt in attempts), "checkpoint"))
    totals.append(counted(sum(attempt.steps_redone for attempt in attempts), "step") + " redone")
    checks = [_checks(attempt) for attempt in attempts if attempt.verified or attempt.differs]
    if count := sum(attempt.checkpoints for attempt in attempts):
        means = (sum(getattr(a, n) for a in attempts) / count for n in ("saving", "committing"))
        checks.append(f"a mean save: {_save_times(*means)}")
    checks += [f"bad node {node}: {listed(reasons)}" for node, reasons in bad.items()]
    rows = table([heads, *map(_row, attempts)])
    return "\n".join([title, *rows, *checks, "in all: " + ", ".join(totals)])


def _checks(attempt: AttemptSummary) -> str:
    differs = f"; not as saved: {listed(attempt.differs)}" if attempt.differs else ""
    return f"attempt {attempt.number} verified {listed(attempt.verified) or 'nothing'}{differs}"


def run_report(argv: list[str]) -> int:
    args = report_parser().parse_args(argv)
    given = [Path(args.job), Path(args.job, state_folder.FILE)] if args.job else []
    if not (paths := [path for path in given if path.is_file()]):
        found = state_folder.find(args.job, args.state_dir)
        paths = [folder / state_folder.FILE for folder in reversed(found)]
    runs = [(path, *_read(path)) for path in paths]
    if args.json:
        listing = [
            {"run": name, "events": str(path), "attempts": list(map(asdict, attempts))}
            | {"bad_nodes": bad}
            for path, name, attempts, bad in runs
        ]
        print(json.dumps({"version": JSON_VERSION, "runs": listing}))
    else:
        print("\n\n".join(_report_text(*run) for run in runs))
    return 0
