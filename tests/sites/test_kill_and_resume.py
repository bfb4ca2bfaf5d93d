"""A job is killed in mid-save on a real file system, and the next one goes on from a whole save."""

import os
from dataclasses import replace

from jobs import Nodes, light_job, on_server, resumed, run
from sandbox import on

from launch_safe.checkpoint import layouts, validate
from launch_safe.protocol.checkpoint import State

POINTS = 6


def saves_again_and_goes_on(fs, name):
    """After a job that committed step 1, one that saves step 1 again and then step 2."""
    return replace(run(light_job(fs, name, steps=(1,))), steps=(1, 2), tag="b")


def check_successor(fs, job, renames_file_by_file=False):
    committed = max(["1 a", *(event["committed"] for event in job.events("committed"))])
    text = resumed(job, steps=(3,), tag="c")
    assert text >= committed, f"{committed} was committed, and the job resumed from {text}"
    found = on_server(fs, job)
    assert found.pop("checkpoint-3") == {"3 c"}
    if found and renames_file_by_file and text == "2 b":
        # Half of the one that was being rotated away may stay. It must not pass for a checkpoint.
        assert (
            validate.validate_folder(job.folders[0] / "checkpoint-1", layouts.TRAINER).state
            == State.TORN
        )
        del found["checkpoint-1"]
    assert not found, found
    return text


@on("nfs3", "nfs4", "sshfs", "gluster", "s3fs")
def test_light_ranks_killed_in_a_save(fs):
    unbroken = run(saves_again_and_goes_on(fs, "unbroken"))
    (calls,) = (event["calls"] for event in unbroken.events("calls") if event["rank"] == 0)
    outcomes = set()
    for number in range(1, POINTS + 1):
        victims = range(unbroken.size) if number % 2 else [0]
        stop = (0, calls * number // (POINTS + 1), victims)
        print("stopping", stop)
        job = replace(saves_again_and_goes_on(fs, f"out{number}"), stop=stop)
        assert job.run(timeout=120)[0] == -9
        # The nodes change places, so one recovers what the other wrote.
        outcomes.add(check_successor(fs, replace(job, folders=job.folders[::-1])))
    assert outcomes >= {"1 a", "1 b"}, f"the kills did not span a commit: {outcomes}"


@on("s3fs")
def test_node_lost_while_s3fs_renames_a_folder_file_by_file(fs):
    """s3fs copies each object and deletes the original. Its node dies before one such deletion."""

    def lose_node_at(last, job):
        deleted = []

        def watch(data):
            if data.startswith(b"DELETE ") and b"/rng_state_2.pth" in data.split()[1]:
                deleted.append(data.split()[1].decode())
                if len(deleted) == last:
                    fs.kill_client(0)
                    return False
            return True

        fs.on_request = watch
        codes = job.run(timeout=120)
        del fs.on_request
        return codes, deleted

    # Each rename or removal of a checkpoint gets to that file once, half-way through.
    codes, moves = lose_node_at(None, saves_again_and_goes_on(fs, "unbroken"))
    assert not any(codes) and len(moves) >= 3, (codes, moves)
    for number, move in enumerate(moves, 1):
        print("losing the node at", move)
        job = saves_again_and_goes_on(fs, f"out{number}")
        assert len(lose_node_at(number, job)[1]) == number
        fs.views[:] = fs.mount(), fs.mount()
        check_successor(
            fs, replace(job, folders=fs.folders(f"out{number}")), renames_file_by_file=True
        )


@on("sshfs", "gluster", "s3fs")
def test_trainer_killed_in_a_save_ends_with_the_weights_of_an_unbroken_run(fs):
    job = {"out": "$MOUNT/out", "resume": "last", "save_total_limit": 1}
    with Nodes(fs) as nodes:
        nodes.train("fails", killed={**job, "fault": [0, 4, "kill"]})
        _, records = nodes.train(again=job, unbroken={"out": "local"})
    assert [record["again"]["from"] for record in records] == [2, 2]
    assert (
        len({record[name]["weights"] for record in records for name in ("again", "unbroken")}) == 1
    )
    assert os.listdir(fs.mount() / "out") == ["checkpoint-6"]
