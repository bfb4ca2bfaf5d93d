"""Times launch-safe against its peers, each in turn on this machine, and prints the ratios.

    speed.py [--rounds N] [NAME...]

Each figure is the median over the rounds. Run it on a machine that is otherwise idle.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

JOBS = Path(__file__).resolve().parent / "jobs"
STOCK, OURS = "accelerate launch --multi_gpu --num_processes", "launch-safe --num_processes"
SLICE = 0.5  # seconds
Figures = list[float]


@contextlib.contextmanager
def started(line: str) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], str]]]:
    """The process, and a function that waits for it and returns its output."""

    def finish() -> str:
        code, text = process.wait(), log.read_text()
        if code:
            sys.exit(f"`{line}` failed:\n{text[-4000:]}")
        return text

    with tempfile.TemporaryDirectory(prefix="launch-safe-speed-") as folder:
        path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
        env = {**os.environ, "PATH": path, "JOBS": str(JOBS), "XDG_STATE_HOME": folder}
        with (log := Path(folder, "log")).open("ab") as output:
            process = subprocess.Popen(
                line, shell=True, cwd=folder, env=env, stdout=output, stderr=output
            )
        yield process, finish


def shell(line: str) -> str:
    with started(line) as (_, finish):
        return finish()


def figures(output: str) -> Figures:
    found = next(row for row in output.splitlines() if row.startswith("result "))
    return [float(word) for word in found.split()[1:]]


def result(line: str) -> Figures:
    return figures(shell(line))


def on_two_nodes(script: str) -> str:
    launcher = f"{OURS} 2 --num_machines 2 --main_process_ip 127.0.0.1 --main_process_port 29500"
    return f"{launcher} --machine_rank 0 {script} & {launcher} --machine_rank 1 {script} && wait $!"


def send(job: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        shell = psutil.Process(job.pid)  # bash becomes the launcher, where dash starts it.
        for process in (shell, *shell.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def by_slices(*lines: str) -> list[Figures]:
    """Each job runs for a moment while the others are stopped, so all meet the same machine."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(line)) for line in lines]
        for job, _ in jobs:
            stack.callback(send, job, signal.SIGCONT)
        while running := [job for job, _ in jobs if job.poll() is None]:
            for job in running:
                send(job, signal.SIGCONT)
                time.sleep(SLICE)
                send(job, signal.SIGSTOP)
        return [figures(finish()) for _, finish in jobs]


def in_turn(rounds: int, measure: Callable[[str], Figures], *lines: str) -> list[Figures]:
    """Every other round goes backwards, so that no command always runs first."""
    taken: dict[str, list[Figures]] = {line: [] for line in lines}
    for number in range(rounds):
        for line in lines[:: -1 if number % 2 else 1]:
            taken[line].append(measure(line))
    return [[statistics.median(column) for column in zip(*taken[line])] for line in lines]


def start(rounds: int) -> None:
    def until_collective(line: str) -> Figures:
        began = time.time()
        return [result(f"{line} $JOBS/first_collective.py")[0] - began]

    lines = (f"{STOCK} 4", "torchrun --nproc-per-node 4", f"{OURS} 4", f"{OURS} 4 --preload")
    times = in_turn(rounds, until_collective, *lines)
    for line, (seconds,) in zip(lines, times):
        print(f"first collective, {line}: {seconds:.1f} s, {seconds / times[0][0]:.2f}x")


def commands(rounds: int) -> None:
    def timed(line: str) -> Figures:
        began = time.perf_counter()
        shell(line)
        return [time.perf_counter() - began]

    wrapped = "--dry-run -N2 -- $JOBS/train.py"
    words = ("--help", f"srun {wrapped}", f"sbatch {wrapped}", "template", "checkpoints .")
    (bare,), *times = in_turn(
        5 * rounds, timed, "python -c ''", *(f"launch-safe {w}" for w in words)
    )
    for word, (seconds,) in zip(words, times):
        print(f"{word.split()[0]}: {seconds - bare:.3f} s more than a bare Python")


def step(rounds: int) -> None:
    """The target is finer than this machine's drift from one run to the next."""
    stock = f"{STOCK} 2 --main_process_port 29501 $JOBS/train.py steps"
    pairs = [
        by_slices(stock, f"{OURS} 2 --stop-after 9h $JOBS/train.py steps") for _ in range(rounds)
    ]
    ratios = sorted(ours / theirs for (theirs,), (ours,) in pairs)
    print(
        f"step: {1000 * statistics.median(ours for _, (ours,) in pairs):.2f} ms, "
        f"{statistics.median(ratios):.3f}x; rounds from {ratios[0]:.3f}x to {ratios[-1]:.3f}x"
    )


def watch(rounds: int) -> None:
    sizes = (2, 8)
    times = in_turn(rounds, result, *(f"{OURS} {n} --preload $JOBS/watch.py" for n in sizes))
    for ranks, (seconds,) in zip(sizes, times):
        print(f"watching for a stop, {ranks} ranks: {1e6 * seconds:.0f} us per step")


def save(rounds: int) -> None:
    stock = "accelerate launch --cpu $JOBS/train.py save"
    lines = (stock, f"{stock} fsync", "launch-safe --cpu $JOBS/train.py save")
    (plain,), (flushed,), (ours,) = in_turn(rounds, result, *lines)
    print(f"save: {ours:.2f} s, {ours / flushed:.2f}x stock with fsync, {ours / plain:.2f}x stock")


def pause(rounds: int) -> None:
    def with_memory(line: str) -> Figures:
        """Add the most memory that the machine had in use, beside its page cache, in GB."""
        os.sync()
        free = [psutil.virtual_memory().available]
        with started(line) as (process, finish):
            while process.poll() is None:
                free.append(psutil.virtual_memory().available)
                time.sleep(0.05)
            return [*figures(finish()), (free[0] - min(free)) / 1e9]

    job, stock = "--cpu $JOBS/pause.py", f"PYTHONPATH={sys.prefix}/dlrover accelerate launch"
    lines = {
        "Trainer's own": f"accelerate launch {job} trainer 1 76",
        "launch-safe": f"launch-safe {job} trainer 1 76",
        "dcp.async_save": f"accelerate launch {job} dcp 1 76",
        "DLRover": f"{stock} {job} dlrover 1 76",
        "a bare copy": f"accelerate launch {job} copy 1 76",
    }
    found = in_turn(rounds, with_memory, *lines.values())
    for name, (later, first, whole, memory) in zip(lines, found):
        print(
            f"pause for 1 GB, {name}: {later:.3f} s, {later / found[0][0]:.3f}x; the first "
            f"{first:.2f} s; the whole run {whole:.1f} s; {memory - found[0][3]:+.2f} GB of memory"
        )


def growth(rounds: int) -> None:
    lines = (f"launch-safe --cpu $JOBS/pause.py trainer {size}" for size in ("0.2 76", "2 760 1"))
    (small, *_), (large, *_) = in_turn(rounds, result, *lines)
    print(f"pause for ten times the tensors and bytes: {large:.3f} s, {large / small:.1f}x")


def check(rounds: int) -> None:
    """The two ends of the comparison differ by less than their noise, so the job times our part."""
    counts = (76, 300)  # of DistilGPT2, which has this size, and of a model of 7 billion parameters
    times = in_turn(
        rounds, result, *(f"launch-safe --cpu $JOBS/resume.py check {n}" for n in counts)
    )
    for count, (saving, recording, *resumes, checking) in zip(counts, times):
        print(f"fingerprint, {count} tensors: {recording / saving:.1%} of a save of {saving:.2f} s")
        for source, seconds in zip(("disk", "page cache"), resumes):
            print(f"  its check: {checking / seconds:.1%} of {seconds:.2f} s from {source}")


def stream(rounds: int) -> None:
    lines = (f"launch-safe --cpu {flag} $JOBS/resume.py stream" for flag in ("--no-guard data", ""))
    for name, (early, late) in zip(("upstream", "ours"), in_turn(rounds, result, *lines)):
        print(f"resume of a stream, {name}: {early:.2f} s at step 10, {late:.2f} s at step 1,000")


def fetch(rounds: int) -> None:
    sizes = (1, 3)
    figures = in_turn(rounds, result, *(on_two_nodes(f"$JOBS/fetch.py {size}") for size in sizes))
    for size, (seconds, memory, disk, link) in zip(sizes, figures):
        share = max(disk, link) / seconds
        print(f"fetch {size} GB: {share:.2f}x the slower of disk and link, {memory:.0f} MB more")


def child(rounds: int) -> None:
    ((ours, bare),) = in_turn(rounds, result, "launch-safe $JOBS/children.py")
    print(f"a rank's Python child: {1000 * (ours - bare):.1f} ms more")


def memory(rounds: int) -> None:
    lines = (f"{launcher} 2 $JOBS/chatter.py >/dev/null" for launcher in (STOCK, OURS))
    (_, stock), (early, ours) = in_turn(rounds, result, *lines)
    print(f"launcher memory: {ours:.0f} MB, {ours / stock:.2f}x, {ours - early:+.1f} MB over 1 GB")


def main() -> None:
    all_ = (start, commands, step, watch, save, pause, growth, check, stream, fetch, child, memory)
    known = {each.__name__: each for each in all_}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    args = parser.parse_args()
    if unknown := set(args.names) - known.keys():
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    for name in args.names or known:
        known[name](args.rounds)


if __name__ == "__main__":
    main()
