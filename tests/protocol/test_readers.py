"""What looks into the folder of a job that is saving, from another host, harms nothing."""

import errno
import json
import os
import time
import types
from pathlib import Path

import pytest
from folders import WEIGHTS, begin, fill, resume, save
from harness import until

from launch_safe.checkpoint import dir_lock, staging
from launch_safe.guards.trainer import resume as guard
from launch_safe.protocol import variables
from launch_safe.util import fs


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    monkeypatch.setattr(dir_lock, "WATCH", 0.05)


def get_last_checkpoint(folder):
    module = types.ModuleType("trainer_utils")
    module.get_last_checkpoint = lambda folder: None
    guard.find_usable(module)
    return module.get_last_checkpoint(str(folder))


def silent_save(out, age=0, **about):
    """As a writer on another host leaves it, whether it is dead or holds the GIL."""
    root = fill(out / "_launch-safe-staging-x/checkpoint-9").parent
    for folder in (out, root):
        (folder / dir_lock.FILE).write_text(json.dumps({"run": "far", "host": "far", **about}))
    for path in [out / dir_lock.FILE, root, *root.rglob("*")]:
        os.utime(path, (time.time() - age,) * 2)
    return root


@pytest.mark.parametrize("earlier", [(), (1,)], ids=["first save", "later save"])
def test_no_reader_deletes_a_silent_jobs_save(tmp_path, earlier):
    for step in earlier:
        save(tmp_path, step)
    silent_save(tmp_path, age=60)
    before = sorted(tmp_path.rglob("*"))
    assert bool(get_last_checkpoint(tmp_path)) == bool(resume(tmp_path).newest()) == bool(earlier)
    assert sorted(tmp_path.rglob("*")) == before


def test_only_a_writer_deletes_it_and_only_once_it_is_old(tmp_path):
    root = silent_save(tmp_path, age=staging.OLD + 1)
    os.utime(root / "checkpoint-9/optimizer.pt")
    save(tmp_path, 1)
    assert root.exists()
    silent_save(tmp_path, age=staging.OLD + 1)
    assert get_last_checkpoint(tmp_path) and resume(tmp_path).newest() and root.exists()
    save(tmp_path, 2)
    assert not root.exists()


def test_a_writer_clears_a_staging_whose_job_died_while_it_locked_it(tmp_path):
    root = tmp_path / "_launch-safe-staging-x"
    (root / "checkpoint-1").mkdir(parents=True)
    (root / dir_lock.FILE).touch()
    assert get_last_checkpoint(tmp_path) is None and root.exists()
    save(tmp_path, 1)
    assert not root.exists()


@pytest.mark.parametrize(("attempt", "cleared"), [("0", False), ("1", True)])
def test_a_later_attempt_clears_its_own_first_save(tmp_path, monkeypatch, attempt, cleared):
    """Transformers' example scripts refuse a folder that is not empty and has no checkpoint."""
    silent_save(tmp_path, attempt=0)
    monkeypatch.setenv(variables.RUN, "far")
    monkeypatch.setenv(variables.ATTEMPT, attempt)
    assert get_last_checkpoint(tmp_path) is None
    assert (not os.listdir(tmp_path)) == cleared


def test_a_commit_is_left_to_its_job_while_a_cache_may_hide_the_heartbeat(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging.Staging, "commit", stop)
        with begin(tmp_path, 2).staged() as folder:
            fill(folder)
    dir_lock.release(tmp_path)
    (folder.parent / dir_lock.FILE).write_text('{"run": "far", "host": "far"}')
    monkeypatch.setattr(fs, "mount_of", lambda path: fs.Mount(path, "fuse.rclone"))
    monkeypatch.setattr(fs, "LONGEST_LAG", 1.0)
    written = (folder.parent / dir_lock.FILE).stat().st_mtime
    assert resume(tmp_path).newest() == tmp_path / "checkpoint-2"
    assert time.time() - written >= 1


def test_the_heartbeat_continues_where_no_file_can_be_changed(tmp_path, monkeypatch):
    def no_update(path, mode="r", *args, real=Path.open, **kwargs):
        if "+" in mode or ("w" in mode and path.exists()):
            raise OSError(errno.EPERM, "Operation not permitted")
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", no_update)
    dir_lock.acquire(tmp_path, "run")
    try:
        first = dir_lock.read(tmp_path / dir_lock.FILE).beat
        until(lambda: getattr(dir_lock.read(tmp_path / dir_lock.FILE), "beat", 0) > first, 20)
    finally:
        dir_lock.release(tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("beside", ["random_states_0.pkl", "config.json"])
def test_a_scripts_own_kind_of_folder_is_found_as_upstream_finds_it(tmp_path, beside):
    """Those of `save_state` and of `save_pretrained`."""
    for step in (500, 1000):
        folder = tmp_path / f"checkpoint-{step}"
        folder.mkdir()
        (folder / "model.safetensors").write_bytes(WEIGHTS)
        (folder / beside).write_bytes(b"{}" if beside.endswith("json") else b"\x80\x02.")
    assert get_last_checkpoint(tmp_path) == str(folder)
