"""A resume from each checkpoint of a training gives that training's batches, figures and weights."""

from types import SimpleNamespace

import pytest
from harness import in_matrix, shared_job, stack
from resumes import VERSIONS, Training, launch, resumes_of

LAUNCH = "launch-safe --preload --num_processes 2"
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}
SHORT = {"rows": 10, "max_steps": 5, "collator": "all"}  # three steps in an epoch
EVERYWHERE = {
    "epochs": {"collator": "all", "evaluates": True, "num_train_epochs": 2, "rows": 14}
    | {"gradient_accumulation_steps": 2},
    "stream": {**SHORT, "data": "stream"},
}
CURRENT = {
    "workers": {**SHORT, "data": "rows", "collator": "own", "evaluates": True, **PERSISTENT},
    "mlm": {**SHORT, "collator": "mlm", "max_steps": 3},
    # Rank 0's passes end after every second step, and rank 1's after every fourth.
    "uneven": {
        **SHORT,
        "data": "uneven",
        "rows": 8,
        "accelerator_config": {"dispatch_batches": False},
    },
    "shards": {**SHORT, "data": "shards", "rows": 18, **WORKERS},
    "shuffled": {**SHORT, "data": "shuffled", "max_steps": 3},
}
MORE = {
    "own generators": {**SHORT, "data": "rows", "collator": "own"},
    "new workers": {**SHORT, "data": "rows", **WORKERS},
    "unprepared": {**SHORT, "data": "plain"},
    "stateful": {**SHORT, "data": "stateful", "rows": 15, **PERSISTENT},
    "wrong state": {**SHORT, "data": "lagging"},
    "epoch saves": {**EVERYWHERE["epochs"], "save_strategy": "epoch", "num_train_epochs": 3},
}
ENGINES = {name: {**SHORT, "engine": name} for name in ("zero2", "zero3", "fsdp1", "fsdp2")}
SETS = {
    "current": (None, EVERYWHERE | CURRENT),
    "4.36": ("4.36", EVERYWHERE),
    "current, more": (
        None,
        MORE
        | ENGINES
        | {"mlm workers": {**SHORT, "collator": "mlm", **PERSISTENT}}
        | {"lora": {**SHORT, "data": "table", "lora": True}},
    ),
    "4.36, more": ("4.36", MORE),
    **{version: (version, EVERYWHERE | MORE) for version in VERSIONS},
}


@shared_job(params=[name if name in ("current", "4.36") else in_matrix(name) for name in SETS])
def job(site, name):
    version, trainings = SETS[name]
    if version:
        site.use(stack(version))
    result = launch(site, LAUNCH, **{n: {**each, "again": True} for n, each in trainings.items()})
    pairs = [
        (Training(site.folder, n), each) for n in trainings for each in resumes_of(site.folder, n)
    ]
    assert len(pairs) >= 2 * len(trainings)
    return SimpleNamespace(result=result, pairs=pairs, version=version)


def test_each_resume_is_the_same_training(job):
    for unbroken, resumed in job.pairs:
        # Before 5.0 the saved loss joins the sum after the first step, and not before it.
        resumed.assert_same_as(unbroken, figures_within=1e-6 if job.version else 0)


# Here the script's own streams have no next batch to compare.
PASS_ENDS = {("stream", "3"), ("wrong state", "3"), ("stateful", "4"), ("uneven", "4")}


def test_each_resume_verifies_every_part(job):
    for unbroken, resumed in job.pairs:
        step, parts = resumed.name.partition("@")[2], "the weights, the optimizer, the schedule"
        is_between_passes = (unbroken.name, step) in PASS_ENDS
        parts += (
            f", the random state{'; not checked:' if is_between_passes else ','} the data position"
        )
        assert f"verified against checkpoint-{step}: {parts}" in job.result.said(resumed.name)


def test_nothing_warns(job):
    warnings = job.result.lines("launch-safe: warning") + job.result.lines("a single sample")
    assert [line for line in warnings if "cannot change this one's timeout" not in line] == []


def test_only_streams_that_cannot_seek_are_read_again(job):
    names = {resumed.name for _, resumed in job.pairs}
    replayed = {n.partition("@")[0] for n in names if "batches again" in str(job.result.said(n))}
    assert replayed == {n.partition("@")[0] for n in names} & {
        "stream",
        "shuffled",
        "wrong state",
        "uneven",
    }


LONG = {"rows": 400, "max_steps": 42, "save_steps": 40, "per_device_train_batch_size": 4}
SKIPPING = {kind: {**LONG, "data": kind, "again": True} for kind in ("shards", "rows")}


@shared_job(params=["", in_matrix("--no-guard data")])
def skipping(site, flags):
    masked = {**SHORT, "again": True}
    launch(site, f"launch-safe --num_processes 1 {flags}", masked=masked, **SKIPPING)
    return SimpleNamespace(folder=site.folder, is_guarded=not flags)


def test_a_stream_reads_the_rows_before_its_step_only_without_the_guard(skipping):
    reads = Training(skipping.folder, "shards@40")["reads"]
    assert reads <= 4 * 4 if skipping.is_guarded else reads > 40 * 4


def test_a_map_style_dataset_loads_none_of_the_rows_that_it_skips(skipping):
    assert Training(skipping.folder, "rows@40")["reads"] == 3 * 4  # Accelerate reads one ahead.


def test_a_random_collator_resumes_exactly_only_with_the_guard(skipping):
    unbroken, resumed = (Training(skipping.folder, name) for name in ("masked", "masked@2"))
    assert (resumed["weights"] == unbroken["weights"]) == skipping.is_guarded


@pytest.mark.matrix
def test_workers_that_are_spawned_resume_exactly(site):
    spawned = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    training = {**SHORT, **spawned, "max_steps": 3, "save_steps": 2, "again": True}
    launch(site, "launch-safe --num_processes 1", a=training)
    Training(site.folder, "a@2").assert_same_as(Training(site.folder, "a"))


@shared_job(params=[None, in_matrix("4.36")])
def loops(site, version):
    if version:
        site.use(stack(version))
    site.run(f"{LAUNCH} $S/epochs.py")
    unbroken = [record["unbroken"] for record in site.records(clear=True)]
    result = site.run(f"{LAUNCH} $S/epochs.py resume")
    assert not result.lines("launch-safe: warning")
    return SimpleNamespace(site=site, ranks=list(zip(unbroken, site.records(clear=True))))


@pytest.mark.parametrize("loader", ["map", "workers", "stream"])
def test_load_state_at_an_epochs_end_is_followed_by_the_next_epoch(loops, loader):
    for unbroken, resumed in loops.ranks:
        assert resumed["end"][loader] == unbroken[loader][1:]


@pytest.mark.parametrize("loader", ["map", "workers", "stream"])
def test_load_state_in_mid_epoch_goes_on_with_the_batches_that_are_not_skipped(loops, loader):
    for unbroken, resumed in loops.ranks:
        assert resumed["middle"][loader] == [unbroken[loader][1][2:], unbroken[loader][2]]


def test_a_save_after_a_break_goes_on_with_the_rest_of_that_epoch(loops):
    for unbroken, resumed in loops.ranks:
        assert resumed["middle"]["break"] == [unbroken["map"][1][2:], unbroken["map"][2]]


@pytest.mark.matrix
def test_without_the_guard_load_state_repeats_the_first_epochs_order(site):
    site.run(f"{LAUNCH} $S/epochs.py")
    unbroken = site.records(clear=True)[0]["unbroken"]["map"]
    site.run(f"{LAUNCH} --no-guard data $S/epochs.py resume")
    first = site.records()[0]["end"]["map"][0]
    assert list(map(int, first)) == list(map(int, unbroken[0])) != list(map(int, unbroken[1]))


@pytest.mark.matrix
def test_a_save_between_two_optimizer_steps_gets_a_warning_and_a_stop_avoids_one(site, old_stack):
    site.use(old_stack)
    odd = {"rows": 10, "gradient_accumulation_steps": 2, "num_train_epochs": 4}
    saves = {**odd, "save_strategy": "epoch", "again": True}
    stops = {**odd, "save_strategy": "no", "faults": [["stop", 0]]}
    result = launch(site, LAUNCH, 75, saves=saves, stops=stops)
    assert "was saved between two optimizer steps" in result.said("saves@1")[0]
    assert not launch(site, f"{LAUNCH} --resume", stops=stops).lines("launch-safe: warning")
    assert Training(site.folder, "stops")["weights"] == Training(site.folder, "saves")["weights"]


@pytest.mark.matrix
def test_stock_accelerate_resumes_from_a_checkpoint_with_the_added_files(site):
    plain = {"rows": 10, "max_steps": 5}
    launch(site, "launch-safe --num_processes 1", ours=plain)
    launch(
        site, "accelerate launch --num_processes 1", stock={**plain, "resume": "ours/checkpoint-2"}
    )
    assert Training(site.folder, "stock")["weights"] == Training(site.folder, "ours")["weights"]
