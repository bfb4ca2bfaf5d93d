"""A training session, and the order in which guards enter `Trainer.train`."""

import gc
import importlib
import inspect
import weakref
from types import SimpleNamespace

import pytest

from launch_safe.guards import GUARDS, patching
from launch_safe.guards import trainer as trainer_guards
from launch_safe.protocol import shm
from launch_safe.runtime import session


class Loop:
    """Stands for a hand-written loop."""


@pytest.fixture(autouse=True)
def no_calls_yet(monkeypatch):
    monkeypatch.setattr(shm, "_own", shm.RankState())


@pytest.fixture
def module():
    class Trainer:
        def train(self, resume_from_checkpoint=None):
            return resume_from_checkpoint

    return SimpleNamespace(Trainer=Trainer)


def test_sessions_are_numbered_in_order():
    numbers = []
    for _ in range(2):
        with session.begin(Loop()) as own:
            numbers.append(own.call)
    assert numbers == [1, 2]


def test_a_nested_session_leaves_the_outer_one_running():
    outer, inner = Loop(), Loop()
    with session.begin(outer):
        with session.begin(inner):
            assert [owner for owner, _ in session.running()] == [outer, inner]
        assert [owner for owner, _ in session.running()] == [outer]


def test_an_ended_session_does_not_keep_its_owner_alive():
    loop = Loop()
    with session.begin(loop) as own:
        own.progress = loop.__repr__
    reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert reference() is None


def test_the_later_hook_is_entered_first_and_can_change_the_call(module):
    seen = []

    def hook(name):
        def around(call, own):
            seen.append(name)
            call["resume_from_checkpoint"] += name
            yield
            seen.append(name.upper())

        return around

    for name in "ab":
        trainer_guards.around_train(module, hook(name))
    assert module.Trainer().train("") == "ba"
    assert seen == ["b", "a", "A", "B"]


def test_a_guard_that_is_undone_takes_only_its_own_hook_along(module):
    def hook(call, own):
        call["resume_from_checkpoint"] += 1
        yield

    for fails in (True, False, True):
        with patching.all_or_nothing(lambda _: None):
            trainer_guards.around_train(module, hook)
            assert not fails
    assert module.Trainer().train(0) == 1


def patch_function(name):
    path, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"launch_safe.guards.{path}"), function)


def test_order_of_the_guards_around_train():
    hooking = [
        name
        for name, guard in GUARDS.items()
        for patch in guard.patches
        if "around_train(" in inspect.getsource(patch_function(patch))
    ]
    outermost_first = list(dict.fromkeys(reversed(hooking)))
    assert (
        outermost_first
        == "stop save_on_each_node finished resume data verify progress checkpoint".split()
    )


def test_a_loop_that_starts_itself_again_keeps_its_number_and_its_session():
    loop = Loop()
    with session.begin(loop) as outer:
        with session.begin(loop) as inner:
            assert (inner.call, len(session.running())) == (outer.call, 2)
        assert session.of(loop) is outer


def test_an_owner_need_not_be_hashable():
    class Unhashable:
        __hash__ = None

    with session.begin(loop := Unhashable()) as own:
        assert session.of(loop) is own


def test_train_works_after_the_classs_name_is_given_to_something_else(module):
    trainer_guards.around_train(module, lambda call, own: (yield))
    trainer, module.Trainer = module.Trainer(), print
    assert trainer.train("path") == "path"


def test_a_hook_that_reads_an_unknown_argument_fails_alone(module):
    errors = []

    def sound(call, own):
        call["resume_from_checkpoint"] = "changed"
        yield

    trainer_guards.around_train(module, sound)
    with patching.all_or_nothing(errors.append):
        trainer_guards.around_train(module, lambda call, own: (yield call["model_path"]))
    assert module.Trainer().train() == "changed"
    assert list(map(str, errors)) == ["train has no argument 'model_path'"]
