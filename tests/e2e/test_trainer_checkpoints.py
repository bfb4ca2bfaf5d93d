"""Real Trainer runs, each resumed to the weights of a run that was never stopped."""

import os
from string import Template

import pytest
import torch
from harness import by_hand
from runs import Runs
from safetensors.torch import load_file

from launch_safe.checkpoint import manifest

JOB = "srun -N2 launch-safe"
UNGUARDED = f"{JOB} --no-guard checkpoint,resume,save_on_each_node"


def listing(folder):
    return sorted(os.listdir(folder))


def same_tensors(one, other):
    one, other = load_file(one), load_file(other)
    return one.keys() == other.keys() and all(
        t.numel() and t.equal(other[k]) for k, t in one.items()
    )


@pytest.mark.parametrize("stack", ["current", pytest.param("old", marks=pytest.mark.matrix)])
def test_kill_in_mid_save_then_every_way_to_resume(site, old_stack, stack):
    if stack == "old":
        site.use(old_stack)
    killed = {"out": "out", "resume": "last", "save_total_limit": 1}
    Runs(site, JOB, "trainer", "fails", a={**killed, "fault": [0, 4, "kill"]})
    assert [name for name in listing(site.folder / "out") if name[0] != "_"] == ["checkpoint-2"]
    site.run("for n in true one named cut; do cp -r out $n; done; rm named/*/launch-safe.json")
    runs = Runs(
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
    weights = runs.agreed("unbroken", "weights")
    for name in ("same_command", "true", "one_rank_looks", "named_without_manifest"):
        assert runs.outcome(name) == (2, weights)
    assert listing(site.folder / "out") == ["checkpoint-6"]

    assert runs.outcome("cut") == (4, weights)
    assert len(runs.result.lines("passing over true/checkpoint-6: optimizer.pt has 100 bytes")) == 1
    assert list(site.folder.glob("true/_broken-checkpoint-6-*"))
    assert "none is usable" in runs.agreed("none_usable", "error")

    # `on_save` sees the new checkpoint on a lagging disk, and the old one not yet rotated.
    assert runs.of_ranks("unbroken", "seen")[1][-1] == [f"checkpoint-{n}" for n in (2, 4, 6)]
    assert "from-callback.txt" in manifest.read(site.lagging / "out/checkpoint-6").files

    assert runs.of_ranks("stamped", "output_dir") == ["stamp-0", "stamp-1"]
    assert runs.result.lines("named another output folder")
    assert not list(site.folder.glob("stamp-1/*"))

    assert runs.agreed("best", "best") == "best/checkpoint-2"
    assert listing(site.folder / "best") == ["checkpoint-2"]
    assert (
        '"best/checkpoint-2"' in (site.folder / "best/checkpoint-2/trainer_state.json").read_text()
    )


def test_one_ranks_error_is_every_ranks_error(site):
    run = {"out": "out", "fault": [1, 4, "raise"], "save_total_limit": 1}
    runs = Runs(
        site, f"CATCH=1 {JOB}", "trainer", failing=run, goes_on={"out": "out", "resume": True}
    )
    assert "rank 1 (n2) got OSError: [Errno 5]" in runs.agreed("failing", "error")
    assert len(runs.result.lines("launch-safe: error:")) == 1
    assert runs.agreed("goes_on", "from") == 2
    assert not list(site.folder.glob("out/_*"))


@pytest.mark.matrix
def test_without_the_guards_the_same_kill_loses_the_job(site):
    run = {"out": "out", "resume": "last"}
    Runs(site, "launch-safe --no-guard all", "trainer", "fails", a={**run, "fault": [0, 4, "kill"]})
    assert "checkpoint-4" in listing(site.folder / "out")
    again = Runs(site, "launch-safe --no-guard all", "trainer", "fails", a=run).result
    assert again.lines("No such file or directory: 'out/checkpoint-4/trainer_state.json'")


def test_private_disks(site):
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
    weights = runs.agreed("on", "weights")
    assert runs.outcome("on_resumed") == runs.outcome("first_replaced") == (6, weights)
    assert runs.outcome("off_resumed") == (4, weights)
    assert same_tensors(
        *(site.private(n) / "off/checkpoint-2/model.safetensors" for n in ("n1", "n2"))
    )
    assert same_tensors(*(site.private(n) / "final/model.safetensors" for n in ("n1", "n2")))
    assert runs.outcome("replaced") == (2, weights)
    assert runs.outcome("jit_resumed") == (3, weights)
    assert runs.outcome("lora_resumed") == (4, runs.agreed("lora", "weights"))
    assert runs.result.lines("n2 fetches")
    assert len(runs.result.lines("only/checkpoint-6 has no optimizer state")) == 1
    assert runs.agreed("best", "weights") != weights
    assert same_tensors(
        *(site.private(n) / "best/checkpoint-2/model.safetensors" for n in ("n1", "n2"))
    )
    assert (
        "checksums match"
        in site.run("launch-safe checkpoints --verify $PRIVATE/on", host="n2").text
    )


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
    done = Runs(site, JOB, "trainer", **runs)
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
    unguarded = Runs(
        site,
        "srun -N3 launch-safe --no-guard all",
        "trainer",
        "fails",
        a={**run, "out": "b", "max_steps": 500},
    )
    assert "FileNotFoundError" in unguarded.result.text


def test_hub_search_trl_and_final_model(local):
    local.run("launch-safe $S/features.py", code=137)
    (record,) = local.records()
    uploads = record["uploads"]
    assert (
        uploads["checkpoint-4/optimizer.pt"]
        == (local.folder / "pushed/checkpoint-4/optimizer.pt").stat().st_size
    )
    assert "model.safetensors" in uploads
    assert not [name for name in uploads if "_launch-safe" in name]
    for folder in ("search/run-0", "search/run-1", "sft"):
        assert [path.name for path in local.folder.glob(f"{folder}/checkpoint-*")] == [
            "checkpoint-4"
        ]
        assert manifest.read(local.folder / folder / "checkpoint-4")
    assert (local.folder / "final/model.safetensors").stat().st_size == record["final"]


def test_full_disk_and_second_job(site):
    site.change(
        "n1", "mkdir $PRIVATE; mount -t tmpfs -o size=170k tmpfs $PRIVATE", "umount $PRIVATE"
    )
    site.start("exec python $S/claimant.py", host="n2")
    runs = Runs(
        site,
        "CATCH=1 srun -w n1 launch-safe",
        "trainer",
        full={"out": "$PRIVATE"},
        second={"out": "."},
    )
    assert "The disk is full" in runs.agreed("full", "error")
    rows = site.run("launch-safe checkpoints --json $PRIVATE", host="n1").json()["checkpoints"]
    assert {row["state"] for row in rows} == {"whole"}
    assert "another job is saving into" in runs.agreed("second", "error")
    assert not list(site.folder.glob("checkpoint-*"))
