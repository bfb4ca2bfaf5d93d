"""`launch-safe report [JOB]`: a short account of a run, from its event file."""

from __future__ import annotations

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from launch_safe.messages import LaunchError, counted, duration, table, warn
from launch_safe.runs import account, events, folders
from launch_safe.runs.account import Attempt

JSON_VERSION = 1
_TIMES = ("starting", "training", "saving")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe report", description="Sum up a run's attempts.")
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="a job id, run id or event file (default: the last)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _read(path: Path) -> tuple[str, list[Attempt]]:
    try:
        recorded = list(events.read(path))
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}.", 1) from error
    if not recorded:
        raise LaunchError(f"{path} holds no events. Name a job, or a run's {events.FILE}.", 1)
    if any(event["version"] > events.VERSION for event in recorded):
        warn(f"a later launch-safe wrote {path}, so this account may leave things out.")
    return recorded[0].get("run", path.parent.name), account.attempts(recorded)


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


def _as_text(run: str, path: Path, attempts: list[Attempt]) -> str:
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


def run(argv: list[str]) -> int:
    args = make_parser().parse_args(argv)
    given = Path(args.job or "")
    if args.job and (given.is_file() or (given / events.FILE).is_file()):
        paths = [given if given.is_file() else given / events.FILE]
    else:
        paths = [folder / events.FILE for folder in folders.find(args.job, args.state_dir)][::-1]
    runs = [(path, *_read(path)) for path in paths]
    if args.json:
        listing = [
            {"run": name, "events": str(path), "attempts": list(map(asdict, attempts))}
            for path, name, attempts in runs
        ]
        print(json.dumps({"version": JSON_VERSION, "runs": listing}))
    else:
        print("\n\n".join(_as_text(name, path, attempts) for path, name, attempts in runs))
    return 0
