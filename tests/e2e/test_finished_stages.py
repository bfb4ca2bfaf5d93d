"""A training that has ended in an earlier attempt is not trained again over its result."""

from types import SimpleNamespace

import pytest
from harness import in_matrix, shared_job, stack
from resumes import Training

# The first start runs both stages, loses the second one's model, and has itself requeued.
BATCH_SCRIPT = """#!/bin/bash
for stage in kept lost; do
    launch-safe --num_processes 1 $FLAGS $S/finishing.py $stage $WORDS
    echo "$stage ended with $?"
done
if [ -z "$SLURM_RESTART_COUNT" ]; then
    rm lost/model.safetensors
    scontrol requeue $SLURM_JOB_ID
    sleep 60
fi
"""


def run_batch(site, flags="", words=""):
    site.write("job.sh", BATCH_SCRIPT)
    line = "sbatch --parsable --requeue --open-mode append -o log -N1 job.sh"
    job = site.submit(f"FLAGS='{flags}' WORDS='{words}' {line}")
    site.drain()
    assert site.jobs()[job] == ("COMPLETED", 1)
    return (site.folder / "log").read_text()


@shared_job
def stages(site):
    return SimpleNamespace(log=run_batch(site), folder=site.folder)


def test_a_finished_launch_is_skipped_with_exit_code_0(stages):
    assert stages.log.count("kept ended with 0") == 2
    assert "kept/model.safetensors is still there, so it is skipped" in stages.log
    assert not list(stages.folder.glob("kept-1.*"))


def test_a_launch_whose_result_is_gone_runs_again_and_says_why(stages):
    assert "lost/model.safetensors is gone or has changed on n" in stages.log
    assert len(Training(stages.folder, "lost-1").steps()) == 4


@pytest.mark.matrix
def test_without_the_guard_a_finished_launch_trains_again(site):
    run_batch(site, "--no-guard finished")
    assert len(Training(site.folder, "kept-1").steps()) == 4


@pytest.mark.matrix
def test_a_launch_whose_training_a_callback_has_stopped_is_not_skipped(site):
    assert "so it is skipped" not in run_batch(site, words="pause")


RESTARTING = "launch-safe --preload --num_processes 2 --max_restarts 1 $S/finishing.py out crash"


@shared_job(params=["", in_matrix("lora"), in_matrix("4.36")])
def crashed(site, case):
    if case == "4.36":
        site.use(stack(case))
    assert not site.run(f"{RESTARTING} {case}").lines("launch-safe: warning")
    first, second = (Training(site.folder, f"out-{attempt}") for attempt in (0, 1))
    return SimpleNamespace(first=first, second=second, folder=site.folder)


def test_a_finished_training_takes_no_step_in_the_next_attempt(crashed):
    assert crashed.first.steps() and not crashed.second.steps()


@pytest.mark.parametrize("key", ["weights", "step", "train_loss", "logs"])
def test_the_script_goes_on_with_what_the_training_had_returned(crashed, key):
    assert crashed.second[key] == crashed.first[key]


def test_the_saved_model_is_unchanged(crashed):
    assert len({path.read_text() for path in crashed.folder.glob("out-[01].written")}) == 1


@pytest.mark.matrix
def test_a_training_whose_model_is_replaced_runs_again_and_says_why(site):
    (warning,) = site.run(f"{RESTARTING} lose").lines("launch-safe: warning")
    assert "out/model.safetensors is gone or has changed on login" in warning
    assert Training(site.folder, "out-1").steps()
