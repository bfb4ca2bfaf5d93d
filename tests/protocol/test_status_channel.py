"""`launch-safe status` asks a job through files, also a job of an earlier release."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from launch_safe.cli import runs
from launch_safe.protocol import codec
from launch_safe.protocol.attempt import JobStatus, StatusReply, StatusRow
from launch_safe.runs import state_folder, status_channel
from launch_safe.util.threads import repeat

ROW = {"rank": 0, "host": "n1", "state": "running", "phase": "training", "step": None}
KEYS = ["run", "running", "attempt", "ending", "checkpoint", "ranks", "slowest", "still_for"]
LATER_KEYS = ["training", "job_state"]


@pytest.fixture
def running(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / state_folder.FILE).touch()
    server = status_channel.StatusServer(
        folder, lambda stacks: JobStatus((StatusRow(**ROW),), stacks="stack" if stacks else None)
    )
    thread = repeat("test.status", server.serve, 0.01)
    yield ["--json", "--state-dir", str(tmp_path)]
    thread.stop()


@pytest.mark.parametrize(("flags", "keys"), [([], KEYS), (["--stacks"], [*KEYS, "stacks"])])
def test_stacks_are_a_key_only_if_asked_for(running, capsys, flags, keys):
    assert runs.run_status(running + flags) == 0
    (status,) = json.loads(capsys.readouterr().out)["runs"]
    assert (list(status), status["ranks"]) == (keys + LATER_KEYS, [ROW])


def test_reply_of_0_1_0_is_read():
    text = json.dumps({"id": "a", "status": {"ranks": [ROW], "slowest": None, "still_for": 0}})
    assert codec.loads(StatusReply, text).status == JobStatus((StatusRow(**ROW),))


def test_many_who_ask_at_once_share_an_answer(tmp_path):
    server = status_channel.StatusServer(tmp_path, lambda _: JobStatus((StatusRow(**ROW),)))
    thread = repeat("test.status", server.serve, 1.0)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: status_channel.ask(tmp_path, False, 4), range(8)))
    thread.stop()
    assert all(answers)
