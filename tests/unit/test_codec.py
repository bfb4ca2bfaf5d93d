"""Messages come back from JSON with their types, and wrong data are refused."""

import dataclasses
import importlib
import pkgutil
import typing
from typing import Optional

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launch_safe import protocol
from launch_safe.protocol import codec
from launch_safe.protocol.checkpoint import Entry, Manifest

MODULES = [
    importlib.import_module(f"{protocol.__name__}.{each.name}")
    for each in pkgutil.iter_modules(protocol.__path__)
]
DECLARED = {id(value): value for module in MODULES for value in vars(module).values()}.values()
MESSAGES = [each for each in DECLARED if isinstance(each, type) and dataclasses.is_dataclass(each)]
each_message = pytest.mark.parametrize("kind", MESSAGES, ids=lambda kind: kind.__name__)


def values_of(kind):
    """A strategy for any annotation that the protocol uses."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return st.builds(kind, *(values_of(hints[f.name]) for f in dataclasses.fields(kind)))
    if origin is typing.Union:
        return st.one_of(*map(values_of, parts))
    if origin is dict:
        return st.dictionaries(*map(values_of, parts), max_size=2)
    if origin is list or ... in parts:
        return st.lists(values_of(parts[0]), max_size=2).map(origin)
    if origin is tuple and parts:
        return st.tuples(*map(values_of, parts))
    if kind in (float, object):
        return st.floats(allow_nan=False)
    return st.from_type(kind)


@each_message
@settings(max_examples=5)
@given(data=st.data())
def test_message_survives_the_round_trip(kind, data):
    message = data.draw(values_of(kind))
    assert codec.loads(kind, codec.dumps(message)) == message


@each_message
def test_message_is_frozen(kind):
    assert kind.__dataclass_params__.frozen


@each_message
def test_python_3_9_can_evaluate_the_annotations(kind):
    assert [field.name for field in dataclasses.fields(kind) if "|" in str(field.type)] == []


def test_keys_of_one_module_have_different_names():
    for module in MODULES:
        names = [each.name for each in vars(module).values() if isinstance(each, codec.Key)]
        assert sorted(names) == sorted(set(names)), module.__name__


@pytest.mark.parametrize(
    ("kind", "text"),
    [(int, "true"), (int, "1.5"), (str, "null"), (list[int], '["1"]'), (Optional[int], "[]")],
)
def test_wrong_type_is_refused(kind, text):
    with pytest.raises(codec.DecodeError):
        codec.loads(kind, text)


def test_unknown_field_is_ignored_and_an_absent_one_gets_its_default():
    assert codec.loads(Entry, '{"size": 1, "later": 2, "elsewhere": null}') == Entry(1)


def test_error_names_the_innermost_field():
    text = codec.dumps(Manifest("id", "state", None, 1, 0, "run", 0, {"file": Entry("big")}))
    with pytest.raises(codec.DecodeError) as raised:
        codec.loads(Manifest, text)
    assert raised.value.field == "size"
