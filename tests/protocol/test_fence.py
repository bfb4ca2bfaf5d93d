"""An attempt that was only cut off changes nothing in a folder that its successor has taken."""

import contextlib
import os
import time

import pytest
from folders import begin, fill, resume, save

from launch_safe.checkpoint import dir_lock, fence, manifest, staging
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.staging import Mode
from launch_safe.protocol import codec, variables
from launch_safe.protocol.checkpoint import Cleanup
from launch_safe.protocol.config import Launch, RankConfig


@pytest.fixture
def become(monkeypatch):
    def attempt(number, launch="a", requeues=0, run="run", started=0.0):
        own = Launch(launch, requeues=requeues, follows_loss=number > 0)
        config = RankConfig(started=time.time() + started, launch=own)
        monkeypatch.setenv(variables.CONFIG, codec.dumps(config))
        monkeypatch.setenv(variables.ATTEMPT, str(number))
        monkeypatch.setenv(variables.RUN, run)

    return attempt


@pytest.mark.parametrize("guarded", [True, False], ids=["", "without the guard"])
@pytest.mark.parametrize("successor", [(1,), (1, "b", 1)], ids=["step", "requeue"])
@pytest.mark.parametrize("name", ["checkpoint-8", "."])
def test_it_cannot_begin_a_save(tmp_path, become, name, successor, guarded):
    out, mode = tmp_path / "out", Mode.MERGE if name == "." else Mode.ASIDE
    become(*successor)
    before = manifest.peek(target := save(out, 8, name=name, mode=mode))
    become(0)
    if not guarded:
        (out / fence.FILE).unlink()
    refused = pytest.raises(CheckpointError, match="a later attempt of this run has taken over")
    with refused if guarded else contextlib.nullcontext():
        save(out, 8, name=name, mode=mode)
    dir_lock.release(out)
    assert (manifest.peek(target) == before) == guarded


def test_it_cannot_finish_a_save(tmp_path, become):
    become(0)
    with pytest.raises(CheckpointError, match="taken over"), begin(tmp_path, 6).staged() as folder:
        fill(folder)
        become(1)
        fence.put_up(tmp_path)
        become(0)
    dir_lock.release(tmp_path)
    assert not staging.leftovers(tmp_path)
    assert resume(tmp_path).newest() is None


def test_it_cannot_save_once_its_successor_has_chosen_a_checkpoint(tmp_path, become):
    become(0)
    save(tmp_path, 4)
    become(1)
    assert resume(tmp_path).newest()
    become(0)
    with pytest.raises(CheckpointError, match="taken over"):
        save(tmp_path, 6)
    dir_lock.release(tmp_path)


def test_it_deletes_no_checkpoint(tmp_path, become):
    become(0)
    with (late := begin(tmp_path, 6)).staged() as folder:
        fill(folder)
    become(1)
    newest = save(tmp_path, 8)
    become(0)
    late.clean_up(Cleanup(refresh=False, limit=1, keep=[]))
    assert newest.exists()


@pytest.mark.parametrize(
    "other",
    [
        pytest.param({"run": "other"}, id="another run"),
        pytest.param({"launch": "b", "requeues": 1}, id="the script's next launch"),
        pytest.param({"launch": "b", "started": 3600}, id="a later job with the same id"),
    ],
)
def test_a_fence_stops_nobody_else(tmp_path, become, other):
    become(2, requeues=1)
    save(tmp_path, 8)
    become(0, **other)
    assert save(tmp_path, 2).exists()


def test_a_run_that_has_lost_nothing_leaves_no_fence(tmp_path, become):
    become(0)
    save(tmp_path, 2)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("steps", [(), (2,)])
def test_a_fence_is_removed_only_from_an_empty_folder(tmp_path, become, steps):
    become(1)
    fence.put_up(tmp_path)
    for step in steps:
        save(tmp_path, step)
    fence.remove_if_alone(tmp_path)
    assert (tmp_path / fence.FILE).exists() == bool(steps)
