"""Which disk keeps each file, with light ranks. With `FEW` at 1, three nodes are a large job."""

import os
import shutil
import signal
import time
from dataclasses import replace

import light
import pytest
from disks import SITES, disks
from light import COMMON, LightJob, own_files, resumed

from launch_safe.checkpoint import files, manifest, placement, transfer
from launch_safe.checkpoint.staging import Mode
from launch_safe.util import fs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(placement, "FEW", 1)


def private_job(tmp_path, order="012", **settings):
    """A job that keeps each shard once. test_shard_copies.py has the others."""
    settings = {"limit": 0, "copies": 0, **settings}
    folders = [tmp_path / f"disk{name}" for name in order]
    return LightJob(folders, tuple(range(len(order))), tmp_path / "log", **settings)


def test_peer_that_dies_while_connecting_causes_no_hang(tmp_path):
    job = private_job(tmp_path, "01", steps=(1,), stop=(2, "link", [2]))
    assert job.run(timeout=20) == [1, 1, -9, 1]


def test_nodes_in_another_order_swap_their_shards(tmp_path, capfd):
    assert not any(private_job(tmp_path, steps=(1,), padding=fs.CHUNK + 1000).run())
    assert resumed(private_job(tmp_path, "120")) == "1 a"
    assert capfd.readouterr().err.count("fetches 2 files of checkpoint-1") == 3


def test_lost_shard_is_named_and_an_older_checkpoint_taken(tmp_path, capfd):
    assert not any(private_job(tmp_path, steps=(1, 2)).run())
    shutil.rmtree(tmp_path / "disk1/checkpoint-2")
    assert resumed(private_job(tmp_path)) == "1 a"
    assert "zero_pp_rank_2_mp_rank_00_optim_states.pt is lost" in capfd.readouterr().err

    assert all(private_job(tmp_path, "0x2").run())
    assert capfd.readouterr().err.count("launch-safe: error: ") == 1


def test_past_the_first_few_a_disk_keeps_only_its_own_ranks_files(tmp_path, large, capfd):
    assert not any(private_job(tmp_path, steps=(1, 2)).run())
    first, _, last = (manifest.read(tmp_path / f"disk{n}/checkpoint-2") for n in range(3))
    assert (len(first.files), first.unlisted_shards, first.shards_elsewhere) == (15, 0, 4)
    assert (set(last.files), last.unlisted_shards) == ({*COMMON, *own_files(4), *own_files(5)}, 4)

    # No manifest that is left names the shards of disk 0.
    shutil.rmtree(tmp_path / "disk0/checkpoint-2")
    assert resumed(private_job(tmp_path, "120")) == "1 a"
    assert "checkpoint-2: no node has 2 of its ZeRO shards" in capfd.readouterr().err
    assert manifest.read(tmp_path / "disk2/checkpoint-1").unlisted_shards == 2


@pytest.mark.parametrize("unowned", [0, 64], ids=["whole mount", "by name"])
def test_nodes_that_do_not_list_a_lagging_disk_flush_their_files(
    tmp_path, monkeypatch, large, unowned
):
    def flush(path):
        job.note(flushed=str(path))

    monkeypatch.setattr(placement, "_MOST_UNOWNED", unowned)
    monkeypatch.setattr(fs, "fsync", flush)
    monkeypatch.setattr(fs, "sync_mount", lambda folder: flush(folder / "everything"))
    with disks("lagging", tmp_path) as (views, real):
        job = LightJob(views, SITES["lagging"], tmp_path / "log", steps=(1,))
        assert not any(job.run())
    paths = [event["flushed"] for event in job.events("flushed")]
    second = {path.partition("checkpoint-1/")[2] for path in paths if "/view1/" in path}
    others = COMMON if unowned else ["everything"]
    assert second == {"", "zero", *own_files(2), *own_files(3), *others}
    assert len(manifest.read(real[0] / "checkpoint-1").files) == 11


def test_a_node_whose_files_do_not_show_yet_lists_them_itself(tmp_path, monkeypatch, large):
    def walk(folder, *args, real=files.walk):
        hidden = own_files(3) if "view0" in str(folder) else ()
        return (name for name in real(folder, *args) if name not in hidden)

    (tmp_path / "disk").mkdir()
    for view in (views := [tmp_path / "view0", tmp_path / "view1"]):
        view.symlink_to("disk")
    monkeypatch.setattr(files, "walk", walk)
    assert not any(LightJob(views, (0, 0), tmp_path / "log", steps=(1,)).run())
    assert manifest.read(tmp_path / "disk/checkpoint-1").files.keys() >= set(own_files(3))


def test_a_disk_without_all_rng_states_commits_nothing_alone(tmp_path, monkeypatch, large):
    def die_before_the_last(group, transfers, *args, real=transfer.carry_out, **at_resume):
        if at_resume:
            return real(group, transfers, *args, **at_resume)
        real(group, transfers if group.node else transfers[:-1], *args)
        while not group.node and not list(tmp_path.glob("disk2/*/*intent")):
            time.sleep(0.01)
        if not group.node:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(light, "own_files", lambda rank: own_files(rank)[:1])
    assert not any(private_job(tmp_path, steps=(1,)).run())
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "carry_out", die_before_the_last)
        assert private_job(tmp_path, steps=(2,), stop=(0, None, range(6))).run()[0] == -9
    assert list(tmp_path.glob("disk2/*/checkpoint-2/launch-safe.json"))
    assert resumed(private_job(tmp_path)) == "1 a"


@pytest.mark.parametrize("mode", [Mode.MERGE, Mode.SWAP])
def test_a_name_saved_again_in_another_order_keeps_no_old_shard(tmp_path, large, mode):
    assert not any(private_job(tmp_path, steps=(1,)).run())
    assert not any(private_job(tmp_path, "120", steps=(1,), tag="b", mode=mode).run())
    seeds = sorted(path.name for path in tmp_path.glob("disk0/checkpoint-1/rng_state_*"))
    assert seeds == ["rng_state_4.pth", "rng_state_5.pth"]
    assert resumed(private_job(tmp_path)) == "1 b"


def test_copies_put_together_are_whole_under_any_manifest(tmp_path, large):
    assert not any(private_job(tmp_path, steps=(1,)).run())
    for number in range(3):
        shutil.copytree(tmp_path / f"disk{number}", tmp_path / "disks", dirs_exist_ok=True)
    assert resumed(replace(private_job(tmp_path, "sss"), sites=(0, 0, 0))) == "1 a"
