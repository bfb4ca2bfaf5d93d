"""`launch-safe status [JOB]`: what a running job's ranks are doing.

`launch-safe report [JOB]`: a short account of a run, from its event file.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import event_file, folders, status_channel
from launch_safe.runs.history import Attempt, History, summarize
from launch_safe.util.messages import counted, duration, listed, table, warn

JSON_VERSION = 1
_PATIENCE = 20.0
_MOST_ROWS = 64


def status_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe status", description="Show a running job.")
    parser.add_argument("job", nargs="?", metavar="JOB", help="a job or run id (default: the last)")
    parser.add_argument("--stacks", action="store_true", help="also get each rank's Python stack")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _status(folder: Path, stacks: bool) -> dict[str, Any]:
    try:
        live = status_channel.ask(folder, stacks, _PATIENCE)
        recorded = list(event_file.read(folder / event_file.FILE))
    except OSError as error:
        raise LaunchError(f"cannot ask {folder}: {error.strerror}.", 1) from error
    history, attempts = History(recorded), summarize(recorded)
    commit = history.last_commit
    return {
        "run": folder.name,
        "running": live is not None,
        "attempt": max(history.attempts - 1, 0),
        "ending": attempts[-1].ending if attempts else None,
        "checkpoint": commit and {key: commit.get(key) for key in ("path", "step", "time")},
        **(live or {"ranks": [], "slowest": None, "still_for": 0}),
    }


def _rows(ranks: list[dict[str, Any]]) -> list[str]:
    """A large job gets a row for each stretch of ranks that are alike."""

    def doing(rank: dict[str, Any]) -> str:
        phase = rank["phase"] if rank["state"] == "running" else rank["state"]
        return f"{'-' if rank['step'] is None else rank['step']:>8}  {phase}"

    stretches = [[rank] for rank in ranks]
    if len(ranks) > _MOST_ROWS:
        stretches = [list(alike) for _, alike in itertools.groupby(ranks, doing)]
    table = [("rank", "host", f"{'step':>8}  phase")]
    for stretch in stretches:
        numbers = "-".join(dict.fromkeys(str(rank["rank"]) for rank in (stretch[0], stretch[-1])))
        hosts = listed(dict.fromkeys(rank["host"] for rank in stretch), limit=2)
        table.append((numbers, hosts, doing(stretch[0])))
    first, second = (max(len(row[n]) for row in table) for n in (0, 1))
    return [f"{numbers:>{first}}  {hosts:<{second}}{rest}" for numbers, hosts, rest in table]


def _status_text(status: dict[str, Any]) -> str:
    title, ranks = f"run {status['run']}, attempt {status['attempt']}", status["ranks"]
    if status["running"]:
        lines = [f"{title}: {counted(len(ranks), 'rank')}", *_rows(ranks)]
        slow = next((rank for rank in ranks if rank["rank"] == status["slowest"]), None)
        whom = f"rank {slow['rank']} ({slow['host']})" if slow else "none stands out"
        lines.append(f"slowest: {whom}")
        if status["still_for"] >= 10:
            lines.append(f"no step or collective for {duration(status['still_for'])}")
    else:
        lines = [f"{title}: {status['ending'] or 'no answer; it was killed, or its disk is stuck'}"]
    saved = status["checkpoint"]
    age = saved and duration(max(time.time() - saved["time"], 0))
    lines.append("last checkpoint: " + (f"{saved['path']}, {age} ago" if saved else "none"))
    return "\n".join(lines + ([status["stacks"]] if status.get("stacks") else []))


def run_status(argv: list[str]) -> int:
    args = status_parser().parse_args(argv)
    found = [_status(folder, args.stacks) for folder in folders.find(args.job, args.state_dir)]
    running = [status for status in found if status["running"]]
    shown = running or found[:1]
    as_json = json.dumps({"version": JSON_VERSION, "runs": shown})
    print(as_json if args.json else "\n\n".join(map(_status_text, shown)))
    return 0 if running else 1


_TIMES = ("starting", "training", "saving")


def report_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe report", description="Sum up a run's attempts.")
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="a job id, run id or event file (default: the last)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _read(path: Path) -> tuple[str, list[Attempt]]:
    try:
        recorded = list(event_file.read(path))
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}.", 1) from error
    if not recorded:
        raise LaunchError(f"{path} holds no events. Name a job, or a run's {event_file.FILE}.", 1)
    if any(event["version"] > event_file.VERSION for event in recorded):
        warn(f"a later launch-safe wrote {path}, so this account may leave things out.")
    return recorded[0].get("run", path.parent.name), summarize(recorded)


def _row(attempt: Attempt) -> list[str]:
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


def _report_text(run: str, path: Path, attempts: list[Attempt]) -> str:
    heads = ["attempt", "began", "cause", *_TIMES, "steps", "redone", "ending"]
    times = [f"{duration(sum(getattr(a, name) for a in attempts))} {name}" for name in _TIMES]
    totals = [
        *times,
        counted(sum(attempt.checkpoints for attempt in attempts), "checkpoint"),
        counted(sum(attempt.steps_redone for attempt in attempts), "step") + " redone",
    ]
    return "\n".join(
        [
            f"run {run}: {counted(len(attempts), 'attempt')}, recorded in {path}",
            *table([heads, *map(_row, attempts)]),
            "in all: " + ", ".join(totals),
        ]
    )


def run_report(argv: list[str]) -> int:
    args = report_parser().parse_args(argv)
    given = Path(args.job or "")
    if args.job and (given.is_file() or (given / event_file.FILE).is_file()):
        paths = [given if given.is_file() else given / event_file.FILE]
    else:
        paths = [folder / event_file.FILE for folder in folders.find(args.job, args.state_dir)][
            ::-1
        ]
    runs = [(path, *_read(path)) for path in paths]
    if args.json:
        listing = [
            {"run": name, "events": str(path), "attempts": list(map(asdict, attempts))}
            for path, name, attempts in runs
        ]
        print(json.dumps({"version": JSON_VERSION, "runs": listing}))
    else:
        print("\n\n".join(_report_text(name, path, attempts) for path, name, attempts in runs))
    return 0
