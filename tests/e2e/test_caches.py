import re
import sys
from pathlib import Path

import pytest
from harness import need, until

from launch_safe.launcher.worker_spec import STUB_FOLDER

# The guards as a rank has them, without the seconds that a launcher takes to start.
ON = f"PYTHONPATH={STUB_FOLDER} python -u"
OFF = f"LAUNCH_SAFE_NO_GUARD=caches {ON}"
SPARE = r"_launch-safe-build-\d+"


@pytest.mark.parametrize("stack", [None, "old_stack"])
def test_custom_code(local, request, stack):
    if stack:
        local.use(request.getfixturevalue(stack))
    local.env |= {"HF_HUB_OFFLINE": "1", "USE_TORCH": "0", "HF_MODULES_CACHE": "chosen"}
    on = local.run(f"{ON} $S/custom_code.py").json()
    assert list(on.values()) == [[7, 7]] * 3
    assert len(list(local.folder.glob("chosen/**/modeling.py"))) == 3
    assert not list(local.folder.glob("chosen/**/_launch-safe*"))

    off = local.run(f"rm -r chosen hf model; {OFF} $S/custom_code.py").json()
    assert "has no attribute 'Model'" in off["local_file_emptied"][0]
    assert "has no attribute 'Model'" in off["hub_file_half_copied"][0]
    assert re.search("(File|Module)NotFoundError.*sizes", off["hub_import_not_yet_copied"][0])


def test_triton_cache(local):
    # It has a folder of its own, since torch and DeepSpeed would import it in every other test.
    folder = Path(sys.prefix, "triton")
    need(folder.is_dir(), "Triton is not installed: run `make test`")
    script = f"PYTHONPATH={STUB_FOLDER}:{folder} python -u $S/triton_cache.py"
    twin = local.start(f"TRITON_CACHE_DIR=$PWD/off LAUNCH_SAFE_NO_GUARD=caches {script}")
    result = local.run(f"TRITON_CACHE_DIR=$PWD/on {script}")
    assert result.json() == {
        "kernel_being_read": "kept",
        "kernel_changed": ["new", ["kernel.json"]],
        "table": ["written", "written", {"by": "slow"}],
        "table_cut_short": None,
    }
    assert result.lines("on/short.pickle, so its kernels will be tuned again")

    off = twin.wait().json()
    assert off["kernel_being_read"] == "lost"
    assert re.match("FileNotFoundError.*table.pickle.tmp", off["table"][1])
    assert off["table_cut_short"].startswith(("EOFError", "UnpicklingError"))


def extension(site, folder):
    site.write("answer.cpp", 'extern "C" int answer() { return 42; }')
    site.env["TORCH_EXTENSIONS_DIR"] = str(folder)


def test_extension_locks(local):
    extension(local, local.folder / "chosen")
    twin = local.start(f"TORCH_EXTENSIONS_DIR=$PWD/off {OFF} $S/extension.py")
    result = local.run(f"{ON} $S/extension.py")
    found = result.json()
    answer, path = found["killed"][0][0]
    assert answer == 42 and re.fullmatch(f"killed/{SPARE}/killed.so", path)
    assert found["killed"] == [[[42, path]] * 2] * 2
    assert result.lines("chosen/killed/lock and shows no sign of life")
    assert found["old_and_unclaimed"] == [[42, "old/_launch-safe-build-1000/old.so"]] * 2
    assert found["live"] == [[42, "live/live.so"]] * 2
    assert found["new_and_unclaimed"] == ["paused", [42, "live/live.so"]]
    assert not list(local.folder.glob("chosen/live/_launch-safe*"))

    assert twin.wait().json()["killed"] == ["TimeoutError: torch waits for the lock"] * 2


def test_a_build_on_another_node_is_awaited_until_it_dies(site):
    extension(site, site.env["LAGGING"])
    builder = site.start(f"{ON} $S/extension.py hold", host="n1")
    waiter = site.start(f"{ON} $S/extension.py load", host="n2")
    pid = until(lambda: re.search(r"building (\d+)\n", builder.text))[1]
    site.write("go", "")
    until(lambda: f"waiting for process {pid} on n1 to build an extension" in waiter.text)
    assert "no sign of life" not in waiter.text
    site.run(f"kill -9 {pid}", host="n1")
    result = waiter.wait()
    assert re.search(f"loaded 42 shared/{SPARE}/shared.so", result.text)
    assert (site.lagging / "shared/lock").exists()
