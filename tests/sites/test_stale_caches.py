"""A node whose cache is out of date asks the server, and does not wait for the cache to expire."""

import contextlib
import os
import signal
import socket
import time
from dataclasses import replace

import light
from harness import until
from jobs import light_job, on_server, resumed, run
from sandbox import fork, on, succeeds

from launch_safe.checkpoint import dir_lock, layouts, staging, validate
from launch_safe.protocol.checkpoint import State, Validation
from launch_safe.util.fs import LONGEST_LAG, refresh

LIMIT = 5.0


def time_saves_and_resumes(job):
    staged, newest = light.Save.staged, light.Resume.newest

    @contextlib.contextmanager
    def timed():
        start = time.monotonic()
        yield
        job.note(seconds=time.monotonic() - start)

    @contextlib.contextmanager
    def timed_save(*args, **kwargs):
        with timed(), staged(*args, **kwargs) as folder:
            yield folder

    light.Save.staged, light.Resume.newest = timed_save, timed()(newest)


def longest(job):
    return max(event["seconds"] for event in job.events("seconds"))


def look_around(folder):
    """As scripts do. It fills this node's caches of names, listings and sizes."""
    for step in range(1, 5):
        os.path.exists(folder / f"checkpoint-{step}")
    for path in folder.rglob("*"):
        path.stat()


@on("nfs3-cached", "nfs4-cached", "sshfs", "gluster", "s3fs", quick="nfs4-cached")
def test_saves_and_resumes_wait_out_no_cache(fs):
    job = light_job(fs, "runs/today/out", steps=(1, 2))
    time_saves_and_resumes(job)
    # Nodes that share one client have no stale cache. Their time shows how busy the machine is.
    baseline = longest(run(replace(job, folders=[fs.mount() / "baseline"] * 2)))
    limit = max(LIMIT, 3 * baseline)

    def check(what):
        print(f"{what}: {longest(job):.1f} s, against {baseline:.1f} s with one client")
        assert longest(job) < limit
        for folder in job.folders:
            look_around(folder)

    assert not any(folder.exists() for folder in job.folders)
    run(job)
    check("two saves into a folder that each node had found missing")

    assert resumed(job, steps=(2,), tag="b", folders=job.folders[::-1], padding=100) == "2 a"
    check("a step saved again with other sizes, by the other node")

    finding = validate.validate_folder(job.folders[0] / "checkpoint-2", layouts.TRAINER)
    assert finding == Validation(State.WHOLE), finding
    assert resumed(job, steps=(3,), tag="c") == "2 b"
    check("a resume on a node that knew the files which were replaced")
    assert on_server(fs, job) == {"checkpoint-3": {"3 c"}}, on_server(fs, job)


@on("nfs3-cached", "nfs4-cached")
def test_a_lock_file_shows_within_seconds_whether_its_job_on_another_host_lives(fs):
    job, commit = light_job(fs, steps=(1,), stop=(0, None, range(4))), staging.Staging.commit
    staging.Staging.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    assert job.run()[0] == -signal.SIGKILL
    staging.Staging.commit = commit

    socket.sethostname("another")
    time_saves_and_resumes(job)
    assert resumed(job, folders=job.folders[::-1]) == "1 a"
    assert longest(job) < LONGEST_LAG / 2, f"the resume took {longest(job):.0f} s"

    def hold():
        fs.enter(0)
        dir_lock.acquire(job.folders[0], "live")
        (fs.scratch / "held").touch()
        until((fs.scratch / "seen").exists)

    holder = fork(hold)
    until((fs.scratch / "held").exists)
    refresh(job.folders[1])
    look_around(job.folders[1])
    assert dir_lock.alive([job.folders[1]])
    (fs.scratch / "seen").touch()
    assert succeeds(holder)
