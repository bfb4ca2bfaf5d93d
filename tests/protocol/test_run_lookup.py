"""`status` and `report` find a run by any of its names, at a fixed cost."""

import contextlib
import os
import shutil
import sys
import time

import pytest
from harness import ROOT

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import identity, state_folder


def record(root, job, aliases=(), requeues=0):
    given = identity.Invocation(["t.py"], {}, job, "c", requeues, [job, *aliases])
    run = identity.open_run(given, str(root))
    run.write(given.plan(run.run, 1, ["n1"], []))
    run.flush()
    return run.folder


def as_0_1_0_recorded(root, job, *aliases):
    (folder := root / f"{job}-f510677d").mkdir()
    shutil.copy(ROOT / "tests/support/data/events-v1.jsonl", folder / state_folder.FILE)
    (folder / "launch-0").write_text(" ".join((job, *aliases)) + "\n")
    return folder


def file_operations(root, name):
    """Count the calls that open, list or look at a file during one look-up."""
    count = 0

    def note(_, kind, function):
        nonlocal count
        count += (
            kind == "c_call"
            and function.__module__ in ("posix", "io", "_io")
            and (
                function.__name__
                in ("stat", "lstat", "open", "listdir", "scandir", "mkdir", "utime")
            )
        )

    sys.setprofile(note)
    try:
        with contextlib.suppress(LaunchError):
            state_folder.find(name, str(root))
    finally:
        sys.setprofile(None)
    return count


def test_a_look_up_costs_the_same_however_many_records_there_are(tmp_path):
    costs = []
    for jobs in (range(40), range(40, 200)):
        for job in jobs:
            (record if job % 2 else as_0_1_0_recorded)(tmp_path, str(job))
        state_folder.find(None, str(tmp_path))  # It indexes the records of 0.1.0.
        costs.append([file_operations(tmp_path, name) for name in (None, "6", "7", "unknown")])
    assert costs[0] == costs[1]
    assert 0 < max(costs[0][1:]) <= 4
    assert len(list(tmp_path.glob(f"*/{state_folder.FILE}"))) == 200


@pytest.mark.parametrize("can_index", [True, False])
def test_runs_are_found_by_any_of_their_names(tmp_path, can_index):
    def find(name):
        return state_folder.find(name, str(tmp_path))

    if not can_index:
        (tmp_path / "_index").touch()
    old, task = as_0_1_0_recorded(tmp_path, "5", "4", "4_0"), record(tmp_path, "6", ["4", "4_1"])
    chained = record(tmp_path, "7")
    assert record(tmp_path, "7", ["8[1].a,b/c"], requeues=1) == chained
    for age, folder in enumerate((task, chained, old), 1):
        os.utime(folder / state_folder.FILE, (time.time() - age,) * 2)
    for _ in range(2):
        assert find("4") == [task, old]
        assert find("4_0") == find(old.name) == [old]
        assert find("7") == find("8[1].a,b/c") == [chained]
        assert find(None) == [task]
    assert as_0_1_0_recorded(tmp_path, "9") == find("9")[0]  # 0.1.0 may share the folder.
    shutil.rmtree(chained)
    with pytest.raises(LaunchError, match="no record of job 7"):
        find("7")
