"""`launch-safe save` and `launch-safe stop`. They need neither torch nor a route to the nodes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import secrets
import time
from pathlib import Path

from launch_safe.cluster.base import CommandError
from launch_safe.cluster.slurm import queued
from launch_safe.cluster.slurm.job import Job
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.steering import Order, Progress, Replies, Reply, Request
from launch_safe.runs import state_folder, status_channel, steering_channel
from launch_safe.runs.history import read_history
from launch_safe.util.messages import listed, say
from launch_safe.util.polling import poll
from launch_safe.util.threads import run_in_thread

JSON_VERSION = 1
# How long the lead may be silent: before it has taken the request, and while its save is written.
_ANSWER_TIMEOUT, _SAVE_SILENCE = 20.0, 60.0
_PAUSE, _SHORT_WAIT, _FIRST_REMINDER, _LONGEST_SILENCE = 0.1, 5.0, 10.0, 600.0
_MOST_RECENT = 256
_NO_ANSWER = "the job does not answer: it was killed, or it or its mount is stuck"
_DESCRIPTIONS = {
    Order.SAVE: "Have a running job save now and go on. Print the checkpoint's path.",
    Order.STOP: "Have a job save and end for good, with no requeue. Print the checkpoint's path.",
}


def _parser(order: Order) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"launch-safe {order}", description=_DESCRIPTIONS[order])
    about = "a job or run id (default: the only one that runs)"
    parser.add_argument("job", nargs="?", metavar="JOB", help=about)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--state-dir", "--state_dir", metavar="DIR", help="as the job was given")
    return parser


def _run(order: Order, argv: list[str]) -> int:
    parser = _parser(order)
    if (args := parser.parse_args(argv)).job == "":  # As from an unset variable.
        parser.error("JOB is empty. Name a job, or leave it out")
    folder = _choose(args.job, args.state_dir)
    say(f"asking run {folder.name} to {order}")
    try:
        reply = _steer(folder, order, is_named=bool(args.job))
    except PermissionError:
        reply = _failed(f"only the job's owner can {order} it, and it is another user's")
    except OSError as error:
        reply = _failed(f"cannot use {error.filename or folder}: {error.strerror}")
    is_done = reply.progress == Progress.DONE
    say(reply.text if is_done else f"error: {reply.text}.")
    if not is_done and (commit := read_history(folder).last_commit):
        say(f"its last checkpoint is {commit.path}")
    if args.json:
        facts = {"done": is_done, "path": reply.path, "step": reply.step, "message": reply.text}
        print(json.dumps({"version": JSON_VERSION, "run": folder.name, **facts}))
    elif reply.path:
        with open(1, "wb", closefd=False) as stdout:
            stdout.write(os.fsencode(reply.path) + b"\n")
    return 0 if is_done else 1


save_parser, stop_parser = (functools.partial(_parser, o) for o in (Order.SAVE, Order.STOP))
run_save, run_stop = (functools.partial(_run, o) for o in (Order.SAVE, Order.STOP))


def _failed(text: str) -> Reply:
    return Reply(Progress.FAILED, text)


def _choose(job: str | None, state_dir: str | None) -> Path:
    """Return the one run that is meant. Unlike `status`, these commands must not guess."""
    runs = found = state_folder.find(job, state_dir)
    if not job:
        roots = state_folder.roots(state_dir)
        runs = state_folder.newest_first(r / n for r in roots for n in state_folder.listing(r))
    # A run's id begins with its job's, and each task of an array is a job.
    elif len({folder.name.partition("-")[0] for folder in found}) > 1:
        raise _ambiguous(found)
    running = [folder for folder in runs[:_MOST_RECENT] if status_channel.is_open(folder)]
    if len(running) > 1:  # Some may have been killed.
        say(f"looking which of {len(running)} runs are running; a run's id would skip this")
        asks = (functools.partial(status_channel.ask, f, False, _ANSWER_TIMEOUT) for f in running)
        answers = [run_in_thread("steer.look", ask) for ask in asks]
        running = [f for f, got in zip(running, answers) if not got.exception() and got.result()]
    if len(running) > 1:
        raise _ambiguous(running)
    return (running or found)[0]


def _ambiguous(runs: list[Path]) -> LaunchError:
    return LaunchError(f"several runs match. Name one of {listed(f.name for f in runs)}.", 1)


def _steer(folder: Path, order: Order, is_named: bool) -> Reply:
    def read_if_ready() -> Replies | None:
        found = steering_channel.read_replies(folder)
        return found if found and (found.token or not status_channel.is_open(folder)) else None

    try:
        replies = poll(read_if_ready, timeout=_SHORT_WAIT) or steering_channel.read_replies(folder)
    except FileNotFoundError:
        if not status_channel.is_open(folder):
            return _failed("the job is not running. If it waits in the queue, scancel ends it")
        return _failed(
            f"the job's launcher does not know `{order}`, as it is of an earlier release. SIGTERM, "
            "from scancel or kill, has it save and end"
        )
    if not replies:
        return _failed(f"{folder / steering_channel.REPLIES} is damaged. Use scancel or kill")
    request = Request(secrets.token_hex(8), replies.token, order)
    if replies.token and (reply := _ask(folder, request)):
        if order == Order.STOP:
            _cancel_if_requeued(folder)
        return reply
    if job := replies.job and queued.find(replies.job, os.environ):
        return _in_queue(folder, order, job, is_named)
    if replies.token:
        return _failed(f"{_NO_ANSWER}. The request is withdrawn")
    if read_history(folder).finished:
        return _failed("the job is not running: it has finished")
    later = ". If it is between two attempts, try again or use scancel" * (not replies.for_good)
    return _failed(f"the job is not running{later}")


def _cancel_if_requeued(folder: Path) -> None:
    """Slurm itself requeues a job that loses a node or is preempted, also during its stop."""
    with contextlib.suppress(OSError, CommandError):  # Then the job ends as soon as it starts.
        replies = steering_channel.read_replies(folder)
        stopped = replies.job if replies and replies.for_good else None
        if stopped and (job := queued.find(stopped, os.environ)):
            queued.cancel(job)
            say(f"Slurm has requeued job {job.name}, so it is cancelled")


def _in_queue(folder: Path, order: Order, job: Job, is_named: bool) -> Reply:
    waits = f"job {job.name} waits in the queue"
    if order == Order.SAVE:
        return _failed(f"{waits}, and has nothing new to save")
    if not is_named:
        return _failed(f"{waits}. `launch-safe stop {folder.name}` cancels it")
    try:
        queued.cancel(job)
    except CommandError as error:
        return _failed(f"{waits}, and cannot be cancelled: {error}")
    commit = read_history(folder).last_commit
    saved = (commit.path, commit.step) if commit else (None, None)
    return Reply(
        Progress.DONE, f"job {job.name} was waiting in the queue, and is cancelled", *saved
    )


def _ask(folder: Path, request: Request) -> Reply | None:
    """Wait for the last reply while the lead is heard from. Return None if there is no first."""
    began = heard = time.monotonic()
    known: Replies | None = None
    reply: Reply | None = None
    reminder = _FIRST_REMINDER
    try:
        while time.monotonic() - heard < (_SAVE_SILENCE if reply else _ANSWER_TIMEOUT):
            now, replies = time.monotonic(), steering_channel.read_replies(folder)
            if replies and replies != known:
                before, known, reply = reply, replies, replies.by_id.get(request.id)
                heard = now
                if reply and reply.progress != Progress.PENDING:
                    return reply
                if replies.token != request.token:
                    return _failed(f"the attempt has ended before it could {request.order}")
                if reply and not before:
                    say(reply.text)
            if replies and not reply:
                steering_channel.send(folder, request, replies)
            if (waited := now - began) > reminder:
                text = reply.text if reply and now - heard < _SHORT_WAIT else "it does not answer"
                say(f"still waiting after {waited:.0f} s: {text}")
                reminder += min(reminder, _LONGEST_SILENCE)
            time.sleep(_PAUSE)
    except KeyboardInterrupt:
        say(f"no longer waiting. The job {'will' if reply else 'may'} still {request.order}")
        raise
    finally:
        with contextlib.suppress(OSError):
            if not reply:
                steering_channel.withdraw(folder, request)
    return _failed(f"{_NO_ANSWER}. It had taken the request") if reply else None
