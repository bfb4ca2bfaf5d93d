"""Generators are found where scripts keep them, and their states survive JSON."""

import functools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from launch_safe.runtime.generators import Generators

KINDS = {
    "torch": (torch.Generator, lambda each: torch.rand(1, generator=each).item()),
    "python": (random.Random, lambda each: each.gauss(0, 1)),
    "numpy": (np.random.RandomState, lambda each: each.normal()),
    "default_rng": (np.random.default_rng, lambda each: each.random()),
    "philox": (lambda: np.random.Generator(np.random.Philox()), lambda each: each.random()),
}
MODULE_LEVEL = random.Random()


def through_json(states):
    return json.loads(json.dumps(states))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_made_yet", [True, False])
def test_another_process_goes_on_with_the_same_numbers(kind, is_made_yet):
    make, draw = KINDS[kind]
    first = SimpleNamespace(rng=make())
    second = SimpleNamespace(rng=make() if is_made_yet else None)
    draw(first.rng)
    states = through_json(Generators(False, collator=first).capture())
    Generators(False, collator=second).restore(states)
    assert draw(second.rng) == draw(first.rng)


def test_the_global_generators_go_back():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    states, expected = through_json(Generators(True).capture()), draw()
    Generators(True).restore(states)
    assert draw() == expected


def closure(rng):
    return lambda: rng.random()


class UsesGlobal:
    def __getitem__(self, index):
        return MODULE_LEVEL.random()


@pytest.mark.parametrize(
    "holder",
    [
        closure(random.Random()),
        functools.partial(print, rng=random.Random()),
        SimpleNamespace(transforms=[SimpleNamespace(rng=random.Random())]),
        UsesGlobal(),
        UsesGlobal().__getitem__,
    ],
)
def test_a_generator_is_found(holder):
    assert len(Generators(False, dataset=holder).capture()) == 1


def test_no_code_of_the_script_runs_in_the_search():
    class Lazy:
        def __getattribute__(self, name):
            pytest.fail(f"{name} was read")

    assert Generators(False, dataset=[Lazy(), random.SystemRandom()]).capture() == {}
