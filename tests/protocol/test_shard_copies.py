"""Copies of shards on other private disks, with light ranks."""

import errno
import os
import shutil
import subprocess
from dataclasses import replace

import light
import pytest
from cluster import unavailable
from harness import in_matrix, need
from light import LightJob, own_files, read, resumed, write

from launch_safe.checkpoint import layouts, manifest, placement, transfer, validate
from launch_safe.protocol.checkpoint import State
from launch_safe.util import fs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

FILE = 100_000  # bytes of padding


def private_job(tmp_path, order="012", **settings):
    folders = [tmp_path / f"disk{name}" for name in order]
    return LightJob(folders, tuple(range(len(order))), tmp_path / "log", **{"limit": 0, **settings})


def save(tmp_path, *steps, **settings):
    assert not any(private_job(tmp_path, steps=steps, **settings).run())


def shard(rank):
    return own_files(rank)[1]


def shards_on(tmp_path, disk, step=1):
    """The ranks whose shards it holds, after checking that its manifest says the same."""
    checkpoint = tmp_path / f"disk{disk}/checkpoint-{step}"
    assert validate.validate_folder(checkpoint, layouts.TRAINER).state == State.WHOLE
    found = [rank for rank in range(8) if (checkpoint / shard(rank)).exists()]
    listed = {name for name, e in manifest.read(checkpoint).files.items() if not e.elsewhere}
    assert found == [rank for rank in range(8) if shard(rank) in listed]
    return found


def test_each_disk_keeps_one_other_nodes_shards(tmp_path, capfd):
    save(tmp_path, 1, padding=fs.CHUNK + 1000)
    assert [shards_on(tmp_path, n) for n in range(3)] == [[0, 1, 4, 5], [0, 1, 2, 3], [2, 3, 4, 5]]
    original, copy = (tmp_path / f"disk{n}/checkpoint-1" / shard(0) for n in (0, 1))
    assert copy.read_bytes() == original.read_bytes()
    assert not capfd.readouterr().err


# A letter is a blank disk.
ORDERS = ["x12", "2x0", "x01", *map(in_matrix, ("0x2", "01x", "12x", "21x", "10x", "x20", "1x0"))]


@pytest.mark.parametrize("few", [8, in_matrix(1)], ids=["small", "large"])
@pytest.mark.parametrize("order", ORDERS)
def test_a_blank_node_takes_a_lost_ones_place(tmp_path, monkeypatch, capfd, order, few):
    monkeypatch.setattr(placement, "FEW", few)
    if few == 1:  # Disk 0 would be the only one with its ranks' RNG states.
        monkeypatch.setattr(light, "own_files", lambda rank: own_files(rank)[1:])
    save(tmp_path, 1, 2)
    assert resumed(private_job(tmp_path, order)) == "2 a"
    assert "warning" not in capfd.readouterr().err
    assert all(shards_on(tmp_path, disk, 2) for disk in order)


def test_without_copies_a_lost_node_takes_the_checkpoints_along(tmp_path, capfd):
    save(tmp_path, 1, 2, copies=0)
    assert all(private_job(tmp_path, "x12").run())
    assert f"{shard(0)} is lost" in capfd.readouterr().err


@pytest.mark.parametrize("order", ["21", in_matrix("02"), in_matrix("10")])
def test_fewer_nodes_each_get_every_shard_to_convert(tmp_path, order):
    save(tmp_path, 1)
    assert resumed(private_job(tmp_path, order)) == "1 a"
    assert [shards_on(tmp_path, disk) for disk in order] == [list(range(6))] * 2


def test_two_copies_outlast_two_nodes(tmp_path):
    save(tmp_path, 1, order="0123", copies=2)
    assert [len(shards_on(tmp_path, disk)) for disk in range(4)] == [6] * 4
    assert resumed(private_job(tmp_path, "x3y0")) == "1 a"


def test_nodes_that_share_a_disk_keep_their_copies_on_another(tmp_path):
    job = replace(private_job(tmp_path, "011", steps=(1,)), sites=(0, 1, 1))
    assert not any(job.run())
    shutil.rmtree(tmp_path / "disk1")
    assert resumed(replace(job, steps=())) == "1 a"


def test_a_damaged_shard_is_replaced_by_its_copy_and_a_damaged_copy_passed_over(tmp_path, capfd):
    save(tmp_path, 1)
    os.truncate(tmp_path / "disk0/checkpoint-1" / shard(0), 10)
    os.truncate(tmp_path / "disk1/checkpoint-1" / shard(1), 10)
    assert resumed(private_job(tmp_path)) == "1 a"
    assert f"the copy of {shard(1)} has 10 bytes" in capfd.readouterr().err
    assert resumed(private_job(tmp_path, "102")) == "1 a"

    for path in tmp_path.glob(f"disk*/checkpoint-1/{shard(3)}"):
        os.truncate(path, 10)
    assert all(private_job(tmp_path).run())


def test_a_copy_does_not_undo_an_edit_of_its_shard(tmp_path):
    save(tmp_path, 1)
    write(tmp_path / "disk0/checkpoint-1" / shard(0), "edited", 0)
    assert not any(private_job(tmp_path, "102").run())
    assert read(tmp_path / "disk1/checkpoint-1" / shard(0)) == "edited"


def test_a_write_that_fails_costs_the_copies_and_not_the_save(tmp_path, monkeypatch, capfd):
    def over_quota(path, chunks, real=transfer._write):
        if "disk1" in str(path) and "checkpoint-2" in str(path) and str(path).endswith(shard(1)):
            real(path, [next(chunks)])
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        real(path, chunks)

    monkeypatch.setattr(transfer, "_write", over_quota)
    monkeypatch.setattr(fs, "CHUNK", FILE // 10)
    save(tmp_path, 1, 2, 3, order="01", padding=FILE)
    assert [shards_on(tmp_path, 1, step) for step in (1, 2, 3)] == [[2, 3], [2, 3], [0, 1, 2, 3]]
    assert shards_on(tmp_path, 0, 2) == [0, 1, 2, 3]
    assert capfd.readouterr().err.count("writing them failed with Disk quota exceeded") == 1


@pytest.fixture
def small_disk(tmp_path):
    """Mounts `disk1`, with room for so many files."""

    def mount(count):
        (disk := tmp_path / "disk1").mkdir()
        size = f"size={int(count * FILE * 1.05)}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", disk], check=True)

    need(not unavailable(), unavailable())
    yield mount
    subprocess.run(["umount", "--lazy", tmp_path / "disk1"], check=True)


# On two nodes, a disk's checkpoint has 8 padded files, and 2 more as copies.


def test_a_disk_with_no_room_warns_once_and_goes_on_without(tmp_path, small_disk, capfd):
    small_disk(17)
    save(tmp_path, 1, 2, 3, order="01", padding=FILE, limit=1)
    assert (shards_on(tmp_path, 0, 3), shards_on(tmp_path, 1, 3)) == ([0, 1, 2, 3], [2, 3])
    (warning,) = capfd.readouterr().err.splitlines()
    assert "has no room for copies" in warning and "--shard-copies 0" in warning
    assert resumed(private_job(tmp_path, "01")) == "3 a"


def test_copies_give_way_to_all_the_checkpoints_that_fit_without_them(tmp_path, small_disk, capfd):
    small_disk(6 * 8 + 1)
    save(tmp_path, 1, 2, 3, 4, order="01", padding=FILE)
    assert (shards_on(tmp_path, 1, 1), shards_on(tmp_path, 1, 4)) == ([2, 3], [0, 1, 2, 3])
    assert "older checkpoints lose their copies" in capfd.readouterr().err
    save(tmp_path, 5, 6, order="01", padding=FILE, tag="b")
    assert resumed(private_job(tmp_path, "01")) == "6 b"
