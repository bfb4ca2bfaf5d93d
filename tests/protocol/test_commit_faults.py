"""Saves on disks that fail late, rename file by file, or refuse some operations."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cluster import unavailable
from folders import WEIGHTS, begin, cut, fill, resume, save
from harness import ROOT, need

from launch_safe.checkpoint import dir_lock, files, layouts, manifest, retention, validate
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.staging import Mode
from launch_safe.protocol.checkpoint import State
from launch_safe.util import fs


def state(checkpoint):
    return validate.validate_folder(checkpoint, layouts.TRAINER).state


def save_shards(out, ranks):
    made = begin(out, 8, ranks=ranks)
    with made.staged() as folder:
        (folder / "global_step8").mkdir()
        for rank in range(ranks):
            shard = folder / f"global_step8/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            (fill(folder) / "optimizer.pt").rename(shard)
    made.refresh()
    return made.target


@pytest.fixture(params=["exchange", "two renames", "no rename"])
def any_rename(request, monkeypatch):
    """Local disks, NFS, and gcsfuse with its defaults."""

    def files_only(source, target, real=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files")
        real(source, target)

    if request.param != "exchange":
        monkeypatch.setattr(fs, "try_exchange", lambda *_: False)
    if request.param == "no rename":
        monkeypatch.setattr(os, "replace", files_only)


def test_a_step_saved_again_on_fewer_ranks_holds_no_earlier_shard(tmp_path, any_rename):
    (save_shards(tmp_path, 4) / "samples.txt").write_text("mine")
    checkpoint = save_shards(tmp_path, 2)
    assert len(os.listdir(checkpoint / "global_step8")) == 2
    assert (checkpoint / "samples.txt").read_text() == "mine"
    assert resume(tmp_path, 2, zero=True).newest() == checkpoint
    with pytest.raises(CheckpointError, match="over 2 ranks, and this job has 4"):
        resume(tmp_path, 4, zero=True).newest()


@pytest.mark.parametrize("by_stock", [False, True])
def test_weights_saved_alone_get_no_earlier_optimizer(tmp_path, any_rename, by_stock):
    checkpoint = fill(tmp_path / "checkpoint-2") if by_stock else save(tmp_path, 2)
    for path in checkpoint.iterdir() if by_stock else ():
        os.utime(path, (1, 1 + (path.name == "optimizer.pt")))
    made = begin(tmp_path, 2)
    with made.staged() as folder:
        (fill(folder) / "optimizer.pt").unlink()
    made.refresh()
    assert not (checkpoint / "optimizer.pt").exists()
    assert "optimizer.pt" not in manifest.read(checkpoint).files


@pytest.mark.parametrize("saved_before", [False, True])
def test_weights_that_a_subclass_wrote_just_before_are_kept(tmp_path, any_rename, saved_before):
    checkpoint = save(tmp_path, 2) if saved_before else tmp_path / "checkpoint-2"
    checkpoint.mkdir(exist_ok=True)
    for path in checkpoint.iterdir():
        os.utime(path, (1, 1))
    (checkpoint / "adapter_model.safetensors").write_bytes(WEIGHTS)
    save(tmp_path, 2, mode=Mode.SWAP)
    assert (checkpoint / "adapter_model.safetensors").read_bytes() == WEIGHTS


def test_a_mixed_checkpoint_of_an_earlier_release_resumes_on_its_own_rank_count(tmp_path):
    path = save_shards(tmp_path, 4) / files.MANIFEST
    path.write_text(path.read_text().replace('"ranks": 4', '"ranks": 2'))
    assert resume(tmp_path, 2, zero=True).newest() == path.parent


def test_a_deleted_file_that_nfs_keeps_open_is_not_carried_over(tmp_path):
    (save(tmp_path, 2) / ".nfs000000000012d68700000001").write_text("old weights")
    assert not list(save(tmp_path, 2).glob(".nfs*"))


@pytest.mark.parametrize("keep", [0, 20, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "ema/model.safetensors"])
def test_a_file_that_the_disk_cut_short_is_not_committed(tmp_path, name, keep):
    save(tmp_path, 1)
    with (
        pytest.raises(CheckpointError, match=f"{name} is (cut short|empty)"),
        begin(tmp_path, 2).staged() as folder,
    ):
        fill(fill(folder) / "ema")
        os.truncate(folder / name, keep % (folder / name).stat().st_size)
    dir_lock.release(tmp_path)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_a_scripts_own_files_may_have_any_format(tmp_path):
    with begin(tmp_path, 1).staged() as folder:
        (fill(folder) / "scores.json").write_text("[1, 2]\n[3]")
        (folder / "tokens.bin").write_bytes(b"PKraw")
        (folder / "done.pt").touch()
        (folder / "custom_checkpoint_0.pkl").write_bytes(b"(dp0\n.")
    assert len(manifest.read(tmp_path / "checkpoint-1").files) == 10


def test_a_quota_is_named_although_torch_hides_it(tmp_path, monkeypatch):
    def over_quota(_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with pytest.raises(CheckpointError, match="quota is used up"), begin(tmp_path, 1).staged():
        monkeypatch.setattr(os, "fsync", over_quota)
        raise RuntimeError("unexpected pos 704 vs 598")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("order", [sorted, lambda found: sorted(found, reverse=True)])
@pytest.mark.parametrize("again", [False, True], ids=["new name", "saved again"])
def test_a_kill_in_a_rename_that_goes_file_by_file_loses_nothing(
    tmp_path, monkeypatch, order, again
):
    """As s3fs does it: each file is copied and then deleted."""

    def rename(source, target, real=os.replace):
        if not os.path.isdir(source):
            return real(source, target)
        if fs.listing(target):
            raise OSError(errno.ENOTEMPTY, "Directory not empty")
        target.mkdir(exist_ok=True)
        for name in order(os.listdir(source)):
            for step in (lambda path: shutil.copy2(path, target), os.unlink):
                if next(steps) == last:
                    raise Killed
                step(source / name)
        source.rmdir()

    monkeypatch.setattr(fs, "try_exchange", lambda *_: False)
    for last in itertools.count():
        out, steps = tmp_path / str(last), itertools.count()
        if again:
            (save(out, 2) / "samples.txt").write_text("mine")
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(os, "replace", rename)
            with begin(out, 2).staged() as folder:
                (fill(folder) / "config.json").write_text('{"save": "new"}')
            break
        dir_lock.release(out)
        assert resume(out).newest() == out / "checkpoint-2"
        assert state(out / "checkpoint-2") == State.WHOLE
        assert "new" in (out / "checkpoint-2/config.json").read_text()
        assert (out / "checkpoint-2/samples.txt").exists() == again
        assert os.listdir(out) == ["checkpoint-2"]
    assert last == (30 if again else 14)


def test_recovery_keeps_a_staging_whose_manifest_it_cannot_find(tmp_path, monkeypatch, capfd):
    def kill(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", kill)
        with begin(tmp_path, 2).staged() as folder:
            fill(folder)
    (folder / files.MANIFEST).unlink()
    assert resume(tmp_path).newest() is None
    assert (folder / "model.safetensors").read_bytes() == WEIGHTS
    assert "is kept" in capfd.readouterr().err


@pytest.mark.parametrize("passes", [True, False])
def test_an_io_error_does_not_make_recovery_delete_a_commit(tmp_path, monkeypatch, passes):
    def kill(*_):
        raise Killed

    def flaky(path, *args, real=fs.read_head):
        if path.name.endswith("intent") and failures:
            raise failures.pop()
        return real(path, *args)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", kill)
        with begin(tmp_path, 2).staged() as folder:
            fill(folder)
    failures = [OSError(errno.EIO, "Input/output error")]
    monkeypatch.setattr(fs, "read_head", flaky)
    monkeypatch.setattr(fs, "_RETRY_EVERY", 0)
    monkeypatch.setattr(fs, "_RETRY_FOR", 10 if passes else -1)
    whole = tmp_path / "checkpoint-2"
    assert resume(tmp_path).newest() == (whole if passes else None)
    assert resume(tmp_path).newest() == whole


def test_files_then_folder_then_rename_then_parent_are_flushed(tmp_path):
    need(shutil.which("strace"), "strace is not installed")
    code = "import folders, pathlib, sys; folders.save(pathlib.Path(sys.argv[1]), 2)"
    trace, out = tmp_path / "trace", tmp_path / "out"
    strace = ["strace", "-f", "-y", "-o", trace, "-e", "trace=fsync,/^rename"]
    subprocess.run(
        [*strace, sys.executable, "-c", code, out], cwd=ROOT / "tests/support", check=True
    )
    calls = trace.read_text().splitlines()
    (rename,) = (n for n, call in enumerate(calls) if f'"{out}/checkpoint-2"' in call)
    staged = calls[rename].split('"')[1]

    def last_flush(path):
        return max(n for n, call in enumerate(calls) if "fsync(" in call and f"<{path}>" in call)

    files = os.listdir(out / "checkpoint-2")
    assert len(files) == 7
    assert max(last_flush(f"{staged}/{name}") for name in files) < last_flush(staged)
    assert last_flush(staged) < rename < last_flush(out)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("call", ["stat", "open"])
@pytest.mark.parametrize("name", ["optimizer.pt", files.MANIFEST])
def test_an_io_error_that_passes_costs_no_checkpoint(tmp_path, monkeypatch, code, call, name):
    real = getattr(Path, call)

    def flaky(path, *args, **kwargs):
        if path == newest / name and failures:
            raise failures.pop()
        return real(path, *args, **kwargs)

    newest, failures = save(tmp_path, 1, 2), [OSError(code, os.strerror(code))] * 3
    monkeypatch.setattr(fs, "_RETRY_EVERY", 0)
    monkeypatch.setattr(Path, call, flaky)
    assert resume(tmp_path).newest(lambda found: [n for n in found if found[n]]) == newest
    assert not failures


def test_an_io_error_that_stays_is_named(tmp_path, monkeypatch, capfd):
    def broken(path, *args, real=Path.open, **kwargs):
        if path == newest / "optimizer.pt":
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **kwargs)

    newest = save(tmp_path, 1, 2)
    monkeypatch.setattr(fs, "_RETRY_FOR", 0)
    monkeypatch.setattr(Path, "open", broken)
    assert resume(tmp_path).newest() == tmp_path / "checkpoint-1"
    assert "checkpoint-2: it cannot be read: Input/output error" in capfd.readouterr().err


@pytest.mark.slow
def test_a_mount_that_deletes_nothing_still_gets_its_checkpoints(tmp_path, capfd):
    need(not unavailable(), unavailable())
    real, view = tmp_path / "real", tmp_path / "view"
    for folder in (real, view):
        folder.mkdir()
    subprocess.run(["bindfs", "--delete-deny", "--rename-deny", real, view], check=True)
    try:
        assert state(save(view, 1, 2)) == State.WHOLE
        assert resume(view).newest() == view / "checkpoint-2"
    finally:
        subprocess.run(["umount", "--lazy", view], check=True)
    assert "--allow-delete" in capfd.readouterr().err


def test_the_file_operations_of_a_save_do_not_grow_with_the_checkpoints_kept(tmp_path, monkeypatch):
    def save_and_rotate(out, step, limit):
        retention.rotate(out, layouts.TRAINER, limit, (save(out, step).name,), out)

    def operations(limit):
        out, calls = tmp_path / f"keeps-{limit:03}", []
        for step in range(limit + 2):
            save_and_rotate(out, step, limit)
        with monkeypatch.context() as patch:
            for name in ("stat", "lstat", "open", "scandir", "listdir", "readlink"):
                patch.setattr(os, name, counted(getattr(os, name), calls))
            for module in (builtins, io):
                patch.setattr(module, "open", counted(module.open, calls))
            save_and_rotate(out, limit + 2, limit)
        assert len(os.listdir(out)) == limit
        paths = [str(args[0]) for args in calls if args]
        return sum(path.startswith(str(out)) and dir_lock.FILE not in path for path in paths)

    def counted(function, calls):
        return lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs)

    assert operations(60) == operations(5) > 50


def test_rotation_looks_again_at_what_it_is_about_to_delete(tmp_path):
    save(tmp_path, *range(1, 8))
    retention.rotate(tmp_path, layouts.TRAINER, 6, (), tmp_path)
    cut(tmp_path / "checkpoint-2/model.safetensors")
    save(tmp_path, 3, 8, 9)
    retention.rotate(tmp_path, layouts.TRAINER, 6, (), tmp_path)
    assert sorted(int(name[11:]) for name in os.listdir(tmp_path)) == [2, 3, 5, 6, 7, 8, 9]


def test_a_folder_of_save_state_is_sound_under_trainers_name(tmp_path):
    checkpoint = tmp_path / "checkpoint-500"
    checkpoint.mkdir()
    (checkpoint / "model.safetensors").write_bytes(WEIGHTS)
    for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        with zipfile.ZipFile(checkpoint / name, "w") as archive:
            archive.writestr("data.pkl", "")
    assert state(checkpoint) == State.UNVERIFIED
    cut(checkpoint / "optimizer.bin")
    assert state(checkpoint) == State.TORN
