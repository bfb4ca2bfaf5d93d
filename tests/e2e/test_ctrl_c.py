"""Ctrl-C on a real terminal."""

import os
import pty
import select
import signal
import subprocess

import pytest
from harness import in_matrix, until
from runs import manifest

MATRIX = pytest.mark.matrix
OFFER = "Ctrl-C again ends it now"


class Terminal:
    def __init__(self, site, line):
        self._ours, theirs = pty.openpty()
        argv, self._text = ["setsid", "--ctty", "bash", "-c", f"exec {line}"], ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(argv, env=site.env, cwd=site.folder, **streams)
        self._theirs = theirs

    @property
    def text(self):
        while select.select([self._ours], [], [], 0)[0]:
            self._text += os.read(self._ours, 4096).decode(errors="replace")
        return self._text

    def type_after(self, text, keys):
        until(lambda: text in self.text)
        os.write(self._ours, keys)

    def ctrl_c_after(self, text):
        self.type_after(text, b"\x03")

    def wait(self, timeout=90):
        until(lambda: self.text and self.process.poll() is not None, timeout)
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        print(self.text)
        os.close(self._ours)
        os.close(self._theirs)


@pytest.fixture
def terminal(local):
    made = []
    yield lambda line: made.append(Terminal(local, line)) or made[-1]
    for each in made:
        each.close()


def checkpoints(site):
    return list(site.folder.glob("out/checkpoint-*"))


@pytest.mark.parametrize(
    "flags",
    [
        "--num_processes 1",
        in_matrix("--num_processes 2"),
        in_matrix("--num_processes 1 --background-saves on --max_restarts 1"),
        in_matrix("--num_processes 2 --preload"),
    ],
)
def test_the_first_saves_and_then_reaches_the_script(local, terminal, flags):
    job = terminal(f"launch-safe {flags} $S/steered.py worker catches")
    job.ctrl_c_after("stepping")
    assert job.wait() == 130
    (saved,) = checkpoints(local)
    assert f"step {manifest(saved)['step']} is saved in {saved}" in job.text
    assert job.text.index(OFFER) < job.text.index("cleaned up")
    assert (local.folder / "interrupted/config.json").exists()


@MATRIX
def test_a_training_that_has_diverged_shows_it_and_keeps_its_last_sound_checkpoint(local, terminal):
    job = terminal("launch-safe --num_processes 1 $S/steered.py diverges")
    until(lambda: "NaN" in local.run("launch-safe status", None).text)
    job.ctrl_c_after("stepping")
    assert job.wait() == 130
    assert len(checkpoints(local)) == 2 and (local.folder / "out/checkpoint-1").exists()


@MATRIX
def test_a_job_whose_reader_dies_of_it_gets_it_at_once(local, terminal):
    job = terminal("launch-safe --num_processes 1 $S/steered.py catches | cat")
    job.ctrl_c_after("stepping")
    until(lambda: job.text and (local.folder / "interrupted/config.json").exists())
    assert OFFER not in job.text


@MATRIX
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_second_ends_the_job_at_once(local, terminal, ranks):
    job = terminal(f"launch-safe --num_processes {ranks} $S/steered.py stuck")
    pids = [record["pid"] for record in local.await_records(ranks)]
    job.ctrl_c_after("stepping")
    job.ctrl_c_after("in the save")
    assert job.wait(timeout=5) == 130
    assert not checkpoints(local) and not local.alive(pids)


@MATRIX
@pytest.mark.parametrize(
    ("words", "effect"),
    [
        ("--num_processes 1 $S/steered.py handler", "its own handler ran"),
        ("--num_processes 2 $S/steered.py handler", "its own handler ran"),
        ("--num_processes 1 --no-guard stop $S/steered.py catches", "cleaned up"),
        ("--num_processes 1 --no-guard checkpoint $S/steered.py worker catches", "cleaned up"),
        ("--num_processes 1 $S/steered.py search", "KeyboardInterrupt"),
    ],
)
def test_where_no_save_is_due_the_script_gets_it_at_once(local, terminal, words, effect):
    job = terminal(f"launch-safe {words}")
    job.ctrl_c_after("stepping")
    assert job.wait() == 130
    assert effect in job.text and OFFER not in job.text and not checkpoints(local)


@MATRIX
def test_stdin_stays_the_debuggers(local, terminal):
    job = terminal("launch-safe --num_processes 1 $S/steered.py pdb")
    job.ctrl_c_after("(Pdb)")
    job.type_after(OFFER, b"p 6000 * 7\n")
    job.type_after("42000", b"c\n")
    assert job.wait() == 130
    assert checkpoints(local)


@MATRIX
def test_off_a_terminal_sigint_saves_nothing(local):
    job = local.start("exec launch-safe --num_processes 1 $S/steered.py")
    until(lambda: "stepping" in job.text)
    job.process.send_signal(signal.SIGINT)
    assert job.wait(130).lines("KeyboardInterrupt")
    assert not checkpoints(local)
