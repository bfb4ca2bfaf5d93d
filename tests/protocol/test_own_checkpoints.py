"""Which checkpoint a requeued job resumes, whatever has become of its record.

The record, the manifests and the search are the real ones. A few attributes stand for the Trainer,
so that a case takes milliseconds. test_lost_record.py runs real jobs.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from launch_safe.checkpoint import files, layouts, manifest
from launch_safe.distributed.group import Group
from launch_safe.guards.trainer import rerun, resume
from launch_safe.protocol import config, events, shm, variables
from launch_safe.protocol.checkpoint import Entry, Manifest
from launch_safe.runs import identity, state_folder
from launch_safe.runtime import own_checkpoints, session


@dataclass
class Train:
    """A `train()` call of 20 steps that gets as far as `to`, and keeps only that checkpoint."""

    to: int | None = None  # None: it is killed before its first save
    out: str = "out"
    data: str = "a"
    settings: dict = field(default_factory=dict)
    limit: bool = False  # its save removes the folder's other checkpoints


class Arguments(SimpleNamespace):
    seed = learning_rate = num_train_epochs = 1
    max_steps, save_strategy, save_on_each_node = 20, "steps", False


class Trainer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Data(str):
    _fingerprint = property(str)


class Job:
    def __init__(self, monkeypatch, state):
        self.monkeypatch, self.state = monkeypatch, state
        self.id, self.requeues, self.is_old_release = "7", 0, False

    def launch(self, *trains, line="t.py", **env):
        """Return the checkpoint that each call resumed, with `!` if it takes no further step."""
        given = identity.Invocation(line.split(), env, self.id, "c", self.requeues, began=time.time)
        run = self.run = identity.open_run(given, str(self.state))
        run.write(given.plan(run.run, 1, [], []))
        launch = identity.describe(given, run)
        calls = run.history.call_histories()
        told = config.RankConfig(launch=launch, calls=calls, certain=run.certain)
        self.monkeypatch.setattr(config, "current", lambda: told)
        self.monkeypatch.setattr(own_checkpoints, "_earlier", [])
        self.monkeypatch.setenv(variables.RUN, run.run)
        self.monkeypatch.setenv(variables.ATTEMPT, str(run.attempt))
        self.monkeypatch.setattr(shm.own(), "call", 0)
        self.keeps_output = rerun._will_resume(trains[0].out)
        resumed = [self._train(train) for train in trains]
        run.write(events.End(0 if trains[-1].to == 20 else 75, None))
        run.flush()
        return resumed[0] if len(resumed) == 1 else resumed

    def _train(self, train):
        trainer = Trainer(
            args=Arguments(output_dir=train.out, **train.settings),
            train_dataset=Data(train.data),
            accelerator=SimpleNamespace(state=None),
            state=SimpleNamespace(global_step=train.to or 0, max_steps=20, save_steps=5),
            control=SimpleNamespace(should_training_stop=train.to == 20),
            callback_handler=SimpleNamespace(callbacks=[]),
        )
        with session.begin(trainer) as own:
            self.doubtful = resume.find_own(Group(), trainer, own)
            training = None if self.is_old_release else own.metadata(layouts.TRAINER, 0, 1).training
        call, resumed = own.call, own.continuation
        about = os.path.abspath(train.out), rerun.data_digest(trainer), bool(resumed)
        self.run.write(events.Train(call, 0, 20, *about, training and training.id))
        if train.to and not (resumed and resumed.is_over):
            self._save(train, call, training)
        if train.to == 20:
            self.run.write(events.Trained(call, 20))
        return resumed and os.path.relpath(resumed.path) + "!" * resumed.is_over

    def _save(self, train, call, training):
        if train.limit:
            shutil.rmtree(train.out, ignore_errors=True)
        (path := Path(train.out, f"checkpoint-{train.to}")).mkdir(parents=True, exist_ok=True)
        (path / "optimizer_state").write_text("x")
        entries = {"optimizer_state": Entry(1)}
        about = (layouts.TRAINER.kind, train.to, 1, time.time(), self.run.run, call, entries)
        manifest.write(path / files.MANIFEST, Manifest("id", *about, training=training))
        self.run.write(events.Commit(str(path), train.to, call, 0))

    def requeue(self, loss):
        self.requeues += 1
        records = list(self.state.glob(f"*/{state_folder.FILE}"))
        if loss == "gone":
            shutil.rmtree(self.state, ignore_errors=True)
        elif loss == "unwritable":
            self.state = Path("/proc/none")
        for path in records if loss in ("emptied", "cut in the plan", "cut after it") else ():
            plan = path.read_text().partition("\n")[0]
            path.write_text({"emptied": "", "cut in the plan": plan[:30]}.get(loss, plan))


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(monkeypatch, tmp_path / "state")


LOSSES = ["emptied", "cut in the plan", "cut after it", "gone", "unwritable"]
any_record = pytest.mark.parametrize("loss", [None, *LOSSES])
lost_record = pytest.mark.parametrize("loss", LOSSES)


@any_record
def test_every_attempt_resumes(job, loss):
    assert job.launch(Train(3)) is None
    for to, last in ((None, 3), (8, 3), (20, 8)):
        job.requeue(loss)
        assert job.launch(Train(to)) == f"out/checkpoint-{last}"
        assert job.keeps_output
    job.requeue(loss)
    assert job.launch(Train(20)) == "out/checkpoint-20!"


@lost_record
def test_the_record_that_follows_a_lost_one_serves_the_next_attempt(job, loss):
    job.launch(Train(3))
    job.requeue(loss)
    job.launch(Train())
    job.requeue(None)
    assert job.launch(Train()) == "out/checkpoint-3"


@any_record
@pytest.mark.parametrize("varying", ["variable", "fingerprint", "argument", "folder", "both"])
def test_what_differs_between_attempts(job, loss, varying):
    def launch(number, to):
        stamp = f"2026-01-0{number}_09-30"
        out = f"{stamp}/out" if varying in ("folder", "both") else "out"
        line = f"t.py {stamp}" if varying in ("argument", "both") else "t.py"
        data = str(number) if varying == "fingerprint" else "a"
        env = {"BOX": str(number)} if varying == "variable" else {}
        return job.launch(Train(to, out, data), line=line, **env), f"{out}/checkpoint-{to}"

    _, saved = launch(1, 3)
    for number in (2, 3):
        job.requeue(loss)
        last, (resumed, saved) = saved, launch(number, 3 * number)
        assert resumed == last


@any_record
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("second", ["out", "second"])
@pytest.mark.parametrize("by", ["argument", "variable"])
def test_two_commands_of_one_batch_script(job, loss, skips, second, by):
    def launch(which, train):
        return job.launch(train, **{"line" if by == "argument" else "X": f"t.py {which}"})

    launch(1, Train(20))
    assert launch(2, Train(3, second)) is None
    job.requeue(loss)
    if not skips:
        assert launch(1, Train(20)) == "out/checkpoint-20!"
    assert launch(2, Train(8, second)) == f"{second}/checkpoint-3"
    assert launch(3, Train(4, second)) is None


@any_record
@pytest.mark.parametrize("by", ["argument", "variable"])
def test_a_command_whose_checkpoints_were_rotated_takes_no_others(job, loss, by):
    first, second = ({"line" if by == "argument" else "X": f"t.py {n}"} for n in (1, 2))
    job.launch(Train(20), **first)
    job.launch(Train(3, limit=True), **second)
    job.requeue(loss)
    assert job.launch(Train(20), **first) is None
    assert job.doubtful == [os.path.abspath("out/checkpoint-3")]
    assert job.launch(Train(), **second) == "out/checkpoint-3"


@lost_record
@pytest.mark.parametrize("second", [{"line": "t.py 2"}, {"X": "2"}])
def test_a_new_command_does_not_take_a_finished_one_that_is_skipped(job, loss, second):
    job.launch(Train(20))
    job.requeue(loss)
    assert job.launch(Train(), **second) is None


@any_record
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("second", ["out", "second"])
@pytest.mark.parametrize("saved", [3, None])
def test_two_calls_of_one_script(job, loss, skips, second, saved):
    job.launch(Train(20), Train(saved, second, "b"))
    for _ in range(2):
        job.requeue(loss)
        expected = saved and f"{second}/checkpoint-3"
        if skips:
            assert job.launch(Train(None, second, "b")) == expected
        else:
            resumed = job.launch(Train(20), Train(None, second, "b"))
            assert resumed == ["out/checkpoint-20!", expected]


@any_record
@pytest.mark.parametrize("other", [{}, {"data": "b"}, {"settings": {"weight_decay": 1}}])
def test_a_call_whose_checkpoints_were_rotated_takes_no_later_calls(job, loss, other):
    job.launch(Train(20), Train(3, limit=True, **other))
    job.requeue(loss)
    assert job.launch(Train(20), Train(**other)) == [None, "out/checkpoint-3"]


@any_record
def test_another_job_or_array_task_is_never_resumed(job, loss):
    job.launch(Train(15))
    job.id = "8"
    job.launch(Train())
    job.requeue(loss)
    assert job.launch(Train(3)) is None
    assert not job.doubtful
    assert not job.keeps_output


@any_record
@pytest.mark.parametrize("requeued", [False, True])
def test_a_job_id_that_comes_again(job, loss, requeued, monkeypatch):
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda now=time.time: now() - 1000)
        job.launch(Train(15))
        if requeued:
            job.requeue(None)
            job.launch(Train(16))
    os.utime(job.run.folder / state_folder.FILE, (1, 1))
    job.requeues = 0
    assert job.launch(Train()) is None
    if loss not in ("gone", "unwritable"):  # Then nothing would tell the two jobs apart.
        job.requeue(loss)
    assert job.launch(Train(3)) is None
    job.requeue(loss)
    assert job.launch(Train()) == "out/checkpoint-3"


@any_record
def test_other_arguments_need_the_record(job, loss):
    job.launch(Train(3))
    job.requeue(loss)
    resumed = job.launch(Train(), line="t.py --name xyz")
    if loss is None:
        assert resumed == "out/checkpoint-3"
    else:
        assert (resumed, job.doubtful) == (None, [os.path.abspath("out/checkpoint-3")])


@any_record
def test_a_job_that_is_upgraded_between_attempts(job, loss):
    job.is_old_release = True
    job.launch(Train(3))
    job.is_old_release = False
    for to, last in ((None, 3), (8, 3), (None, 8)):
        job.requeue(loss)
        assert job.launch(Train(to)) == f"out/checkpoint-{last}"


@pytest.mark.parametrize("change", [dict.clear, lambda t: t.pop("mark"), lambda t: t.update(id=[])])
def test_a_manifest_with_no_valid_training_names_none(job, change):
    job.launch(Train(3))
    data = json.loads(Path("out/checkpoint-3", files.MANIFEST).read_text())
    assert manifest.parse(json.dumps(data)).training
    change(data["training"])
    assert manifest.parse(json.dumps(data)).training is None
