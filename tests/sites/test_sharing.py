"""What the measurement of a path says on real mounts."""

import os
import time

from filesystems import run
from harness import until
from jobs import Nodes, measure
from sandbox import on

COMMON_FILES = ("model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")


@on("nfs3-cached", "nfs4-cached", "sshfs", "gluster", "s3fs")
def test_a_shared_mount_is_recognised_at_once_whatever_the_nodes_have_cached(fs):
    first = fs.views[0]
    for name in ("new", "runs/replaced"):
        (first / name).mkdir(parents=True)
    for view in fs.views:
        assert not (view / "new/out").exists()
        assert not os.listdir(view / "runs/replaced")
    (first / "new/out").mkdir()
    (first / "runs/replaced").rename(first / "runs/old")
    (first / "runs/replaced").mkdir()

    for name in ("runs/replaced", "new/out", "absent/out", "."):
        kind, seconds = measure(fs, fs.path / name)
        assert kind == "shared" and seconds < 5, f"{name} is {kind} after {seconds:.1f} s"


@on("nfs3-cached")
def test_a_folder_replaced_within_one_tick_of_the_servers_clock_is_shared(fs):
    def replace_unnoticed(runs):
        (fs.views[0] / runs / "out").mkdir(parents=True)
        os.listdir(fs.views[1] / runs / "out")
        cached = (fs.views[1] / runs).stat().st_ctime_ns
        (fs.views[0] / runs / "out").rename(fs.views[0] / runs / "old")
        (fs.views[0] / runs / "out").mkdir()
        return (fs.server / runs).stat().st_ctime_ns == cached

    runs = next(filter(replace_unnoticed, map(str, range(1000))))
    kind, seconds = measure(fs, fs.path / runs / "out")
    assert kind == "shared" and seconds < 5, f"it is {kind} after {seconds:.1f} s"


@on("sshfs")
def test_private_disks_are_recognised_at_once_also_below_a_shared_mount(fs):
    (fs.server / "own").mkdir()
    enter = fs.enter

    def enter_with_a_private_disk(node):
        enter(node)
        run("mount", "-n", "-t", "tmpfs", "tmpfs", fs.path / "own")

    fs.enter = enter_with_a_private_disk
    kind, seconds = measure(fs, fs.path / "own/out")
    assert kind == "private" and seconds < 2, f"it is {kind} after {seconds:.1f} s"


@on("rclone")
def test_a_mount_that_caches_listings_is_not_called_private(fs):
    for name in (".", "absent/out"):
        kind, seconds = measure(fs, fs.path / name)
        assert kind is None and seconds < 10, f"{name} is {kind} after {seconds:.1f} s"


@on("rclone")
def test_where_measuring_cannot_tell_trainer_saves_and_resumes_as_upstream_does(fs):
    def uploaded():
        return (
            set(os.listdir(folder))
            if (folder := fs.mount() / "out/checkpoint-2").exists()
            else set()
        )

    job = {"out": "$MOUNT/out", "resume": "last"}
    with Nodes(fs) as nodes:
        text, _ = nodes.train(first={**job, "max_steps": 2})
        assert text.count("cannot tell whether the nodes share") == 1
        assert "save_on_each_node is" not in text
        time.sleep(5)  # rclone waits as long before an upload.
        until(lambda: uploaded() >= {*COMMON_FILES, "rng_state_0.pth", "rng_state_1.pth"})
        assert not [name for name in uploaded() if "launch-safe" in name]

        fs.views[:] = fs.mount(), fs.mount()
        _, records = nodes.train(second={**job, "max_steps": 4})
    assert [record["second"]["from"] for record in records] == [2, 2]
    assert len({record["second"]["weights"] for record in records}) == 1
