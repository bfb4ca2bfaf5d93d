"""Commit, validation, rotation and locks, on plain folders and with no framework."""

import errno
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import pytest
from folders import WEIGHTS, begin, cut, fill, resume, save
from harness import BIN, ROOT, until
from hypothesis import given, settings
from hypothesis import strategies as st

from launch_safe.checkpoint import (
    dir_lock,
    files,
    layouts,
    manifest,
    placement,
    retention,
    storage_groups,
    validate,
)
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.layouts.base import LoadRequirements
from launch_safe.checkpoint.resume import Resume
from launch_safe.checkpoint.staging import Mode
from launch_safe.distributed.group import Group
from launch_safe.protocol.checkpoint import Entry, State


def command(*words):
    return subprocess.run(
        [BIN / "launch-safe", "checkpoints", *words], capture_output=True, text=True
    )


def test_result_is_the_ordinary_folder_and_a_manifest(tmp_path):
    ours = save(tmp_path / "out", 4)
    assert os.listdir(tmp_path / "out") == ["checkpoint-4"]
    assert set(os.listdir(ours)) == {*os.listdir(fill(tmp_path / "plain")), "launch-safe.json"}


def test_released_manifest_format_still_opens():
    record = manifest.read(ROOT / "tests/support/data" / "manifest-v1")
    assert (record.step, record.ranks, record.kind, record.call) == (8, 2, "trainer", 1)
    assert record.files["config.json"] == Entry(2, "44136fa3" + "0" * 56)
    assert [entry.elsewhere for entry in record.files.values()] == [False, True]
    assert (record.shards_elsewhere, record.unlisted_random_states) == (1, 0)
    partial = manifest.read(ROOT / "tests/support/data" / "manifest-v1-partial")
    assert (partial.shards_elsewhere, partial.unlisted_random_states) == (127, 127)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), PermissionError(13, "denied")]
)
def test_failed_save_leaves_older_ones_and_no_staging(tmp_path, error):
    save(tmp_path, 1)
    with (
        pytest.raises(CheckpointError, match=r"cannot save.*(disk is full|writable)"),
        begin(tmp_path, 2).staged() as folder,
    ):
        fill(folder)
        raise error
    dir_lock.release(tmp_path)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_lost_permission(tmp_path):
    save(tmp_path, 1)
    tmp_path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        with pytest.raises(CheckpointError, match=r"PermissionError.*Make \S+ writable"):
            save(tmp_path, 2)
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o755)
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_commit_does_not_depend_on_reading_its_manifest_back(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "peek", lambda _: None)
    assert (save(tmp_path, 1) / "model.safetensors").read_bytes() == WEIGHTS


def test_scripts_own_exception_keeps_its_type(tmp_path):
    with pytest.raises(KeyError), begin(tmp_path, 2).staged():
        raise KeyError("eval_loss")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "trainer_state.json", "rng_state.pth"]
)
def test_cut_file_is_skipped_and_named(tmp_path, capfd, legacy, name):
    newest = save(tmp_path, 2, 10)
    if legacy:
        (newest / files.MANIFEST).unlink()
    os.truncate(newest / name, (newest / name).stat().st_size - 1)
    assert resume(tmp_path).newest() == tmp_path / "checkpoint-2"
    assert f"skipping {newest}: {name}" in capfd.readouterr().err
    with pytest.raises(CheckpointError, match=name):
        resume(tmp_path).named("checkpoint-10")


def test_broken_one_is_moved_aside_when_its_name_is_needed(tmp_path):
    cut(save(tmp_path, 2) / "optimizer.pt")
    save(tmp_path, 2)
    (aside,) = tmp_path.glob("_broken-checkpoint-2-*")
    assert validate.validate_folder(aside, layouts.TRAINER).state == State.TORN
    assert validate.validate_folder(tmp_path / "checkpoint-2", layouts.TRAINER).state == State.WHOLE


def test_step_saved_twice_keeps_what_only_the_first_had(tmp_path):
    (save(tmp_path, 2) / "samples.txt").write_text("mine")
    assert (save(tmp_path, 2) / "samples.txt").read_text() == "mine"
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_existing_folder_of_save_state_is_never_moved(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    inode = tmp_path.stat().st_ino
    save(tmp_path, None, name=".", mode=Mode.MERGE)
    assert (tmp_path.stat().st_ino, (tmp_path / "notes.txt").read_text()) == (inode, "mine")
    assert "notes.txt" not in manifest.read(tmp_path).files


def test_none_usable_is_an_error_and_none_at_all_is_not(tmp_path):
    assert resume(tmp_path).newest() is None
    cut(save(tmp_path, 2) / "model.safetensors")
    with pytest.raises(
        CheckpointError, match=r"none is usable:\n  checkpoint-2: model.safetensors"
    ):
        resume(tmp_path).newest()


def test_empty_folder_is_refused_and_a_whole_one_named(tmp_path):
    save(tmp_path / "step_2", None, name=".", mode=Mode.MERGE)
    (tmp_path / "step_4").mkdir()
    resuming = Resume(
        Group(), storage_groups.locate(Group(), tmp_path), LoadRequirements(layouts.STATE, 1, "run")
    )
    with pytest.raises(CheckpointError, match=r"every file is missing\. step_2 is whole"):
        resuming.named("step_4")


def test_edited_checkpoint_loads_with_a_warning(tmp_path, capfd):
    checkpoint = save(tmp_path, 2, checksums=True)
    (checkpoint / "config.json").write_text('{"dropout": 0.5}')
    assert resume(tmp_path, verify=True).named("checkpoint-2") == checkpoint
    assert "config.json has been edited" in capfd.readouterr().err
    (checkpoint / "optimizer.pt").unlink()
    assert resume(tmp_path).named("checkpoint-2") == checkpoint
    assert "no optimizer state" in capfd.readouterr().err


def test_zero_on_another_number_of_ranks_is_refused_with_the_way_out(tmp_path):
    with begin(tmp_path, 2, ranks=2).staged() as folder:
        (folder / "global_step2").mkdir()
        for rank in range(2):
            shard = folder / f"global_step2/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            (fill(folder) / "optimizer.pt").rename(shard)
    with pytest.raises(CheckpointError, match=r"over 2 ranks, and this job has 4.*ds_to_universal"):
        resume(tmp_path, 4, zero=True).newest()
    assert resume(tmp_path, 4, zero=False).newest()


def test_rotation_goes_by_commit_keeps_the_best_and_skips_the_broken(tmp_path):
    os.utime(fill(tmp_path / "checkpoint-9000"), (1, 1))
    save(tmp_path, 5000, 1, 2, 3, 4)
    cut(tmp_path / "checkpoint-3/optimizer.pt")
    (tmp_path / "checkpoint-best").mkdir()
    retention.rotate(tmp_path, layouts.TRAINER, 3, ("checkpoint-4", "checkpoint-1"), tmp_path)
    assert sorted(name[11:] for name in os.listdir(tmp_path)) == ["1", "2", "3", "4", "best"]


def test_checkpoints_whose_optimizer_was_pruned_still_rotate(tmp_path):
    for step in (1, 2, 3):
        (save(tmp_path, step) / "optimizer.pt").unlink()
    save(tmp_path, 4)
    retention.rotate(tmp_path, layouts.TRAINER, 2, ("checkpoint-4",), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-4"]


def test_scripts_files_before_and_beside_a_save_are_kept(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/rollout_state.json").write_text("{}")
    assert resume(tmp_path).newest() is None
    with begin(tmp_path, 2).staged() as folder:
        (fill(folder).parent / "best.txt").write_text("x")
    assert (tmp_path / "checkpoint-2/rollout_state.json").exists()
    assert (tmp_path / "best.txt").exists()


def test_staging_that_was_cleared_in_mid_save_is_not_committed(tmp_path):
    with pytest.raises(CheckpointError, match="removed"), begin(tmp_path, 2).staged() as folder:
        shutil.rmtree(fill(folder).parent)
        folder.mkdir(parents=True)
    assert not (tmp_path / "checkpoint-2").exists()


def test_manifest_follows_what_callbacks_change(tmp_path):
    made = begin(tmp_path, 2, checksums=True)
    with made.staged() as folder:
        fill(folder)
    (made.target / "optimizer.pt").unlink()
    (made.target / "extra.txt").write_text("x")
    time.sleep(0.02)
    (made.target / "model.safetensors").write_bytes(WEIGHTS[:-1] + b"5")
    made.refresh()
    assert "extra.txt" in manifest.read(made.target).files
    assert (
        validate.validate_copies([validate.scan(made.target, verify=True)], layouts.TRAINER).state
        == State.WHOLE
    )


HOLDER = """
import sys, time, pathlib
from launch_safe.checkpoint import dir_lock, staging
dir_lock.acquire(pathlib.Path(sys.argv[1]), "other")
staging.Staging(pathlib.Path(sys.argv[1], "_launch-safe-staging-x")).create("checkpoint-1", "other")
time.sleep(60)
"""


def test_live_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path):
    holder = subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path])
    try:
        until((tmp_path / "_launch-safe-staging-x" / dir_lock.FILE).exists)
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(CheckpointError, match=f"another job is saving.*process {holder.pid}"):
            save(tmp_path, 2)
        assert resume(tmp_path).newest() is None
        assert sorted(tmp_path.rglob("*")) == before
    finally:
        holder.kill()
        holder.wait()
    save(tmp_path, 2)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("text", ['{"run": "x", "host": "far", "pid": 1, "beat": 5}', "", "[]"])
def test_lock_file_from_a_lost_node_blocks_nobody(tmp_path, monkeypatch, text):
    monkeypatch.setattr(dir_lock, "WATCH", 0.1)
    (tmp_path / dir_lock.FILE).write_text(text)
    assert save(tmp_path, 2).is_dir()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_in_mid_heartbeat_can_still_save(tmp_path):
    child = multiprocessing.get_context("fork").Process(
        target=save, args=(tmp_path, 1), daemon=True
    )
    with dir_lock._lock:
        child.start()
    child.join(20)
    assert child.exitcode == 0


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sets(st.sampled_from("abcRS")), min_size=1, max_size=20), st.integers(0, 19))
def test_transfers_bring_each_group_what_it_needs_once(holdings, reader):
    have = {3 * site: set(files) for site, files in enumerate(holdings)}
    everything, reader = set().union(*holdings), 3 * (reader % len(holdings))
    held = {site: dict.fromkeys(files, 1) for site, files in have.items()}
    planned = placement.plan_transfers(held, {"S": reader}, {"R": reader}, spares=3)
    for _, step in sorted({each.number: each for own in planned.values() for each in own}.items()):
        assert step.files.keys() <= have[step.source] - have[step.target]
        assert "S" not in step.files or step.target == reader
        have[step.target] |= step.files.keys()
    assert all(files >= everything - {"R", "S"} for files in have.values())
    assert all(files >= everything - {"S"} for files in list(have.values())[:3])
    assert have[reader] == everything


def test_listing(tmp_path):
    fill(tmp_path / "checkpoint-1")
    cut(save(tmp_path, 2, 3) / "optimizer.pt")
    (tmp_path / "_launch-safe-staging-dead").mkdir()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    listing = json.loads(command(tmp_path, "--json").stdout)
    assert [(row["step"], row["state"], row["ranks"]) for row in listing["checkpoints"]] == [
        (1, "unverified", 1),
        (2, "whole", 1),
        (3, "torn", 1),
    ]
    assert (
        command(tmp_path, "--latest").stdout
        == f"{tmp_path}/checkpoint-2\n"
        == listing["latest"] + "\n"
    )
    lines = command(tmp_path).stdout.splitlines()
    assert lines[2].startswith("*  checkpoint-2")
    assert "torn: optimizer.pt has" in lines[3]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_listing_of_nothing(tmp_path):
    latest = command(tmp_path, "--latest")
    assert (latest.returncode, latest.stdout) == (1, "")
    assert command(tmp_path / "absent").returncode == 2


def test_listing_imports_no_torch(tmp_path):
    argv = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "launch_safe",
        "checkpoints",
        save(tmp_path, 1),
    ]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert "whole" in done.stdout
    assert " torch" not in done.stderr


def test_verify_finds_a_flipped_byte(tmp_path):
    checkpoint = save(tmp_path, 1, checksums=True)
    assert "checksums match" in command(tmp_path, "--verify").stdout
    (checkpoint / "model.safetensors").write_bytes(WEIGHTS[:-1] + b"5")
    assert command(tmp_path, "--latest").returncode == 0
    verified = command(tmp_path, "--verify")
    assert (verified.returncode, "does not match its checksum" in verified.stdout) == (1, True)


@pytest.mark.parametrize(
    "change",
    [
        {"files": {"../secret": {"size": 1}}},
        {"files": {"/etc/hostname": {"size": 1}}},
        {"files": {"link/secret": {"size": 1}}},
        {"files": {"a\0b": {"size": 1}}},
        {"files": {"\ud800": {"size": 1}}},
        {"files": {"x" * 5000 + "/model_states.pt": {"size": 1}}},
        {"files": {"config.json": {"size": "2"}}},
        {"files": []},
        {"time": float("nan")},
        {"step": 10**400},
        "[" * 100_000,
        "",
    ],
    ids=range(12),
)
def test_hostile_manifest_is_a_broken_checkpoint(tmp_path, change):
    (tmp_path / "secret").write_text("x")
    checkpoint = save(tmp_path, 1)
    (checkpoint / "link").symlink_to(tmp_path)
    path = checkpoint / files.MANIFEST
    path.write_text(
        change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change)
    )
    (row,) = json.loads(command(tmp_path, "--json", "--verify").stdout)["checkpoints"]
    assert row["state"] == "torn"


def test_manifest_of_a_later_release_is_judged_by_structure(tmp_path):
    (save(tmp_path, 1) / files.MANIFEST).write_text('{"version": 2}')
    assert resume(tmp_path).newest() == tmp_path / "checkpoint-1"


def test_a_split_models_shards_belong_to_no_rank():
    plain, split = (f"step/zero_pp_rank_1_mp_rank_0{part}_optim_states.pt" for part in (0, 1))
    assert layouts.writers([plain]) == {plain: 1}
    assert layouts.writers([plain, split, "rng_state_3.pth"]) == {
        plain: None,
        split: None,
        "rng_state_3.pth": 3,
    }
