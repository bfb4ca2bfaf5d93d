"""A full server refuses a write only when the file is closed, which some writers never check."""

import io
import os
import zipfile
from dataclasses import replace

import light
from harness import until
from jobs import light_job, on_server, resumed, run
from light import COMMON, own_files
from sandbox import on

ROOM, SIZE = 4096, 30_000


def write_without_checking_close(path, text):
    """Returns the error of `close`, which C++'s streams and Rust's files drop."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("text", text)
        archive.writestr("padding", os.urandom(SIZE))
    path.parent.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    assert os.write(descriptor, content.getvalue()) == content.tell()
    try:
        os.close(descriptor)
    except OSError as error:
        return error.strerror


@on("sshfs", "nfs3", "nfs4", "nfs4-cached")
def test_a_save_with_a_write_that_fails_at_close_is_not_committed(fs):
    job, write = run(light_job(fs, steps=(1,))), light.write
    others = len(COMMON) + job.size * len(own_files(0)) - 1
    for rank in (0, job.size - 1):  # On the node that commits, and on the other.

        def write_one_while_full(path, text, padding, rank=rank):
            if not str(path).endswith(own_files(rank)[-1]):
                write(path, text, padding)
                return job.note(wrote=path.name)
            until(lambda: len(job.events("wrote")) == others)
            fs.leave_room(ROOM)
            job.note(at_close=write_without_checking_close(path, text))
            fs.leave_room(10_000_000)

        light.write = write_one_while_full
        codes = replace(job, steps=(2,)).run(timeout=120)
        light.write = write
        (event,) = job.events("at_close")
        assert event["at_close"], "the server took the file"
        assert on_server(fs, job) == {"checkpoint-1": {"1 a"}}, on_server(fs, job)
        assert all(codes), f"rank {rank}'s file was cut, and the ranks exited with {codes}"
    assert resumed(job, steps=(2,)) == "1 a"
    assert on_server(fs, job) == {"checkpoint-2": {"2 a"}}, on_server(fs, job)
