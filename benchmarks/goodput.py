"""Runs one Trainer job under the same rank kills with each launcher, and prints what they cost.

    goodput.py [--seed N] [--kills N] [NAME...]

Goodput is the time that the job's steps take with no save and no kill, as a share of the time from
its first step to its last. Run it on a machine that is otherwise idle.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
JOB, FT_LAUNCHER = ROOT / "benchmarks/jobs/killed.py", ROOT / ".venv/ft-launcher"
RANKS = 2
GAPS = 5.0, 11.0  # the least and the most seconds of training before each kill
TRIAL_STEPS, TRIAL_SAVE_STEPS = 21, 4
SILENCE = 120.0  # A job that notes nothing for this long has hung.
Event = dict[str, Any]


@dataclass(frozen=True)
class Launcher:
    command: str
    is_peer: bool = False  # Its script resumes by itself, and it gets the best of three intervals.


OURS = "launch-safe --num_processes {ranks} --max_restarts {restarts} --main_process_port {port}"
LAUNCHERS = {
    "accelerate": Launcher(
        # By default, restarted ranks hang on the keys that the dead ones have left in the store.
        "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 accelerate launch --rdzv_backend c10d "
        "--multi_gpu --num_processes {ranks} --max_restarts {restarts} --main_process_port {port}",
        is_peer=True,
    ),
    "ft_launcher": Launcher(
        f"env PYTHONPATH={FT_LAUNCHER} python {FT_LAUNCHER}/bin/ft_launcher "
        "--nproc-per-node {ranks} --max-restarts {restarts} --rdzv-endpoint 127.0.0.1:{port} "
        "--local-addr 127.0.0.1 --ft-enable-nic-monitor false",
        is_peer=True,
    ),
    "launch-safe": Launcher(OURS),
    "preload": Launcher(f"{OURS} --preload"),
}


@dataclass(frozen=True)
class Kill:
    after: float  # seconds from the end of its attempt's first step
    rank: int


@dataclass(frozen=True)
class Run:
    events: list[Event]  # of rank 0
    kills: list[float]  # their times

    def times(self, kind: str) -> list[float]:
        return [event["time"] for event in self.events if event["kind"] == kind]

    @property
    def seconds(self) -> float:
        return self.times("end")[-1] - self.times("begin")[0]

    def after_kills(self, kind: str) -> float:
        """The median time from a kill to the next attempt's first such event."""
        firsts: dict[int, float] = {}
        for event in self.events:
            if event["kind"] == kind:
                firsts.setdefault(event["pid"], event["time"])
        return statistics.median(b - a for a, b in zip(self.kills, list(firsts.values())[1:]))


class Job:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process, self._folder = process, folder
        self.events: list[Event] = []
        self._read, self._heard = 0, time.monotonic()

    def follow(self) -> bool:
        """Wait a moment, and read the new events. Return whether the job still runs."""
        time.sleep(0.05)
        code = self.process.poll()
        with (self._folder / "events").open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self.events.append(json.loads(line))
                    self._read, self._heard = self._read + len(line), time.monotonic()
        if code or time.monotonic() - self._heard > SILENCE:
            self.give_up("failed" if code else "hung")
        return code is None

    def give_up(self, why: str) -> None:
        sys.exit(f"{self.process.args!r} {why}:\n{(self._folder / 'log').read_text()[-6000:]}")

    def kill(self, kill: Kill, earlier: set[int]) -> float:
        """Kill that rank of the first attempt whose process ids are not `earlier`."""
        while self.follow():
            own = (e for e in self.events if e["pid"] not in earlier and e["rank"] == kill.rank)
            first = next((event for event in own if event["kind"] == "end"), None)
            if first and time.monotonic() >= first["time"] + kill.after:
                os.kill(first["pid"], signal.SIGKILL)
                return time.monotonic()
        self.give_up("ended before its last kill")
        raise AssertionError


@contextlib.contextmanager
def started(launcher: Launcher, steps: int, save_steps: int, restarts: int) -> Iterator[Job]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = launcher.command.format(ranks=RANKS, restarts=restarts, port=port).split()
    argv += [str(JOB), str(steps), str(save_steps), *["resume"] * launcher.is_peer]
    with tempfile.TemporaryDirectory(prefix="launch-safe-goodput-") as folder:
        path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
        env = {**os.environ, "PATH": path, "XDG_STATE_HOME": folder}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        Path(folder, "events").touch()
        os.sync()  # So that no job pays for the one before it.
        with Path(folder, "log").open("ab") as log:
            process = subprocess.Popen(argv, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            yield Job(process, Path(folder))
        finally:
            process.terminate()
            process.wait()


def run(launcher: Launcher, steps: int, save_steps: int, kills: list[Kill]) -> Run:
    with started(launcher, steps, save_steps, len(kills)) as job:
        times = [job.kill(kill, {event["pid"] for event in job.events}) for kill in kills]
        while job.follow():
            pass
    return Run([event for event in job.events if event["rank"] == 0], times)


def step_seconds() -> float:
    """Time a step under `accelerate launch`, with no save and no kill."""
    begins = run(LAUNCHERS["accelerate"], TRIAL_STEPS, TRIAL_STEPS, []).times("begin")
    return statistics.median(b - a for a, b in zip(begins, begins[1:]))


def young_interval(launcher: Launcher, step: float) -> int:
    """Estimate the best steps between saves: sqrt(2 * save's cost * time between kills)."""
    taken = run(launcher, TRIAL_STEPS, TRIAL_SAVE_STEPS, [])
    cycles = taken.times("end")[TRIAL_SAVE_STEPS - 1 :: TRIAL_SAVE_STEPS]
    # All that a save adds until the next one counts, so also the steps that it slows down.
    cost = (cycles[-1] - cycles[0]) / (len(cycles) - 1) - TRIAL_SAVE_STEPS * step
    return max(round(math.sqrt(2 * max(cost, 0) * statistics.mean(GAPS)) / step), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(LAUNCHERS))
    args = parser.parse_args()
    if unknown := set(args.names) - LAUNCHERS.keys():
        parser.error(f"there is no launcher {', '.join(sorted(unknown))}")
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    names = args.names or list(LAUNCHERS)
    if "ft_launcher" in names and not FT_LAUNCHER.is_dir():
        parser.error(f"{FT_LAUNCHER} is missing: `make goodput` installs it")

    chance, step = random.Random(args.seed), step_seconds()
    kills = [Kill(chance.uniform(*GAPS), chance.randrange(RANKS)) for _ in range(args.kills)]
    steps = math.ceil(sum(kill.after / step + 2 for kill in kills))  # Enough to meet them all.
    print(f"{steps} steps of {step:.2f} s; kills after", *(f"{k.after:.1f}" for k in kills), "s")
    weights = set()
    for name in names:
        launcher = LAUNCHERS[name]
        estimate = young_interval(launcher, step)
        intervals = {estimate // 2, estimate, 2 * estimate} if launcher.is_peer else {estimate}
        runs = {every: run(launcher, steps, every, kills) for every in sorted(intervals)}
        weights |= {each.events[-1]["weights"] for each in runs.values()}
        for every, each in runs.items():
            mark = "*" if each.seconds == min(other.seconds for other in runs.values()) else " "
            print(
                f"{mark} {name}, a save in {every} steps: "
                f"{steps * step / each.seconds:.1%} goodput, "
                f"{each.after_kills('end'):.1f} s from a kill to the end of the next step "
                f"({each.after_kills('imported'):.1f} s to the end of the imports), "
                f"{len(each.times('end')) - steps} steps done again",
                flush=True,
            )
    if len(weights) > 1:
        sys.exit("the runs have ended on different weights, so one has not resumed as it should")


if __name__ == "__main__":
    main()
