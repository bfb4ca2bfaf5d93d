"""A training goes on on another number of ranks, with the same command but for the count."""

import hashlib
import json
from types import SimpleNamespace

import pytest
from harness import in_matrix, shared_job, stack, until
from resumes import VERSIONS, Training, launch

# Six samples in a step, and four steps in an epoch. Dropout would differ with the ranks.
BASE = {"rows": 24, "per_device_train_batch_size": 1, "dropout": 0, "num_train_epochs": 2}
PLAIN = {"ddp": {}, "stream": {"data": "stateful", "max_steps": 7}}
KINDS = PLAIN | {"lora": {"lora": True}} | {n: {"engine": n} for n in ("zero2", "zero3", "fsdp2")}
RARER = {
    "zero1": {"engine": "zero1"},
    "zero3 lora": {"engine": "zero3", "lora": True},
    "fsdp1": {"engine": "fsdp1"},
    "grouped": {"train_sampling_strategy": "group_by_length", "num_train_epochs": 1},
}
# The version, the ranks before and after, and the trainings.
CASES = {
    "shrink": (None, 3, 2, KINDS),
    "grow": (None, 2, 3, KINDS | RARER),
    "one rank": (None, 2, 1, PLAIN),
    **{version: (version, 2, 3, PLAIN) for version in ("4.36", *VERSIONS)},
}


def digests(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in found}


def on(ranks):
    return f"launch-safe --preload --num_processes {ranks}"


@shared_job(params=[name if name == "shrink" else in_matrix(name) for name in CASES])
def job(site, case):
    version, before, after, kinds = CASES[case]
    if version:
        site.use(stack(version))
    common = {**BASE, "gradient_accumulation_steps": 6 // before, "save_steps": 2}
    launch(site, on(before), **{name: common | each for name, each in kinds.items()})
    saved = {name: digests(site.folder / name / "checkpoint-2") for name in kinds}
    resumed = {
        f"{n}@2": {**common, **each, "resume": f"{n}/checkpoint-2"} for n, each in kinds.items()
    }
    return SimpleNamespace(
        result=launch(site, on(after), **resumed),
        pairs=[(Training(site.folder, n), Training(site.folder, f"{n}@2")) for n in kinds],
        folder=site.folder,
        saved=saved,
        after=after,
    )


def test_each_step_gets_the_same_samples(job):
    for unbroken, resumed in job.pairs:
        expected = {step: rows for step, rows in unbroken.rows_by_step().items() if step >= 2}
        assert resumed.rows_by_step() == expected, resumed.name


def test_the_weights_agree_within_rounding(job):
    for unbroken, resumed in job.pairs:
        assert resumed["weights"] == pytest.approx(unbroken["weights"], abs=2e-5), resumed.name


def test_the_logged_losses_agree_within_rounding(job):
    for unbroken, resumed in job.pairs:
        old, new = (
            [e["loss"] for e in each["logs"] if "loss" in e] for each in (unbroken, resumed)
        )
        assert new == pytest.approx(old, rel=1e-4), resumed.name


def test_one_line_gives_the_new_accumulation(job):
    text = f"gradient_accumulation_steps is {6 // job.after}, so each step keeps its 6 samples"
    assert len(job.result.lines(text)) == len(job.pairs)


def test_the_load_is_verified_with_no_false_alarm(job):
    assert [x for x in job.result.lines("launch-safe: warning") if "timeout" not in x] == []
    assert len(job.result.lines("the weights, the optimizer, the schedule")) == len(job.pairs)


def test_the_checkpoint_is_untouched_and_no_conversion_is_left(job):
    assert {name: digests(job.folder / name / "checkpoint-2") for name in job.saved} == job.saved
    assert not list(job.folder.glob("*/_launch-safe-staging-*"))


EPOCH = {"rows": 48, "per_device_train_batch_size": 1, "num_train_epochs": 1, "save_steps": 6}


@shared_job(params=[in_matrix(None), in_matrix("4.36")])
def rebatched(site, version):
    """One rank saves with an accumulation of 3, which two ranks cannot keep."""
    if version:
        site.use(stack(version))
    kinds = {
        "epoch": {**EPOCH, "gradient_accumulation_steps": 3},
        "steps": {**EPOCH, "gradient_accumulation_steps": 6, "rows": 12, "max_steps": 10},
    }
    launch(site, on(1), **kinds)
    kinds["steps"]["gradient_accumulation_steps"] = 1
    result = launch(
        site,
        on(2),
        a={**kinds["epoch"], "resume": "epoch/checkpoint-6"},
        b={**kinds["steps"], "resume": "steps/checkpoint-6"},
    )
    return SimpleNamespace(result=result, folder=site.folder)


def test_a_batch_that_cannot_be_kept_still_trains_each_row_once(rebatched):
    before, after = (Training(rebatched.folder, name).rows_by_step() for name in ("epoch", "a"))
    steps = [before[step] for step in range(6)] + list(after.values())
    assert sorted(row for rows in steps for row in rows) == list(range(48))


def test_a_batch_that_cannot_be_kept_gets_a_warning_of_what_changes(rebatched):
    said = "\n".join(rebatched.result.said("a"))
    assert "each step has 6 samples in place of 3" in said
    assert "the last step was 16 and is 11" in said


def test_changed_batch_settings_are_kept_and_the_last_step_stays(rebatched):
    resumed = Training(rebatched.folder, "b")
    assert {step: len(rows) for step, rows in resumed.rows_by_step().items()} == dict.fromkeys(
        range(6, 10), 2
    )
    assert "The batch settings have changed" in rebatched.result.said("b")[0]


ZERO = {**BASE, "engine": "zero3", "gradient_accumulation_steps": 3, "save_steps": 2}


@pytest.mark.matrix
def test_zero_is_converted_on_private_disks_also_after_a_kill_in_the_conversion(site):
    stopped = {**ZERO, "out": "$PRIVATE/out"}
    launch(site, "srun -N2 -w n[1-2] launch-safe", unbroken=ZERO, first={**stopped, "until": 2})
    site.write("trainings.json", json.dumps({"second": stopped}))
    line = "srun -N3 launch-safe --resume $S/trainings.py trainings.json"
    killed = site.start(line)
    until(lambda: list(site.private("n2").glob("out/_launch-safe-staging-*/universal")))
    site.run("scancel --signal=KILL --user=root")
    killed.wait("fails")
    site.drain()

    result = site.run(line)

    assert result.lines("from 2 ranks to 3 with DeepSpeed's ds_to_universal")
    expected = Training(site.folder, "unbroken")["weights"]
    assert Training(site.folder, "second")["weights"] == pytest.approx(expected, abs=2e-5)


@pytest.mark.matrix
def test_zero_with_another_optimizer_than_adam_is_refused_with_the_reason(site):
    other = {**ZERO, "engine": "zero2", "optim": "adagrad"}
    launch(site, on(2), first=other)
    result = launch(site, on(3), 1, second={**other, "resume": "first/checkpoint-2"})
    assert result.lines("keeps only plain Adam's state, and this is Adagrad. Resume on 2 ranks.")


@pytest.mark.matrix
def test_without_the_guards_another_count_leaves_rows_out(site):
    launch(site, on(1), first=EPOCH)
    launch(site, f"{on(2)} --no-guard data", second={**EPOCH, "resume": "first/checkpoint-12"})
    assert sum(map(len, Training(site.folder, "second").rows_by_step().values())) == 48 - 12 - 12
