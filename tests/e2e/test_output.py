"""Ranks' lines stay whole, and progress bars suit where they go."""

import os
import pty
import subprocess

import pytest
from harness import until

CHATTER = """\
import os, time
for _ in range(200):
    for piece in ("<", os.environ["RANK"] * 50, ">\\n"):
        os.write(1, piece.encode())
        time.sleep(0.0005)
"""
BAR = """\
import sys, time, tqdm
for _ in tqdm.trange(100, mininterval=0):
    time.sleep(0.002)
print("terminal:", sys.stderr.isatty())
"""


@pytest.mark.parametrize(("flags", "is_whole"), [("", True), ("--raw-output", False)])
def test_lines_mix_only_with_raw_output(local, flags, is_whole):
    local.write("chatter.py", CHATTER)
    whole = sorted([f"<{str(rank) * 50}>" for rank in range(3)] * 200)
    lines = local.run(f"launch-safe -q --num_processes 3 {flags} chatter.py").text.splitlines()
    assert (sorted(lines) == whole) == is_whole


def test_progress_bars_do_not_flood_a_file(local):
    local.write("bar.py", BAR)
    assert local.run("launch-safe -q bar.py").text.count("/100") == 1


def test_ranks_see_a_terminal_if_the_launcher_has_one(local):
    local.write("bar.py", BAR)
    reader, writer = pty.openpty()
    argv = ["launch-safe", "-q", "--num_processes", "2", "bar.py"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": writer}
    job = subprocess.Popen(argv, env=local.env, cwd=local.folder, **streams)
    seen = b""
    while seen.count(b"terminal: True") < 2:
        assert b"terminal: False" not in seen
        seen += os.read(reader, 4096)
    assert job.wait() == 0


def test_what_a_script_leaves_running_can_still_write(local):
    late = "(until [ -e ended ]; do sleep .1; done; sleep .5; echo late) &"
    local.write("leave.py", f"import os; os.system({late!r})")
    job = local.start("launch-safe --num_processes 2 leave.py")
    try:
        job.wait(timeout=30)
    finally:
        local.write("ended", "")
    until(lambda: "late" in job.text, timeout=30)
