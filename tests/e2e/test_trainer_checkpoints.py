"""Real Trainer runs, each resumed to the weights of a run that was never stopped."""

import json
import os
from string import Template

import pytest
import torch
from harness import by_hand, in_matrix, shared_job, stack
from runs import Runs, manifest
from safetensors.torch import load_file

JOB = "srun -N2 launch-safe"
UNGUARDED = f"{JOB} --no-guard checkpoint,resume,save_on_each_node"


def listing(folder):
    return sorted(os.listdir(folder))


def same_tensors(one, other):
    one, other = load_file(one), load_file(other)
    return one.keys() == other.keys() and all(
        t.numel() and t.equal(other[k]) for k, t in one.items()
    )


@shared_job(params=[None, in_matrix("4.36")])
def shared(site, version):
    """On shared disks: a job that is killed in its second save, and then one with many runs."""
    if version:
        site.use(stack(version))
    killed = {"out": "out", "resume": "last", "save_total_limit": 1}
    Runs(site, JOB, "trainer", "fails", a={**killed, "fault": [0, 4, "kill"]})
    site.run(
        "for n in killed true one named cut; do cp -r out $n; done; rm named/*/launch-safe.json"
    )
    return Runs(
        site,
        f"CATCH=1 {JOB}",
        "trainer",
        unbroken={"out": "$LAGGING/out", "save_total_limit": 2},
        same_command=killed,
        true={"out": "true", "resume": True},
        one_rank_looks={"out": "one", "resume": "last-on-0"},
        named_without_manifest={"out": "named", "resume": "named/checkpoint-2"},
        cut={"out": "true", "resume": "last", "before": ["n1", "cut", "checkpoint-6/optimizer.pt"]},
        none_usable={
            "out": "cut",
            "resume": True,
            "before": ["n1", "cut", "checkpoint-2/optimizer.pt"],
        },
        stamped={"out": "stamp-{rank}"},
        best={"out": "best", "best": 2, "save_total_limit": 1},
    )


def test_a_kill_in_a_save_leaves_only_the_checkpoint_before(shared):
    left = listing(shared.site.folder / "killed")
    assert [name for name in left if name[0] != "_"] == ["checkpoint-2"]


@pytest.mark.parametrize(
    "way", ["same_command", "true", "one_rank_looks", "named_without_manifest"]
)
def test_each_way_to_resume_is_exact(shared, way):
    assert shared.outcome(way) == (2, shared.agreed("unbroken", "weights"))


def test_the_resumed_run_removes_what_the_kill_left(shared):
    assert listing(shared.site.folder / "out") == ["checkpoint-6"]


def test_a_truncated_checkpoint_is_skipped_and_moved_aside(shared):
    assert shared.outcome("cut") == (4, shared.agreed("unbroken", "weights"))
    assert len(shared.result.lines("skipping true/checkpoint-6: optimizer.pt has 100 bytes")) == 1
    assert list(shared.site.folder.glob("true/_broken-checkpoint-6-*"))


def test_a_resume_with_no_usable_checkpoint_is_an_error(shared):
    assert "none is usable" in shared.agreed("none_usable", "error")


def test_on_save_sees_the_new_checkpoint_and_the_old_ones_on_a_lagging_disk(shared):
    assert shared.of_ranks("unbroken", "seen")[1][-1] == [f"checkpoint-{n}" for n in (2, 4, 6)]


def test_a_file_that_a_callback_adds_is_in_the_manifest(shared):
    assert "from-callback.txt" in manifest(shared.site.lagging / "out/checkpoint-6")["files"]


def test_ranks_that_name_different_output_folders_save_into_rank_0s(shared):
    assert shared.of_ranks("stamped", "output_dir") == ["stamp-0", "stamp-1"]
    assert shared.result.lines("named another output folder")
    assert not list(shared.site.folder.glob("stamp-1/*"))


def test_the_best_checkpoint_is_kept_under_its_final_name(shared):
    best = shared.site.folder / "best"
    assert shared.agreed("best", "best") == "best/checkpoint-2"
    assert listing(best) == ["checkpoint-2"]
    assert '"best/checkpoint-2"' in (best / "checkpoint-2/trainer_state.json").read_text()


@shared_job
def failed_save(site):
    run = {"out": "out", "fault": [1, 4, "raise"], "save_total_limit": 1}
    return Runs(
        site, f"CATCH=1 {JOB}", "trainer", failing=run, goes_on={"out": "out", "resume": True}
    )


def test_one_ranks_error_is_raised_on_every_rank_and_printed_once(failed_save):
    assert "rank 1 (n2) got OSError: [Errno 5]" in failed_save.agreed("failing", "error")
    assert len(failed_save.result.lines("launch-safe: error:")) == 1


def test_the_script_can_resume_after_a_failed_save(failed_save):
    assert failed_save.agreed("goes_on", "from") == 2
    assert not list(failed_save.site.folder.glob("out/_*"))


@pytest.mark.matrix
def test_without_the_guards_the_same_kill_loses_the_job(site):
    run = {"out": "out", "resume": "last"}
    Runs(site, "launch-safe --no-guard all", "trainer", "fails", a={**run, "fault": [0, 4, "kill"]})
    assert "checkpoint-4" in listing(site.folder / "out")
    again = Runs(site, "launch-safe --no-guard all", "trainer", "fails", a=run).result
    assert again.lines("No such file or directory: 'out/checkpoint-4/trainer_state.json'")


@shared_job
def private_disks(site):
    def private(name, **more):
        return {"out": f"$PRIVATE/{name}", **more}

    remove = ["n2", "remove", ""]
    runs = Runs(
        site,
        f"{JOB} --checksums",
        "trainer",
        on=private("on", final=True),
        on_resumed=private(
            "on", resume="last", before=["n1", "remove", "checkpoint-6"], max_steps=6
        ),
        replaced=private("on", resume=f"{site.env['PRIVATE']}/on/checkpoint-2", before=remove),
        first_replaced=private("on", resume="last", before=["n1", "remove", ""]),
        off=private("off", flag="false"),
        off_resumed=private("off", flag="false", resume=f"{site.env['PRIVATE']}/off/checkpoint-4"),
        best=private("best", best=2),
        lora=private("lora", lora=True),
        lora_resumed=private(
            "lora", lora=True, resume=f"{site.env['PRIVATE']}/lora/checkpoint-4", before=remove
        ),
        only_model=private("only", save_only_model=True),
        only_model_resumed=private("only", resume=True),
        jit=private("jit", enable_jit_checkpoint=True, jit=[1, 2], best=2, save_total_limit=1),
        jit_resumed=private("jit", resume=True),
    )
    site.run("launch-safe checkpoints --verify $PRIVATE/on >verified", host="n2")
    return runs


@pytest.mark.parametrize(
    ("run", "step", "unbroken"),
    [
        pytest.param("on_resumed", 6, "on", id="n1 has lost the last checkpoint"),
        pytest.param("first_replaced", 6, "on", id="n1 has lost all"),
        pytest.param("replaced", 2, "on", id="n2 has lost all"),
        pytest.param("off_resumed", 4, "on", id="save_on_each_node is false"),
        pytest.param("jit_resumed", 3, "on", id="a just-in-time checkpoint"),
        pytest.param("lora_resumed", 4, "lora", id="LoRA"),
    ],
)
def test_resume_from_private_disks_is_exact(private_disks, run, step, unbroken):
    assert private_disks.outcome(run) == (step, private_disks.agreed(unbroken, "weights"))


@pytest.mark.parametrize("folder", ["off/checkpoint-2", "best/checkpoint-2", "final"])
def test_both_nodes_have_the_same_model(private_disks, folder):
    disks = map(private_disks.site.private, ("n1", "n2"))
    assert same_tensors(*(disk / folder / "model.safetensors" for disk in disks))


def test_a_node_that_fetches_files_is_named(private_disks):
    assert private_disks.result.lines("n2 fetches")


def test_a_resume_without_optimizer_state_warns_once(private_disks):
    assert len(private_disks.result.lines("only/checkpoint-6 has no optimizer state")) == 1


def test_all_nodes_load_the_best_model_at_the_end(private_disks):
    assert private_disks.agreed("best", "weights") != private_disks.agreed("on", "weights")


def test_checksums_match_on_the_second_node(private_disks):
    assert "checksums match" in (private_disks.site.folder / "verified").read_text()


@pytest.mark.matrix
def test_flag_off_on_partly_shared_disks_and_other_launchers(site):
    site.share_between("n2", "n3")
    first = Runs(site, "srun -N3 launch-safe", "trainer", a={"out": "$PRIVATE"})
    folders = site.private("n1") / "checkpoint-4", site.folder / "partly-shared/checkpoint-4"
    assert listing(folders[1]) == [name for name in listing(folders[0]) if "callback" not in name]
    assert same_tensors(*(folder / "model.safetensors" for folder in folders))
    optimizers = [torch.load(folder / "optimizer.pt")["state"][0]["exp_avg"] for folder in folders]
    assert optimizers[0].equal(optimizers[1])

    resume = {"out": "again", "resume": f"{site.env['PRIVATE']}/checkpoint-4"}
    site.write("stock", "#!/bin/bash\n" + by_hand(3, nodes=3) + '"$@"\' - "$@"').chmod(0o755)
    assert Runs(site, "./stock", "trainer", a=resume).outcome("a") == (
        4,
        first.agreed("a", "weights"),
    )
    fewer = Runs(site, "srun -w n3 launch-safe", "trainer", a=resume)
    assert fewer.result.lines("saved by 3 ranks and is resumed on 1")


@pytest.mark.matrix
def test_without_the_guards_private_disks_end_on_different_models(site):
    runs = Runs(site, UNGUARDED, "trainer", best={"out": "$PRIVATE", "best": 2})
    assert len(set(runs.of_ranks("best", "weights"))) == 2


@pytest.mark.xdist_group("deepspeed")
@pytest.mark.matrix
def test_zero_on_private_disks(site):
    runs = {}
    for stage in (2, 3):
        run = {"out": f"$PRIVATE/{stage}", "zero": stage, "save_on_each_node": stage == 3}
        runs[f"zero{stage}"] = run
        runs[f"resumed{stage}"] = {
            **run,
            "resume": True,
            "before": ["n2", "remove", "checkpoint-6"],
        }
    runs["best"] = {"out": "$PRIVATE/best", "zero": 1, "best": 2}
    done = Runs(site, f"{JOB} --shard-copies 0", "trainer", **runs)
    for stage in (2, 3):
        assert done.outcome(f"resumed{stage}") == (4, done.agreed(f"zero{stage}", "weights"))
        first, second = (site.private(node) / f"{stage}/checkpoint-4" for node in ("n1", "n2"))
        assert same_tensors(first / "model.safetensors", second / "model.safetensors")
        assert (second / "latest").read_text() == "global_step4"
        assert len(list(second.glob("*/*optim_states.pt"))) == 1
    assert done.result.lines("zero_pp_rank_1_mp_rank_00_optim_states.pt is lost")
    assert done.agreed("best", "best").endswith("checkpoint-2")

    # Put together, the folder is DeepSpeed's own.
    site.run(
        f"mkdir whole; cp -r {site.private('n1')}/2/checkpoint-4/. {site.private('n2')}/2/checkpoint-4/. whole"
    )
    site.run("python whole/zero_to_fp32.py whole fp32 --safe_serialization")
    name = "transformer.h.0.attn.c_attn.weight"
    assert load_file(site.folder / "fp32/model.safetensors")[name].equal(
        load_file(site.folder / "whole/model.safetensors")[name]
    )


@pytest.mark.matrix
@pytest.mark.parametrize("zero", [None, 2])
def test_the_rules_for_many_nodes_resume_exactly(site, zero):
    job = "FEW=1 srun -N3 launch-safe"
    runs = {disk: {"out": f"${disk}/out", "zero": zero} for disk in ("PRIVATE", "LAGGING")}
    first = Runs(site, job, "trainer", **runs)
    assert len(list(site.private("n3").glob("out/checkpoint-4/rng_state_*"))) == 1
    second, third = site.private("n2") / "out", site.private("n3") / "out"
    spare = second.rename(second.with_name("spare"))
    third.rename(second)
    spare.rename(third)
    for run in runs.values():
        run["resume"] = Template(run["out"]).substitute(site.env) + "/checkpoint-4"
    again = Runs(site, job, "trainer", **runs)
    assert not again.result.lines("launch-safe: warning")
    for disk in runs:
        assert again.outcome(disk) == (4, first.agreed(disk, "weights"))


@pytest.mark.matrix
def test_transformers_4_38_on_three_nodes(site, stack_4_38):
    site.use(stack_4_38)
    run = {"out": "out", "save_steps": 1, "max_steps": 12}
    Runs(site, "srun -N3 launch-safe", "trainer", a=run)
    rows = site.run("launch-safe checkpoints --json out").json()["checkpoints"]
    assert [row["state"] for row in rows] == ["whole"] * 12
    assert all(len(list(site.folder.glob(f"{row['path']}/rng_state_*"))) == 3 for row in rows)


@pytest.mark.matrix
def test_without_the_guards_transformers_4_38_fails_on_three_nodes(site, stack_4_38):
    site.use(stack_4_38)
    unguarded = Runs(
        site,
        "srun -N3 launch-safe --no-guard all",
        "trainer",
        "fails",
        a={"out": "out", "save_steps": 1, "max_steps": 500},
    )
    assert "FileNotFoundError" in unguarded.result.text


@shared_job
def features(local):
    local.run("launch-safe $S/features.py", code=137)
    (record,) = local.records()
    return local.folder, record


def test_only_whole_checkpoints_are_pushed_to_the_hub(features):
    folder, record = features
    uploads, optimizer = record["uploads"], "checkpoint-4/optimizer.pt"
    assert uploads[optimizer] == (folder / "pushed" / optimizer).stat().st_size
    assert "model.safetensors" in uploads
    assert not [name for name in uploads if "_launch-safe" in name]


@pytest.mark.parametrize("out", ["search/run-0", "search/run-1", "sft"])
def test_a_hyperparameter_search_and_trl_commit_and_rotate(features, out):
    folder, _ = features
    assert [path.name for path in folder.glob(f"{out}/checkpoint-*")] == ["checkpoint-4"]
    assert manifest(folder / out / "checkpoint-4")["step"] == 4


def test_a_kill_in_save_model_keeps_the_earlier_model(features):
    folder, record = features
    assert (folder / "final/model.safetensors").stat().st_size == record["final"]


@shared_job
def refused(site):
    """One run fills its disk, and one saves into the folder of a job that is running."""
    mount = "mkdir $PRIVATE; mount -t tmpfs -o size=260k tmpfs $PRIVATE"
    site.change("n1", mount, "umount $PRIVATE")
    site.start("exec python $S/claimant.py", host="n2")
    job = "CATCH=1 srun -w n1 launch-safe"
    runs = Runs(site, job, "trainer", full={"out": "$PRIVATE"}, second={"out": "."})
    site.run("launch-safe checkpoints --json $PRIVATE >listing.json", host="n1")
    return runs


def test_a_full_disk_is_named_and_tears_no_checkpoint(refused):
    assert "The disk is full" in refused.agreed("full", "error")
    rows = json.loads((refused.site.folder / "listing.json").read_text())["checkpoints"]
    assert {row["state"] for row in rows} == {"whole"}


def test_a_second_job_cannot_save_into_the_same_folder(refused):
    assert "another job is saving into" in refused.agreed("second", "error")
    assert not list(refused.site.folder.glob("checkpoint-*"))
