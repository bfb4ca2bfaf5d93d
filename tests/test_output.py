"""Ranks' lines stay whole, and progress bars suit where they go."""

import os
import pty
import subprocess

import tqdm
from hypothesis import given
from hypothesis import strategies as st

from launch_safe.launcher.output import lines
from launch_safe.launcher.output.lines import Lines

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


def relayed(chunks):
    source = Lines(5, thins_bars=True, ends_lines=False)
    return b"".join(source.feed(chunk) + source.overdue() for chunk in chunks) + source.rest()


@given(st.lists(st.binary() | st.sampled_from([b"\r", b"\n", b"\r\n", b"a,b", b"[1:2"])))
def test_other_output_passes_unchanged(chunks):
    assert relayed(chunks) == b"".join(chunks)


class Recorder(list):
    def write(self, text):
        self.append(text.encode())

    def flush(self):
        pass


def nested_bars():
    chunks = Recorder()
    for step in tqdm.trange(50, file=chunks, mininterval=0, desc="outer"):
        if step == 20:
            list(tqdm.trange(50, file=chunks, mininterval=0, leave=False))
            tqdm.tqdm.write("loss 1", file=chunks)
    return chunks


def test_nested_bars_and_the_lines_between_them():
    chunks = nested_bars()
    for pieces in (chunks, [b"".join(chunks)]):
        shown = relayed(pieces).decode().splitlines()
        assert "loss 1" in shown
        assert "50/50" in shown[-1]
        assert len(shown) <= 6


def test_a_long_bar_shows_now_and_then(monkeypatch):
    monkeypatch.setattr(lines, "BAR_INTERVAL", 0)
    assert b" 10/50 " in relayed(nested_bars())
