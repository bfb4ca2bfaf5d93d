"""Ranks that fill the same cache at once: custom model code, Triton's kernels, C++ extensions."""

import re
import sys
from pathlib import Path

import pytest
from harness import GUARDED_PYTHON, need, shared_job, stack, until

ON = GUARDED_PYTHON
OFF = f"LAUNCH_SAFE_NO_GUARD=caches {ON}"
SPARE = r"_launch-safe-build-\d+"


def load_custom_code(local, version, python):
    if version:
        local.use(stack(version))
    local.env |= {"HF_HUB_OFFLINE": "1", "USE_TORCH": "0", "HF_MODULES_CACHE": "chosen"}
    return local.run(f"{python} $S/custom_code.py").json()


@pytest.mark.parametrize("version", [None, "4.36"])
def test_two_ranks_load_the_same_custom_code(local, version):
    assert list(load_custom_code(local, version, ON).values()) == [[7, 7]] * 3
    assert len(list(local.folder.glob("chosen/**/modeling.py"))) == 3
    assert not list(local.folder.glob("chosen/**/_launch-safe*"))


@pytest.mark.parametrize("version", [None, "4.36"])
def test_without_the_guard_one_loads_half_copied_code(local, version):
    off = load_custom_code(local, version, OFF)
    assert "has no attribute 'Model'" in off["local_file_emptied"][0]
    assert "has no attribute 'Model'" in off["hub_file_half_copied"][0]
    assert re.search("(File|Module)NotFoundError.*sizes", off["hub_import_not_yet_copied"][0])


def write_triton_cache(local, python):
    # It has a folder of its own, since torch and DeepSpeed would import it in every other test.
    folder = Path(sys.prefix, "triton")
    need(folder.is_dir(), "Triton is not installed: run `make test`")
    local.env["PYTHONPATH"] += f":{folder}"
    return local.run(f"TRITON_CACHE_DIR=$PWD/cache {python} $S/triton_cache.py")


def test_two_nodes_write_the_same_triton_cache(local):
    result = write_triton_cache(local, ON)
    assert result.json() == {
        "kernel_being_read": "kept",
        "kernel_changed": ["new", ["kernel.json"]],
        "table": ["written", "written", {"by": "slow"}],
        "table_cut_short": None,
    }
    assert result.lines("cache/short.pickle, so its kernels will be tuned again")


@pytest.mark.matrix
def test_without_the_guard_they_break_each_others_triton_files(local):
    off = write_triton_cache(local, OFF).json()
    assert off["kernel_being_read"] == "lost"
    assert re.match("FileNotFoundError.*table.pickle.tmp", off["table"][1])
    assert off["table_cut_short"].startswith(("EOFError", "UnpicklingError"))


def extension(site, folder):
    site.write("answer.cpp", 'extern "C" int answer() { return 42; }')
    site.env["TORCH_EXTENSIONS_DIR"] = str(folder)


@shared_job
def builds(local):
    extension(local, local.folder / "chosen")
    return local.run(f"{ON} $S/extension.py")


def test_a_killed_builds_lock_is_skipped(builds):
    found = builds.json()["killed"]
    answer, path = found[0][0]
    assert answer == 42 and re.fullmatch(f"killed/{SPARE}/killed.so", path)
    assert found == [[[42, path]] * 2] * 2
    assert builds.lines("chosen/killed/lock and has no heartbeat")


def test_an_old_lock_without_an_owner_is_skipped(builds):
    assert builds.json()["old_and_unclaimed"] == [[42, "old/_launch-safe-build-1000/old.so"]] * 2


def test_a_running_build_is_awaited(builds):
    assert builds.json()["live"] == [[42, "live/live.so"]] * 2
    assert not list(builds.site.folder.glob("chosen/live/_launch-safe*"))


def test_a_new_lock_without_an_owner_is_awaited(builds):
    assert builds.json()["new_and_unclaimed"] == ["paused", [42, "live/live.so"]]


def test_without_the_guard_a_killed_builds_lock_blocks_the_next(local):
    extension(local, local.folder / "chosen")
    found = local.run(f"{OFF} $S/extension.py").json()
    assert found["killed"] == ["TimeoutError: torch waits for the lock"] * 2


def test_a_build_on_another_node_is_awaited_until_it_dies(site):
    extension(site, site.env["LAGGING"])
    builder = site.start(f"{ON} $S/extension.py hold", host="n1")
    waiter = site.start(f"{ON} $S/extension.py load", host="n2")
    pid = until(lambda: re.search(r"building (\d+)\n", builder.text))[1]
    site.write("go", "")
    until(lambda: f"waiting for process {pid} on n1 to build an extension" in waiter.text)
    assert "has no heartbeat" not in waiter.text
    site.run(f"kill -9 {pid}", host="n1")
    result = waiter.wait()
    assert re.search(f"loaded 42 shared/{SPARE}/shared.so", result.text)
    assert (site.lagging / "shared/lock").exists()
