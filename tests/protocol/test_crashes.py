"""A job of light ranks is killed at each point of a save, and at random times.

CI runs a sample that changes with each commit. `make crashes` runs every point, on every kind of disk.
"""

import os
import random
import shutil
import subprocess
from dataclasses import replace

import pytest
from disks import BINDFS, SITES, disks
from harness import ROOT, in_matrix
from light import COMMON, PER_NODE, LightJob, read
from light_background import BackgroundJob

from launch_safe.checkpoint import files, placement
from launch_safe.checkpoint.staging import Mode

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

POINTS = os.environ.get("CRASH_POINTS", "4")  # for each kind of disk; or "all"
COMMIT = subprocess.run(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"], capture_output=True)
SEED = os.environ.get("CRASH_SEED", COMMIT.stdout.decode().strip())


def torn_names(real_folders):
    """Judged by reading the files, not by the code under test."""
    torn = []
    for checkpoint in (path for folder in real_folders for path in folder.glob("checkpoint-*")):
        try:
            spares = ("rng_state_0.pth", "rng_state_3.pth") if placement.FEW > 1 else ()
            files = [checkpoint / name for name in (*COMMON, *spares)]
            files += [*checkpoint.glob("rng_state_*"), *checkpoint.glob("zero/*")]
            whole = len({read(path) for path in files}) == 1
        except Exception:
            whole = False
        if not whole:
            torn.append(checkpoint)
    return torn


class Trial:
    """A job that committed step 1, and one that saves 1 again and then 2."""

    def __init__(self, kind, root, views, real, mode, job=LightJob):
        self.kind, self.root, self.views, self.real, self.mode = kind, root, views, real, mode
        self.number, self.job = 0, job

    def start(self):
        self.number += 1
        folders = [view / f"out{self.number}" for view in self.views]
        first = self.job(folders, SITES[self.kind], self.root / "log", steps=(1,), mode=self.mode)
        if self.number == 1:
            assert not any(first.run())
        else:
            for folder in self.real:
                shutil.copytree(folder / "start", folder / f"out{self.number}")
        for folder in self.real if self.number == 1 else ():
            shutil.copytree(folder / "out1", folder / "start")
        return replace(first, steps=(1, 2), tag="b")

    def check(self, job, promised=()):
        """`promised`: saves that must have been committed, though no rank has seen that."""
        outs = [folder / f"out{self.number}" for folder in self.real]
        for torn in torn_names(outs):
            # A folder that is filled or emptied in place has a mark while it holds any file.
            assert self.kind == "no-rename" or self.mode == Mode.MERGE, f"{torn} is torn"
            held = {path.name for path in torn.rglob("*") if path.is_file()} - {files.MANIFEST}
            assert not held or files.INCOMPLETE in held, f"{torn} is torn, and not marked"
        if self.kind not in BINDFS and self.mode != Mode.MERGE:
            assert all(list(out.glob("checkpoint-*")) for out in outs), "a moment without one"
        committed = max(
            ["1 a", *promised, *(event["committed"] for event in job.events("committed"))]
        )

        successor = replace(job, steps=(3,), tag="c", stop=None)
        assert not any(successor.run())
        resumed = [event["resumed"] for event in successor.events("resumed")]
        assert len(resumed) == job.size
        (text,) = {text for texts in resumed for text in texts}
        assert text >= committed, "a committed step was lost"
        for out in outs:
            assert not [name for name in os.listdir(out) if name.startswith(files.OURS)]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, Mode.ASIDE) for kind in SITES if "large" not in kind),
        ("private", Mode.MERGE),
        pytest.param("large shared", Mode.ASIDE, marks=pytest.mark.matrix),
        pytest.param("large private", Mode.ASIDE, marks=pytest.mark.matrix),
        pytest.param("large private", Mode.MERGE, marks=pytest.mark.matrix),
    ],
)
@pytest.mark.timeout(3000)
def test_no_crash_tears_or_loses_a_checkpoint(tmp_path, kind, mode, record_property, monkeypatch):
    monkeypatch.setattr(placement, "FEW", 1 if "large" in kind else placement.FEW)
    print(f"CRASH_SEED={SEED}")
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


@pytest.mark.parametrize(
    "kind", ["private", *map(in_matrix, ("shared", "lagging", "mixed", "no-rename"))]
)
@pytest.mark.timeout(3000)
def test_no_crash_tears_or_loses_a_background_save(tmp_path, kind, record_property):
    """If only ranks die, what they have handed over is committed all the same."""
    print(f"CRASH_SEED={SEED}")
    chance = random.Random(f"{SEED} {kind} background")
    with disks(kind, tmp_path) as (views, real):
        trial = Trial(kind, tmp_path, views, real, Mode.ASIDE, BackgroundJob)
        unbroken = trial.start()
        assert not any(unbroken.run())
        counts = sorted((event["rank"], event["calls"]) for event in unbroken.events("calls"))
        points = [(member, call + 1) for member, calls in counts for call in range(calls)]
        if POINTS != "all":
            points = chance.sample(points, min(int(POINTS), len(points)))
        ranks = range(unbroken.size)
        for member, call in points:
            node = member // PER_NODE if member in ranks else member - len(ranks)
            with_launcher = [r for r in ranks if r // PER_NODE == node] + [unbroken.writer_of(node)]
            victims = chance.choice([[member], [*ranks], with_launcher])
            job = replace(trial.start(), stop=(member, call, victims))
            print("stopping", job.stop)
            codes = job.run()
            handed_over = [event["handed_over"] for event in job.events("handed_over")]
            trial.check(job, () if any(codes[len(ranks) :]) else handed_over)
    record_property("crashes", len(points))


def test_without_the_commit_a_crash_tears_one(tmp_path):
    with disks("shared", tmp_path) as (views, real):
        job = LightJob(views, SITES["shared"], tmp_path / "log", steps=(1,), guarded=False, limit=0)
        job.run()
        (calls,) = (event["calls"] for event in job.events("calls") if event["rank"] == 0)
        shutil.rmtree(real[0] / "checkpoint-1")
        replace(job, stop=(0, calls, range(job.size))).run()
        assert torn_names(real)
