"""Converts messages to JSON and back by their annotations, and gives store keys a type."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import json
import typing
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")
N = TypeVar("N", bound="Name")


class TextEnum(str, enum.Enum):
    """An enum that is printed and encoded as its value, like Python 3.11's `StrEnum`."""

    __str__ = str.__str__


class DecodeError(ValueError):
    """The data do not have the declared type."""

    field = ""  # the innermost field that is wrong


def dumps(message: object) -> str:
    return json.dumps(message, default=_fields, separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    return decode(kind, json.loads(text))


def decode(kind: type[T], data: object) -> T:
    """Build a `kind` from JSON data. Unknown fields are ignored; absent ones get defaults."""
    return cast(T, _decoder(cast(object, kind))(data))


def _fields(message: object) -> dict[str, object]:
    return {name: getattr(message, name) for name in _names(cast(Hashable, type(message)))}


@functools.cache
def _names(kind: type) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        raise TypeError(f"{kind.__name__} is not a message")
    return [field.name for field in dataclasses.fields(kind)]


def _expect(kind: type[T], data: object) -> T:
    if type(data) is not kind and (kind, type(data)) != (float, int):
        raise DecodeError(f"{data!r:.80} is not of type {kind.__name__}")
    return cast(T, data)


@functools.cache
def _decoder(kind: object) -> Callable[[object], object]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    parts = [_decoder(each) for each in arguments if each not in (..., type(None))]
    if origin is typing.Union:  # `Optional[X]` is the only union.
        return lambda data: None if data is None else parts[0](data)
    if origin is dict:  # JSON's keys are text.
        key, value = arguments[0], parts[1]
        return lambda data: {key(k): value(v) for k, v in _expect(dict, data).items()}
    if origin is list or ... in arguments:
        return lambda data: cast(type, origin)(map(parts[0], _expect(list, data)))
    if origin is tuple:
        return lambda data: tuple(part(item) for part, item in zip(parts, _expect(list, data)))
    if kind in (object, typing.Any):
        return lambda data: data
    assert isinstance(kind, type)
    if issubclass(kind, enum.Enum):
        return kind
    if dataclasses.is_dataclass(kind):
        return _message_decoder(kind)
    return functools.partial(_expect, kind)


def _message_decoder(kind: type) -> Callable[[object], object]:
    hints, fields = typing.get_type_hints(kind), dataclasses.fields(kind)
    decoders = {field.name: _decoder(hints[field.name]) for field in fields}
    required = {field.name for field in fields if field.default is field.default_factory}  # MISSING
    optional = {name for name in decoders if typing.get_origin(hints[name]) is typing.Union}

    def build(data: object) -> object:
        given, values = _expect(dict, data), {}
        for name, decoder in decoders.items():
            is_given = name in given and (given[name] is not None or name in optional)
            try:
                if is_given or name in required:
                    values[name] = decoder(given.get(name))
            except DecodeError as error:
                error.field = error.field or name
                raise
        return kind(**values)

    return build


class Name:
    """A name in the store. By itself, it is the prefix of a group of keys."""

    def __init__(self, name: str, logged: bool = True) -> None:
        """`logged`: its writes go to the debug log. Turn that off for periodic ones."""
        self.name, self.logged = name, logged

    def of(self: N, *parts: object) -> N:
        """Return the name for one rank, node, round or the like: `exited/3`."""
        return self.to("/".join([self.name, *map(str, parts)]))

    def to(self: N, name: str) -> N:
        """Return a copy under another name, such as a more exact one for an exchange."""
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    @property
    def _types(self) -> tuple[type, ...]:
        return typing.get_args(vars(self)["__orig_class__"])


class Key(Name, Generic[T]):
    """A key in the store, with the type of its value: `Key[int]("port")`."""

    def loads(self, text: bytes) -> T:
        return cast(T, loads(self._types[0], text))


class Exchange(Name, Generic[T, R]):
    """A step at which ranks each send a `T` to rank 0, and get an `R` back.

    Its name completes the message "still waiting for rank 3 to ...".
    """

    def value(self, data: object) -> T:
        return cast(T, decode(self._types[0], data))

    def result(self, data: object) -> R:
        return cast(R, decode(self._types[1], data))
