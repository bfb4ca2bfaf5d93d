"""Simulates large jobs on one machine, and prints what each protocol costs.

Every launcher and rank is a thread that runs the real code, with a connection of its own to a
real `TCPStore` on loopback. docs/scale.md gives the method and the results.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

# torch looks up a name for each connection. Thousands of those must not reach a DNS server.
os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")

import scale_meter
import scale_protocols
import scale_waiters
from scale_protocols import PROTOCOLS, STEPS, Launcher, Rank, Setup

_FORK = multiprocessing.get_context("fork")
_NODES_PER_PROCESS = 32
_COUNTS = ("operations", "bytes", "polls", "disk calls", "names listed", "manifest bytes")
Send = Callable[[Any], None]


def _or_exit(work: Callable[..., None], *args: Any) -> None:
    try:
        work(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _in_forks(works: Sequence[Callable[[Send], None]]) -> list[Any]:
    """What each one sends. They stay until all have, since one of them hosts the store."""
    results = _FORK.SimpleQueue()

    def stay(work: Callable[[Send], None]) -> None:
        scale_meter.install()
        work(results.put)
        while os.getppid() == parent:
            threading.Event().wait(1)
        os._exit(1)

    parent, found = os.getpid(), list[Any]()
    forks = [_FORK.Process(target=_or_exit, args=(stay, work)) for work in works]
    try:
        for fork in forks:
            fork.start()
        while len(found) < len(forks):
            if not all(fork.is_alive() for fork in forks):
                sys.exit("the simulation failed")
            time.sleep(0.01) if results.empty() else found.append(results.get())
    finally:
        for fork in filter(lambda fork: fork.pid, reversed(forks)):
            fork.kill()
            fork.join()
    return found


def _run_nodes(setup: Setup, nodes: range, chosen: list[str], everyone: Any, send: Send) -> None:
    """One process's launchers and ranks. All processes begin each protocol together."""
    scale_protocols.patch(setup)
    sys.setswitchinterval(10)  # Each thread that waits for the interpreter wakes this often.
    ranks = range(nodes.start * setup.per_node, nodes.stop * setup.per_node)
    actors = [*(Launcher(setup, node) for node in nodes), *(Rank(setup, rank) for rank in ranks)]
    tallies = [scale_meter.Tally() for _ in actors]
    begin, end = threading.Barrier(len(actors) + 1), threading.Barrier(len(actors) + 1)

    def act(actor: Launcher | Rank) -> None:
        for protocol in map(PROTOCOLS.__getitem__, chosen):
            begin.wait()
            protocol.rank(actor) if isinstance(actor, Rank) else protocol.launcher(actor)
            end.wait()

    for actor, tally in zip(actors, tallies):
        with scale_meter.counting(tally):
            threading.Thread(target=_or_exit, args=(act, actor), daemon=True).start()
    found = {}
    for name in chosen:
        everyone.wait()
        start = time.monotonic()
        begin.wait()
        end.wait()
        everyone.wait()
        seconds, counts = time.monotonic() - start, [tally.take() for tally in tallies]
        busiest = max(each["operations"] for each in counts[len(nodes) :])
        found[name] = sum(counts, Counter[str]()), busiest, seconds
        if 0 in nodes:
            print(f"{setup.nodes} nodes, {name}: {seconds:.1f} s", file=sys.stderr)
    send(found)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def simulate(nodes: int, per_node: int, chosen: list[str], within: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="launch-safe-scale-", dir=within) as root:
        setup = Setup(nodes, per_node, Path(root), _free_port())
        for kind in ("shared", "private", "split"):
            for node in range(nodes):
                setup.folder(kind, node).mkdir(parents=True, exist_ok=True)
        # The lead's node has a process to itself.
        firsts = [0, *range(1, nodes, _NODES_PER_PROCESS), nodes]
        shares = [range(*pair) for pair in zip(firsts, firsts[1:])]
        everyone = _FORK.Barrier(len(shares))
        parts = _in_forks([partial(_run_nodes, setup, s, chosen, everyone) for s in shares])
    protocols = {}
    for name in chosen:
        counts, busiest, seconds = zip(*(part[name] for part in parts))
        protocols[name] = {key: sum(each[key] for each in counts) for key in _COUNTS}
        protocols[name].update({"busiest rank": max(busiest), "seconds": round(max(seconds), 2)})
    return {"protocols": protocols, "waiters": waiter_rates(nodes, per_node)}


def waiter_rates(nodes: int, per_node: int) -> dict[str, dict[str, float]]:
    return _in_forks([lambda send: send(scale_waiters.rates(nodes, per_node))])[0]


def _table(heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in (heads, ["---"] * len(heads), *rows):
        print("|", " | ".join(c if isinstance(c, str) else f"{c:,}" for c in row), "|")
    print()


def show(results: dict[int, dict[str, Any]]) -> None:
    columns = (*_COUNTS, "seconds")
    _table(
        ["Protocol", "Nodes", *map(str.capitalize, columns)],
        (
            [name, nodes, *(result["protocols"][name][key] for key in columns)]
            for name in PROTOCOLS
            for nodes, result in results.items()
            if name in result["protocols"]
        ),
    )
    stops = {n: stop for n, result in results.items() if (stop := result["protocols"].get("stop"))}
    _table(
        ["Nodes", "Operations a step, busiest rank"],
        ([nodes, round(stop["busiest rank"] / STEPS, 3)] for nodes, stop in stops.items()),
    )
    waiters = [result["waiters"] for result in results.values()]

    def cell(rate: dict[str, float]) -> str:
        return f"{rate['early']:.0f} / {rate['late']:.1f} / {rate['late'] * rate['crowd']:,.0f}"

    print("Requests a second: one waiter at first / one waiter later / all waiters later\n")
    _table(
        ["Waiter", *(f"{nodes:,} nodes" for nodes in results)],
        ([name, *(cell(rates[name]) for rates in waiters)] for name in waiters[0]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[16, 128, 1024])
    parser.add_argument("--ranks", type=int, default=8, help="on each node")
    parser.add_argument("--folder", default="/dev/shm" if os.path.isdir("/dev/shm") else None)
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=list(PROTOCOLS)[2:],
        metavar="PROTOCOL",
        help="leave it out; a resume needs its commit",
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(*args.nodes, args.ranks) < 2:
        parser.error("it takes at least 2 nodes of 2 ranks")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < (needed := max(args.nodes) * (args.ranks + 5) + 200):
        parser.error(f"this needs {needed} open files, and `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else needed, hard))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()  # The forks go on sharing torch's memory.
    chosen = [name for name in PROTOCOLS if name not in args.skip]
    results = {nodes: simulate(nodes, args.ranks, chosen, args.folder) for nodes in args.nodes}
    print(json.dumps(results)) if args.json else show(results)


if __name__ == "__main__":
    main()
