"""The drill: train, kill rank 0 in mid-save, let the launcher restart the job, resume, compare.

Rank 0 is the one that writes, so its death leaves a save that is really torn. A job of one rank
has no restarts: there only the child that trains is killed, and another takes its place.
"""

from __future__ import annotations

import os
import secrets
import signal
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from launch_safe.checkpoint import layouts
from launch_safe.distributed.job import current_job
from launch_safe.doctor import disks, result_file, training
from launch_safe.doctor.crew import Crew, failure
from launch_safe.doctor.findings import Facts
from launch_safe.doctor.isolate import Child
from launch_safe.doctor.result_file import Scratch
from launch_safe.protocol.checkpoint import State
from launch_safe.protocol.codec import Name
from launch_safe.util.messages import say
from launch_safe.util.paths import absolute

_KILLED = "killed"
# Of --timeout. Importing transformers from a cold shared disk can take minutes.
_PATIENCE = 5
# With three ranks or more, the order of a sum differs in the first step after a start.
_TOLERANCE = 1e-9


def is_under_way(crew: Crew) -> bool:
    return bool(crew.memory and crew.memory.has(_KILLED))


def run(crew: Crew, output_dir: str, has_transformers: bool) -> Facts:
    """Rank 0 gets the outcome. In a job of several ranks, it comes only after the restart."""
    kind = layouts.TRAINER if has_transformers else layouts.STATE
    seconds, scratch = _PATIENCE * crew.timeout, _scratch(crew, absolute(output_dir))
    noted = crew.leads_node and result_file.leave(scratch=astuple(scratch))
    keep = False
    try:
        error = None
        if not is_under_way(crew):
            keep = True  # The launcher's SIGTERM ends this attempt.
            error = _kill_in_mid_save(crew, kind, scratch.path, seconds)
            keep = False
        results = []
        if not error:
            results = crew.together(
                "the drill", lambda: training.resume_and_compare(kind, scratch.path), seconds
            )
        crew.collect("end the training")
    finally:
        if crew.leads_node and not (keep and is_under_way(crew)):
            scratch.remove()
            if noted:
                result_file.leave(scratch=None)
    return summarise(kind, results, error or failure(results, seconds))


def _scratch(crew: Crew, output_dir: str) -> Scratch:
    """The same before and after the restart."""
    token = secrets.token_hex(8)
    made = len(Path(output_dir).parts) - len(disks.nearest(output_dir).parts)
    if crew.memory:
        token = crew.memory.propose("token", token)
        made = crew.memory.propose(f"made/{crew.node}", made)
    crew.collect("start the drill")
    return Scratch(output_dir, token, made)


def _kill_in_mid_save(crew: Crew, kind: str, folder: Path, seconds: float) -> str | None:
    """Returns what went wrong, if anything did. After the kill only a lone rank returns."""
    rank_pid = os.getpid()

    def die() -> None:
        say(f"drill: killing rank 0 on purpose, in its save of step {training.FATAL_SAVE}")
        if job := current_job():
            job.root.under(Name("doctor")).set(_KILLED)
            job.root.has("doctor")  # Its answer shows that the store has the key.
            os.kill(rank_pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def work() -> Iterator[Facts]:
        return training.until_killed(kind, folder, None if crew.rank else die)

    with Child(work) as child:
        facts = crew.watch(child, "the kill", seconds)
        if is_under_way(crew):
            time.sleep(crew.timeout)
            raise RuntimeError("the launcher has not restarted the job after the drill's kill")
        if not crew.job and facts.get("signal") == signal.SIGKILL:
            return None

        def explain(results: list[Facts]) -> str:
            return failure(results, seconds) or "the training ended, and its save was never cut"

        return crew.agree("train up to the kill", facts, explain, seconds)


def summarise(kind: str, results: list[Facts], error: str | None) -> Facts:
    ended = [result for result in results if "difference" in result]
    return {
        "api": "Trainer" if kind == layouts.TRAINER else "Accelerator",
        "killed_at": training.FATAL_SAVE,
        "resumed_from": ended[0]["resumed_from"] if ended else None,
        "difference": max((result["difference"] for result in ended), default=None),
        "error": error or _mismatch(ended),
    }


def _mismatch(results: list[Facts]) -> str | None:
    last_whole = training.FATAL_SAVE - training.SAVE_STEPS
    for result in results:
        who, difference = result["who"], result["difference"]
        if result["resumed_from"] != last_whole:
            return f"{who} resumed from step {result['resumed_from']}, not {last_whole}"
        if difference > _TOLERANCE:
            return f"the weights of {who} differ from an unbroken run's by {difference:.1e}"
        if result["weights"] != results[0]["weights"]:
            return f"{who} ended with other weights than rank 0"
        for name, state in result["checkpoints"].items():
            if state != State.WHOLE:
                return f"{name} was not committed whole: it is {state}"
    return None
