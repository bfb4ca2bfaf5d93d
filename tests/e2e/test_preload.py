"""`--preload` changes nothing that a script can see, or else it stands back."""

import signal

import pytest
from harness import in_matrix, until
from rank_view import view

PER_ATTEMPT = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


@pytest.mark.matrix
def test_same_script_same_weights(local):
    line = "launch-safe --num_processes 2 --max_restarts 1 {} $S/preloaded.py $HOW $(mktemp -dp .)"
    local.run("HOW=pass; " + line.format(""))
    plain = local.records(clear=True)
    result = local.run("HOW=fail; " + line.format("--preload"))
    forked = local.records()
    assert result.text.count("ValueError: planted") == 1
    assert [record["forked"] for record in plain + forked] == [False, False, True, True]
    for one, other in zip(plain, forked):
        assert (one["main"], one["weights"]) == (other["main"], other["weights"])
        assert (one["argv"][0], one["path"]) == (other["argv"][0], other["path"])
        differing = view(one)["env"].items() ^ view(other)["env"].items()
        assert {name for name, _ in differing} <= set(PER_ATTEMPT)
    assert len({draw for record in forked for draw in record["draws"]}) == 8


@pytest.mark.parametrize(
    ("library", "first", "reason"),
    [
        ("", "import os\nos.environ['X'] = '1'\n", "since torch comes after line 2 of t.py"),
        in_matrix(
            "import os\nos.environ.get('LOCAL_RANK')", "import trl\n", "an import reads LOCAL_RANK"
        ),
        in_matrix(
            "import threading\nthreading.Thread(None, threading.Event().wait, 'mine', daemon=True).start()",
            "import trl\n",
            "an import has started the thread mine",
        ),
    ],
    ids=["statement", "rank", "thread"],
)
def test_it_falls_back_and_says_why(local, library, first, reason):
    local.write("site-packages/trl.py", library)
    local.write("t.py", f"{first}import torch\nimport report\n")
    result = local.run(
        "PYTHONPATH=$S:$PWD/site-packages:$PYTHONPATH launch-safe --preload --num_processes 2 t.py"
    )
    assert len(result.lines(reason)) == 1
    assert len(local.records()) == 2


STREAMS = """\
import os, sys
import torch
import trl
import common
import datasets
for stream in (sys.stdout, sys.stderr):
    stream.reconfigure(errors="replace")
common.record(forked=common.was_preloaded())
"""


@pytest.mark.parametrize(
    "flags", ["", pytest.param("--redirects 3 --log_dir logs", marks=pytest.mark.matrix)]
)
def test_streams_and_imports_that_touch_the_environment(local, flags):
    """The launcher's own output is a file here, and the ranks' a pipe or another file."""
    touch = "import os\nos.get_exec_path()\nos.environ.pop('PYTORCH_NVML_BASED_CUDA_CHECK')"
    local.write("site-packages/trl.py", f"{touch}\nprint('from an import')")
    local.write("site-packages/datasets.py", "")
    local.write("t.py", STREAMS)
    path = "PYTHONPATH=$S:$PWD/site-packages:$PYTHONPATH"
    result = local.run(f"{path} launch-safe --preload --num_processes 2 {flags} t.py")
    assert [record["forked"] for record in local.records()] == [True, True]
    assert result.lines("datasets comes after line 4 of t.py, which imports common")
    logs = [log.read_text() for log in local.folder.glob("logs/**/stdout.log")]
    assert "".join(logs or [result.text]).count("from an import") == 1


@pytest.mark.matrix
@pytest.mark.parametrize("any_stack", ["4.36", "4.38", "4.57", None], indirect=True)
def test_real_libraries_preload(local, any_stack):
    if any_stack:
        local.use(any_stack)
    more = "" if any_stack else "import deepspeed, peft, trl\n"
    local.write("t.py", f"{more}from transformers import Trainer\nimport report\n")
    result = local.run("PYTHONPATH=$S launch-safe --preload --num_processes 2 t.py")
    assert not result.lines("--preload") and len(local.records()) == 2


@pytest.mark.matrix
def test_ctrl_c_during_the_imports_starts_no_rank(local):
    local.write("site-packages/trl.py", "import time\nprint('importing')\ntime.sleep(60)")
    local.write("t.py", "import trl")
    job = local.start("PYTHONPATH=site-packages exec launch-safe --preload --num_processes 2 t.py")
    until(lambda: "importing" in job.text)
    job.process.send_signal(signal.SIGINT)
    result = job.wait(130, timeout=20)
    assert not result.lines("--preload") + result.lines("rank 0")
