"""`--preload` changes nothing that a script can see, or else it stands back."""

import pytest
from test_drop_in import view

PER_ATTEMPT = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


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
        ("", "import os\nos.environ['X'] = '1'\n", "does not import torch before line 2"),
        ("import os\nos.environ.get('LOCAL_RANK')", "import trl\n", "an import reads LOCAL_RANK"),
        (
            "import threading, time\nthreading.Thread(None, time.sleep, 'mine', (3,), daemon=True).start()",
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
        "PYTHONPATH=$S:$PWD/site-packages launch-safe --preload --num_processes 2 t.py"
    )
    assert len(result.lines(reason)) == 1
    assert len(local.records()) == 2
