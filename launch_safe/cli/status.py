"""`launch-safe status [JOB]`: what a running job's ranks are doing."""

from __future__ import annotations

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

from launch_safe.messages import LaunchError, counted, duration, listed
from launch_safe.runs import account, events, folders, inquiry
from launch_safe.runs.history import History

JSON_VERSION = 1
_PATIENCE = 20.0
_MOST_ROWS = 64


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch-safe status", description="Show a running job.")
    parser.add_argument("job", nargs="?", metavar="JOB", help="a job or run id (default: the last)")
    parser.add_argument("--stacks", action="store_true", help="also get each rank's Python stack")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _status(folder: Path, stacks: bool) -> dict[str, Any]:
    try:
        live = inquiry.ask(folder, stacks, _PATIENCE)
        recorded = list(events.read(folder / events.FILE))
    except OSError as error:
        raise LaunchError(f"cannot ask {folder}: {error.strerror}.", 1) from error
    history, attempts = History(recorded), account.attempts(recorded)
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


def _as_text(status: dict[str, Any]) -> str:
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


def run(argv: list[str]) -> int:
    args = make_parser().parse_args(argv)
    found = [_status(folder, args.stacks) for folder in folders.find(args.job, args.state_dir)]
    running = [status for status in found if status["running"]]
    shown = running or found[:1]
    as_json = json.dumps({"version": JSON_VERSION, "runs": shown})
    print(as_json if args.json else "\n\n".join(map(_as_text, shown)))
    return 0 if running else 1
