"""The check after a load names each part that is lost, and raises no false alarm."""

import json
from types import SimpleNamespace

import pytest
from harness import in_matrix, shared_job
from resumes import launch

LAUNCH = "launch-safe --preload --num_processes 2"
BASE = {"max_steps": 3, "save_steps": 2, "collator": "torch"}


def resume(source="saved", **more):
    return {**BASE, "resume": f"{source}/checkpoint-2", **more}


# What is wrong, the warning that it gets, and the part that is then not verified.
FAULTS = {
    "weights": (
        resume(breaks="weights"),
        "1 trainable weight (transformer.ln_f.weight)",
        "weights",
    ),
    "optimizer": (resume(breaks="optimizer"), "the optimizer's state for 16 weights", "optimizer"),
    "moments": (resume(breaks="moments"), "the optimizer's state for", "optimizer"),
    "schedule": (resume(breaks="schedule"), "step is 0, not 2", "schedule"),
    "random": (resume(breaks="random"), "the random state of python", "random state"),
    "rows": (resume(breaks="rows"), "the dataset has other rows (digest", "data position"),
    "length": (resume(rows=30), "has 30 rows in place of 22", "data position"),
    "batches": (resume(collator="clock"), "batch 3 of the epoch is not the one", "data position"),
    "frozen": (resume("adapter", lora=True, breaks="frozen"), "1 frozen weight", "weights"),
    "settings": (resume(learning_rate=0.5), "learning_rate was 0.01 and is 0.5", None),
}
HARMLESS = {
    "cast": resume(breaks="cast"),
    "quantized": resume("adapter", lora=True, breaks="quantized"),
    "prunes": resume(breaks="prunes"),
}


@shared_job
def job(site):
    result = launch(
        site,
        LAUNCH,
        script="breakages",
        saved=BASE,
        adapter={**BASE, "lora": True},
        **{name: settings for name, (settings, *_) in FAULTS.items()},
        **HARMLESS,
        draws={**BASE, "breaks": "draws"},
        shuffle={**BASE, "breaks": "shuffle"},
        shard={**BASE, "breaks": "shard"},
        stream={**BASE, "data": "stream", "max_steps": 5},
        dry=resume(
            "stream",
            data="stream",
            rows=0,
            max_steps=5,
            accelerator_config={"dispatch_batches": False},
        ),
        damaged=resume(breaks="damaged"),
        unrecorded=resume(breaks="unrecorded"),
    )
    return SimpleNamespace(
        said=result.said,
        warnings=lambda name: [line for line in result.said(name) if line.startswith("warning")],
        verified=lambda name: "".join(x for x in result.said(name) if x.startswith("verified")),
        report_text=site.run("launch-safe report").text,
        report=json.loads(site.run("launch-safe report --json").text)["runs"][0]["attempts"][0],
    )


@pytest.mark.parametrize("name", FAULTS)
def test_a_resume_that_the_script_chose_warns_of_what_differs(job, name):
    (warning,) = job.warnings(name)
    assert FAULTS[name][1] in warning


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name][2]])
def test_a_part_that_differs_is_not_called_verified(job, name):
    verified = job.verified(name).partition(";")[0]
    assert verified and f"the {FAULTS[name][2]}" not in verified


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(job, name):
    assert not job.warnings(name)
    assert "the weights, the optimizer, the schedule" in job.verified(name)


def test_a_checkpoint_without_the_added_files_resumes_unverified(job):
    (warning,) = job.warnings("unrecorded")
    assert "has been removed" in warning and not job.verified("unrecorded")


def test_damaged_added_files_are_named_and_left_aside(job):
    assert any("fingerprint.json is not used" in line for line in job.warnings("damaged"))


def test_a_callback_that_draws_after_the_save_gets_a_warning(job):
    (warning,) = job.warnings("draws")
    assert "draws random numbers in on_save" in warning


def test_ranks_with_different_datasets_get_a_warning_with_the_likely_cause(job):
    (warning,) = job.warnings("shuffle")
    assert "rank 0 and rank 1 have different training datasets" in warning and "seed" in warning


def test_data_that_the_script_shards_by_rank_get_no_warning(job):
    assert not job.warnings("shard")


def test_report_shows_what_the_last_resume_has_verified(job):
    assert "attempt 0 verified the weights, the optimizer, the schedule" in job.report_text
    assert job.report["differs"] == ["the data position"]


def test_a_training_that_ends_short_is_not_reported_as_finished(job):
    assert "the training has ended at step 2 of 5" in job.warnings("dry")[-1]
    assert job.report["ending"] == "ended short, at step 2 of 5"


@shared_job(params=list(map(in_matrix, ("zero2", "zero3", "fsdp1", "fsdp2"))))
def sharded(site, engine):
    broken = {name: resume(engine=engine, breaks=name) for name in ("weights", "moments")}
    return launch(site, LAUNCH, script="breakages", saved={**BASE, "engine": engine}, **broken)


def test_a_shard_with_other_weights_is_named(sharded):
    assert "1 trainable weight (transformer.ln_f.weight)" in sharded.said("weights")[0]


def test_a_shard_with_other_moments_is_named(sharded):
    assert "has not brought back the optimizer's state for" in sharded.said("moments")[0]


CRASHING = {**BASE, "max_steps": 4, "faults": [["crash", 3]], "breaks": "moments"}


def test_lost_state_ends_a_job_that_launch_safe_resumes(site):
    command = "launch-safe --preload --num_processes 1 --max_restarts 1"
    result = launch(site, command, 1, "breakages", a=CRASHING)
    assert result.lines(
        "error: cannot resume from a/checkpoint-2: the load has not brought back the optimizer's state"
    )
    assert not list(site.folder.glob("a.result-*"))


@pytest.mark.matrix
def test_without_the_guard_that_job_goes_on_in_silence(site):
    command = "launch-safe --preload --num_processes 1 --max_restarts 1 --no-guard verify"
    assert not launch(site, command, 0, "breakages", a=CRASHING).lines("launch-safe: warning")


@pytest.mark.matrix
def test_a_job_that_launch_safe_resumes_fails_if_other_data_end_it_short(site):
    stream = {"data": "stream", "max_steps": 5, "accelerator_config": {"dispatch_batches": False}}
    launch(site, LAUNCH, first={**stream, "out": "out", "until": 2})
    result = launch(site, f"{LAUNCH} --resume", 1, second={**stream, "out": "out", "rows": 0})
    assert result.lines("error: the training has ended at step 2 of 5")
