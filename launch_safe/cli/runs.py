"""The commands that look at runs: `status`, `report`, `runs` and `logs`. They import no torch."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from launch_safe.cli import status_text
from launch_safe.cli.report_text import Report
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder
from launch_safe.runs.logs import LogCopier
from launch_safe.runs.observer import Observer, Run, RunWatcher
from launch_safe.util import fs
from launch_safe.util.messages import counted, listed, say
from launch_safe.util.threads import run_in_thread

JSON_VERSION = 1
_MOST_LISTED = 20
_LISTING_PATIENCE = 5.0
_PAUSE = 1.0
_LINE_INTERVAL = 30.0  # of `--watch` in a pipe, while nothing but the figures changes
_QUESTION_INTERVAL = 5.0  # of `logs -f`, for whether the run goes on
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def _parser(
    name: str, description: str, job: str = "", json: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"launch-safe {name}", description=description)
    if job:
        parser.add_argument("job", nargs="?", metavar="JOB", help=f"{job} (default: the last)")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _as_json(runs: Iterable[dict[str, object]]) -> str:
    return json.dumps({"version": JSON_VERSION, "runs": list(runs)})


def status_parser() -> argparse.ArgumentParser:
    parser = _parser("status", "Show a running job.", "a job or run id")
    parser.add_argument("--stacks", action="store_true", help="also get each rank's Python stack")
    parser.add_argument("--watch", action="store_true", help="keep it current until the run ends")
    return parser


def _shown(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.live] or runs[:1]


def run_status(argv: list[str]) -> int:
    args = status_parser().parse_args(argv)
    if args.watch:
        return _watch(RunWatcher(args.job, args.state_dir), args.stacks, args.json)
    shown = _shown(Observer().look(state_folder.find(args.job, args.state_dir), args.stacks))
    if args.json:
        print(_as_json(map(status_text.as_json, shown)))
    else:
        print("\n\n".join(map(status_text.as_text, shown)))
    return 0 if shown[0].live else 1


def _watch(watcher: RunWatcher, stacks: bool, as_json: bool) -> int:
    redraws = sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb" and not as_json
    printed, printed_at = None, -math.inf
    for turn in itertools.count():
        goes_on = watcher.update(stacks)
        shown, job, clock = _shown(watcher.runs), watcher.job, time.strftime("%H:%M:%S")
        waiting = [status_text.of_job(job)] if job and not any(run.job for run in shown) else []
        news = waiting, [status_text.news(run) for run in shown]
        if redraws:
            text = "\n\n".join([*map(status_text.as_text, shown), *waiting])
            _redraw(f"{text}\nas of {clock}", is_first=not turn)
        elif news != printed or time.monotonic() - printed_at >= _LINE_INTERVAL:
            printed, printed_at = news, time.monotonic()
            lines = [f"{clock} {line}" for line in (*map(status_text.as_line, shown), *waiting)]
            text = _as_json(map(status_text.as_json, shown)) if as_json else "\n".join(lines)
            print(text, flush=True)
        if not goes_on:
            break
        time.sleep(_PAUSE)
    return 0 if all(run.has_finished for run in watcher.runs) else 1


def _redraw(text: str, is_first: bool) -> None:
    """Draw over the screen. What was on it at first is scrolled away, and not erased."""
    (width, height), lines = shutil.get_terminal_size(), text.splitlines()
    lines = [line[n : n + width - 1] for line in lines for n in range(0, len(line) or 1, width - 1)]
    if len(lines) >= height > 6:
        lines[height - 6 : -4] = [f"({len(lines) - height + 2} more lines)"]
    start = "\n" * height * is_first + _HOME
    print(start + "".join(f"{line}{_CLEAR_LINE}\n" for line in lines), end=_CLEAR_BELOW, flush=True)


def report_parser() -> argparse.ArgumentParser:
    parser = _parser("report", "Sum up a run's attempts.", "a job id, run id or event file")
    parser.add_argument("--html", metavar="FILE", help="also write it as one page, with charts")
    return parser


def run_report(argv: list[str]) -> int:
    args = report_parser().parse_args(argv)
    given = [Path(args.job), Path(args.job, state_folder.FILE)] if args.job else []
    if args.html is not None:
        _check_page(Path(args.html))
    if not (paths := [path for path in given if path.is_file()]):
        found = state_folder.find(args.job, args.state_dir)
        paths = [folder / state_folder.FILE for folder in reversed(found)]
    reports = [Report(path) for path in paths]
    if args.html is not None:
        _write_page(Path(args.html), reports)
    if args.json:
        print(_as_json(report.as_json() for report in reports))
    else:
        print("\n\n".join(report.as_text() for report in reports))
    return 0


def _check_page(path: Path) -> None:
    """Keep `report --html events.jsonl` from replacing the record."""
    try:
        head = fs.read_head(path, 64).lower() if path.is_file() else b""
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}.", 1) from error
    if head and not head.startswith((b"<!doctype html", b"<html")):
        raise LaunchError(
            f"{path} exists and is no web page, so it is left as it is. --html takes the file to "
            "write: `launch-safe report --html report.html JOB`."
        )


def _write_page(path: Path, reports: Sequence[Report]) -> None:
    from launch_safe.cli import report_page  # It imports an XML library.

    try:
        path.write_text(report_page.render(reports), "utf-8", "backslashreplace")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}.", 1) from error
    say(f"wrote {path}")


def runs_parser() -> argparse.ArgumentParser:
    parser = _parser("runs", "List your runs, the latest first.")
    parser.add_argument("--all", action="store_true", help=f"not only the last {_MOST_LISTED}")
    return parser


def run_runs(argv: list[str]) -> int:
    args = runs_parser().parse_args(argv)
    folders = state_folder.launched(None, args.state_dir)
    latest = state_folder.newest_first(folders if args.all else folders[:_MOST_LISTED])
    found = Observer(_LISTING_PATIENCE).look(latest, skip_errors=True)
    found.sort(key=lambda run: run.record.history.began, reverse=True)
    if args.json:
        print(_as_json(map(status_text.listed_as_json, found)))
    elif found:
        print(status_text.listed_as_text(found), flush=True)
    else:
        places = listed(state_folder.roots(args.state_dir))
        say(f"there is no run in {places}. If jobs were given --state-dir, name it here.")
    if not args.all and len(folders) > _MOST_LISTED:
        say(f"--all also lists {counted(len(folders) - _MOST_LISTED, 'older run')}")
    return 0


def logs_parser() -> argparse.ArgumentParser:
    parser = _parser("logs", "Print a run's output, of all attempts.", "a job or run id", False)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    return parser


def run_logs(argv: list[str]) -> int:
    args = logs_parser().parse_args(argv)
    watcher, copier = RunWatcher(args.job, args.state_dir), LogCopier(sys.stdout.buffer)

    def copy(is_starting: bool) -> None:
        for folder, record in watcher.records():
            copier.copy(folder.name, record.entries, is_starting)

    def until_the_end() -> None:
        while watcher.update():
            time.sleep(_QUESTION_INTERVAL if watcher.folders else _PAUSE)

    if args.follow:
        watcher.find()
        if watcher.job:
            say(f"{status_text.of_job(watcher.job)}; waiting for launch-safe to start in it")
        end = run_in_thread("logs.questions", until_the_end)  # An answer can take long.
        while not end.done():
            copy(is_starting=True)
            time.sleep(_PAUSE / 2)
        end.result()
        time.sleep(_PAUSE)  # The last lines follow the last event.
    else:
        watcher.folders = state_folder.find(args.job, args.state_dir)
    copy(is_starting=False)
    records = [record for _, record in watcher.records()]
    if not args.follow and all(record.last and record.last.summary.ending for record in records):
        copier.warn_of_later_writes(record.entries for record in records)
    return 0 if copier.has_found_any else 1
