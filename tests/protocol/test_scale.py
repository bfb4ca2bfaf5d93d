"""What the protocols cost as the job grows, in counts. `benchmarks/scale.py` has the method."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from launch_safe.checkpoint import files, layouts, manifest, storage_groups
from launch_safe.launcher.rendezvous import lead
from launch_safe.protocol import codec
from launch_safe.protocol.checkpoint import Entry, Manifest
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags, Placement, Request, Starter, Task
from launch_safe.topology.planner import make_plan

SMALL, LARGE = 16, 48
SIMULATION = f"""
import json, sys, scale
chosen = list(scale.PROTOCOLS)
jobs = [scale.simulate(nodes, 2, chosen, sys.argv[1])["protocols"] for nodes in {SMALL, LARGE}]
print(json.dumps([*jobs, scale.waiter_rates(1024, 8)]))
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    command = [sys.executable, "-c", SIMULATION, tmp_path_factory.mktemp("disks")]
    folder = Path(__file__).parents[2] / "benchmarks"
    return json.loads(subprocess.check_output(command, cwd=folder, timeout=300))


@pytest.mark.slow
@pytest.mark.xdist_group("simulation")
def test_nothing_grows_with_the_square_of_the_job(simulated):
    small, large, _ = simulated
    # A wait that is long enough to check on the job adds a few operations.
    slack = {"operations": 2, "bytes": 1.5, "disk calls": 1.2, "names listed": 1.2}
    slack["manifest bytes"] = 1.2
    steep = {
        (name, count)
        for name in small
        for count in slack
        if large[name][count] > small[name][count] * LARGE / SMALL * slack[count]
    }
    assert not steep
    assert large["stop"]["busiest rank"] == small["stop"]["busiest rank"]


@pytest.mark.slow
@pytest.mark.xdist_group("simulation")
def test_no_crowd_of_waiters_polls_hot(simulated):
    for name, rate in simulated[2].items():
        assert rate["early"] * rate["crowd"] <= 25_000, name
        assert rate["late"] * rate["crowd"] <= 10_000, name


class Firsts(set):
    def is_first(self, key):
        first = key.name not in self
        self.add(key.name)
        return first


@pytest.mark.parametrize("order", ["same", "random", "own rack first"])
def test_probe_finds_large_groups_in_any_order_of_listing(monkeypatch, order):
    probe, chance, saw = Firsts(), random.Random(1), []
    for node in range(200):
        group = list(range(node // 100 * 100, node // 100 * 100 + 100))
        if order == "random":
            chance.shuffle(group)
        elif order == "own rack first":
            group.sort(key=lambda other, rack=node // 10: other // 10 != rack)
        monkeypatch.setattr(storage_groups, "_listed", lambda *_, group=group: iter(group))
        saw.append(storage_groups._neighbours(probe, [Path("/out")], ""))
    assert storage_groups._join(saw) == [0] * 100 + [100] * 100


def test_a_stale_or_cut_manifest_is_not_taken_for_the_new_one(tmp_path):
    path = tmp_path / files.MANIFEST
    entries = {f"rng_state_{rank}.pth": Entry(1) for rank in range(50)}
    record = Manifest("new", layouts.TRAINER.kind, 1, 50, 0, "run", 0, entries)
    assert not manifest._shows_manifest(tmp_path, "new")
    manifest.write(path, record)
    assert manifest._shows_manifest(tmp_path, "new")
    assert not manifest._shows_manifest(tmp_path, "newer")
    for size in reversed(range(path.stat().st_size - 1)):
        os.truncate(path, size)
        assert not manifest._shows_manifest(tmp_path, "new")
    path.write_text(codec.dumps({"version": 1, **vars(record)}))
    assert manifest._shows_manifest(tmp_path, "new")


def test_low_limits_are_named_with_the_number_and_the_fix(tmp_path, monkeypatch):
    request = Request(DistributedFlags(num_processes=8192))
    plan = make_plan(
        Placement("", Starter.STEP), [Task(f"n{n}", f"n{n}", request) for n in range(1024)]
    )
    monkeypatch.setattr(lead, "_BACKLOG_LIMIT", tmp_path / "somaxconn")
    assert not lead.capacity_warnings("n0", plan, 65536)
    (tmp_path / "somaxconn").write_text("128\n")
    files, backlog = lead.capacity_warnings("n0", plan, 4096)
    assert "4096 open files" in files and "can need 28736" in files and "ulimit -Hn" in files
    assert "queues 128" in backlog and "somaxconn" in backlog
    lead.check_launchers("n0", 1024, 4096)
    with pytest.raises(LaunchError, match="1024 launchers need 4160"):
        lead.check_launchers("n0", 1024, 1024)
