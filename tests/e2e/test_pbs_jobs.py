"""Real launches in a PBS job, with a stand-in for qstat."""

import time

import pytest

QSTAT = """\
#!/bin/sh
cat <<END
Job Id: $2
    job_state = R
    Resource_List.walltime = {limit}
    stime = {start}
    run_count = {runs}
END
"""
TRAIN = """\
import os, sys
sys.path.insert(0, os.environ["S"])
from trainer import model_and_data
from transformers import Trainer, TrainerCallback, TrainingArguments

class Steps(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        print("begins after step", state.global_step, flush=True)
        if state.global_step == 2 and os.environ["LAUNCH_SAFE_ATTEMPT"] == "0":
            os._exit(9)

model, data = model_and_data()
args = TrainingArguments("out", max_steps=3, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
Trainer(model, args, train_dataset=data, callbacks=[Steps()]).train()
"""


def start_job(local, runs=1, limit="01:00:00"):
    local.write("bin/qstat", QSTAT.format(limit=limit, start=time.ctime(), runs=runs)).chmod(0o755)
    local.env["PATH"] = f"{local.folder}/bin:{local.env['PATH']}"
    local.env |= {"PBS_JOBID": "12[3].head", "PBS_JOBCOOKIE": f"{runs:032X}"}


@pytest.mark.matrix
def test_a_rerun_resumes(local):
    local.write("train.py", TRAIN)
    start_job(local)
    local.run("launch-safe train.py", code=9)
    start_job(local, runs=2)
    assert local.run("launch-safe train.py").lines("begins after") == ["begins after step 2"]


def test_the_walltime_stops_the_job_and_it_is_not_requeued(local):
    start_job(local, limit="00:00:10")
    result = local.run("launch-safe --num_processes 2 --requeue $S/loop.py", code=75)
    assert result.lines("stopped by the deadline")
    assert result.lines("warning: --requeue cannot requeue")
