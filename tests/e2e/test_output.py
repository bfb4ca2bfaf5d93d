"""Ranks' lines stay whole, and progress bars suit where they go."""

import os
import pty
import subprocess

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


def test_lines_never_mix(local):
    local.write("chatter.py", CHATTER)
    whole = sorted([f"<{str(rank) * 50}>" for rank in range(3)] * 200)
    line = "launch-safe -q --num_processes 3 {} chatter.py"
    assert sorted(local.run(line.format("")).text.splitlines()) == whole
    assert sorted(local.run(line.format("--raw-output")).text.splitlines()) != whole


def test_bars_work_on_a_terminal_and_do_not_flood_a_file(local):
    local.write("bar.py", BAR)
    assert local.run("launch-safe -q bar.py").text.count("/100") == 1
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
    local.write("leave.py", "import os; os.system('(sleep 1.5; echo late; touch done) &')")
    line = "launch-safe --num_processes 2 leave.py; until [ -e done ]; do sleep .1; done; sleep .3"
    assert local.run(line, timeout=30).lines("late")
