"""A job of light ranks is killed at each point of a save, and at random times.

CI runs a seeded sample. `make crashes` runs every point, on every kind of disk.
"""

import contextlib
import os
import random
import shutil
import subprocess
from dataclasses import replace

import pytest
from cluster import unavailable
from harness import need
from light import COMMON, PER_NODE, LightJob, own_files, read

from launch_safe.checkpoint import disk, manifest, names, spread, staging, survey

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

POINTS = os.environ.get("CRASH_POINTS", "4")  # for each kind of disk; or "all"
SEED = int(os.environ.get("CRASH_SEED", 1))
SITES = {
    "shared": (0, 0),
    "lagging": (0, 0),
    "private": (0, 1),
    "mixed": (0, 1, 1),
    "no-rename": (0, 0),
}
BINDFS = {
    "lagging": ["-o", "negative_timeout=0.3,entry_timeout=0.3,attr_timeout=0.3"],
    "no-rename": ["--rename-deny", "-o", "entry_timeout=0,attr_timeout=0"],
}


@contextlib.contextmanager
def disks(kind, root):
    """Each node's view of its disk, and the real folders behind them."""
    real = [root / f"disk{site}" for site in SITES[kind]]
    views = [root / f"view{node}" for node in range(len(real))] if kind in BINDFS else real
    with contextlib.ExitStack() as stack:
        for source, view in zip(real, views):
            source.mkdir(exist_ok=True)
            if kind in BINDFS:
                need(not unavailable(), unavailable())
                view.mkdir()
                subprocess.run(["bindfs", *BINDFS[kind], source, view], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", view], check=True)
        yield views, sorted(set(real))


def torn_names(real_folders):
    """Judged by reading the files, not by the code under test."""
    torn = []
    for checkpoint in (path for folder in real_folders for path in folder.glob("checkpoint-*")):
        try:
            files = [checkpoint / name for name in (*COMMON, "rng_state_0.pth", "rng_state_3.pth")]
            whole = len({read(path) for path in [*files, *checkpoint.glob("zero/*")]}) == 1
        except Exception:
            whole = False
        if not whole:
            torn.append(checkpoint)
    return torn


class Trial:
    """A job that committed step 1, and one that saves 1 again and then 2."""

    def __init__(self, kind, root, views, real, mode):
        self.kind, self.root, self.views, self.real, self.mode = kind, root, views, real, mode
        self.number = 0

    def start(self):
        self.number += 1
        folders = [view / f"out{self.number}" for view in self.views]
        first = LightJob(folders, SITES[self.kind], self.root / "log", steps=(1,), mode=self.mode)
        if self.number == 1:
            assert not any(first.run())
        else:
            for folder in self.real:
                shutil.copytree(folder / "start", folder / f"out{self.number}")
        for folder in self.real if self.number == 1 else ():
            shutil.copytree(folder / "out1", folder / "start")
        return replace(first, steps=(1, 2), tag="b")

    def check(self, job):
        outs = [folder / f"out{self.number}" for folder in self.real]
        for torn in torn_names(outs):
            # Where a folder is filled in place, its manifest marks the commit.
            assert self.kind == "no-rename" or self.mode == staging.MERGE, f"{torn} is torn"
            assert survey.judge_folder(torn, names.TRAINER).state == survey.TORN
        if self.kind not in BINDFS and self.mode != staging.MERGE:
            assert all(list(out.glob("checkpoint-*")) for out in outs), "a moment without one"
        committed = max(["1 a", *(event["committed"] for event in job.events("committed"))])

        successor = replace(job, steps=(3,), tag="c", stop=None)
        assert not any(successor.run())
        resumed = [event["resumed"] for event in successor.events("resumed")]
        assert len(resumed) == job.size
        (text,) = {text for texts in resumed for text in texts}
        assert text >= committed, "a committed step was lost"
        for out in outs:
            assert not [name for name in os.listdir(out) if name.startswith(names.OURS)]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((kind, staging.ASIDE) for kind in SITES), ("private", staging.MERGE)],
)
@pytest.mark.timeout(3000)
def test_no_crash_tears_or_loses_a_checkpoint(tmp_path, kind, mode, record_property):
    chance = random.Random(f"{SEED} {kind} {mode}")
    with disks(kind, tmp_path) as (views, real):
        trial = Trial(kind, tmp_path, views, real, mode)
        unbroken = trial.start()
        assert not any(unbroken.run())
        points = [
            (e["rank"], call + 1) for e in unbroken.events("calls") for call in range(e["calls"])
        ]
        points.sort()
        if POINTS != "all":
            points = chance.sample(points, min(int(POINTS), len(points)))

        def victims(rank):
            node = [r for r in range(unbroken.size) if r // PER_NODE == rank // PER_NODE]
            return chance.choice([[rank], node, range(unbroken.size)])

        for rank, call in points:
            job = replace(trial.start(), stop=(rank, call, victims(rank)))
            print("stopping", job.stop)
            job.run()
            trial.check(job)
        timed = min(len(points) // 4, 10)
        for _ in range(timed):
            job = trial.start()
            job.run(chance.uniform(0, 0.4), victims(chance.randrange(job.size)))
            trial.check(job)
    record_property("crashes", len(points) + timed)


def test_without_the_commit_a_crash_tears_one(tmp_path):
    with disks("shared", tmp_path) as (views, real):
        job = LightJob(views, SITES["shared"], tmp_path / "log", steps=(1,), guarded=False, limit=0)
        job.run()
        (calls,) = (event["calls"] for event in job.events("calls") if event["rank"] == 0)
        shutil.rmtree(real[0] / "checkpoint-1")
        replace(job, stop=(0, calls, range(job.size))).run()
        assert torn_names(real)


def private_job(tmp_path, order="012", **settings):
    folders = [tmp_path / f"disk{name}" for name in order]
    return LightJob(folders, tuple(range(len(order))), tmp_path / "log", limit=0, **settings)


def test_peer_that_dies_while_connecting_causes_no_hang(tmp_path):
    job = private_job(tmp_path, "01", steps=(1,), stop=(2, "link", [2]))
    assert job.run(timeout=20) == [1, 1, -9, 1]


def test_nodes_in_another_order_swap_their_shards(tmp_path, capfd):
    assert not any(private_job(tmp_path, steps=(1,), padding=disk.CHUNK + 1000).run())
    job = private_job(tmp_path, "120")
    assert not any(job.run())
    assert [event["resumed"] for event in job.events("resumed")] == [["1 a"]] * 6
    assert capfd.readouterr().err.count("fetches 2 files of checkpoint-1") == 3


def test_lost_shard_is_named_and_an_older_checkpoint_taken(tmp_path, capfd):
    assert not any(private_job(tmp_path, steps=(1, 2)).run())
    shutil.rmtree(tmp_path / "disk1/checkpoint-2")
    job = private_job(tmp_path)
    assert not any(job.run())
    assert [event["resumed"] for event in job.events("resumed")] == [["1 a"]] * 6
    assert "zero_pp_rank_2_mp_rank_00_optim_states.pt is lost" in capfd.readouterr().err

    assert all(private_job(tmp_path, "0x2").run())
    assert capfd.readouterr().err.count("launch-safe: error: ") == 1


def test_past_the_first_few_a_disk_keeps_only_its_own_ranks_files(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(spread, "FEW", 1)
    assert not any(private_job(tmp_path, steps=(1, 2)).run())
    first, _, last = (manifest.read(tmp_path / f"disk{n}/checkpoint-2") for n in range(3))
    assert (len(first.files), first.unlisted, first.shards_elsewhere) == (15, 0, 4)
    assert (set(last.files), last.unlisted) == ({*COMMON, *own_files(4), *own_files(5)}, 4)

    # No manifest that is left names the shards of disk 0.
    shutil.rmtree(tmp_path / "disk0/checkpoint-2")
    job = private_job(tmp_path, "120")
    assert not any(job.run())
    assert [event["resumed"] for event in job.events("resumed")] == [["1 a"]] * 6
    assert "checkpoint-2: no node has 2 of its ZeRO shards" in capfd.readouterr().err
    assert manifest.read(tmp_path / "disk2/checkpoint-1").unlisted == 2


@pytest.mark.parametrize("unowned", [0, 64], ids=["whole mount", "by name"])
def test_nodes_that_do_not_list_a_lagging_disk_flush_their_files(tmp_path, monkeypatch, unowned):
    def flush(path):
        job.note(flushed=str(path))

    monkeypatch.setattr(spread, "FEW", 1)
    monkeypatch.setattr(spread, "_MOST_UNOWNED", unowned)
    monkeypatch.setattr(disk, "flush", flush)
    monkeypatch.setattr(disk, "flush_mount", lambda folder: flush(folder / "everything"))
    with disks("lagging", tmp_path) as (views, real):
        job = LightJob(views, SITES["lagging"], tmp_path / "log", steps=(1,))
        assert not any(job.run())
    paths = [event["flushed"] for event in job.events("flushed")]
    second = {path.partition("checkpoint-1/")[2] for path in paths if "/view1/" in path}
    others = COMMON if unowned else ["everything"]
    assert second == {"", "zero", *own_files(2), *own_files(3), *others}
    assert len(manifest.read(real[0] / "checkpoint-1").files) == 11
