"""Wraps an upstream function and keeps its name, docstring and signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Wrapper = Callable[..., Any]


@dataclass
class _Batch:
    give_up: Callable[[Exception], None]
    replaced: list[tuple[Any, str, Any]] = field(default_factory=list)


_batches: list[_Batch] = []  # A patch may import another module that has patches.
_ABSENT = object()  # The owner only inherited the attribute.


@contextlib.contextmanager
def all_or_nothing(give_up: Callable[[Exception], None]) -> Iterator[None]:
    """If the body raises, undo its `wraps` and `replace` calls.

    `give_up` gets that error, and later one for each call whose arguments do not fit a wrapper.
    """
    _batches.append(batch := _Batch(give_up))
    try:
        yield
    except Exception as error:  # An upstream that has changed must not cost the user the job.
        for owner, name, original in reversed(batch.replaced):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        give_up(error)
    finally:
        _batches.pop()


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of an upstream module or class, so that `all_or_nothing` can undo it."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if _batches:
        _batches[-1].replaced.append((owner, name, original))


def wraps(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Replace `owner.name` with the decorated function, which gets the original first."""
    original = getattr(owner, name)
    is_unbound = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
    if is_unbound or not callable(original):
        raise TypeError(f"{name} is no plain function")
    batch = _batches[-1] if _batches else _Batch(lambda _: None)

    def install(wrapper: Wrapper) -> Wrapper:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
            # The wrapper does not take these arguments, so none of it has run.
            result = original(*args, **kwargs)
            batch.give_up(TypeError(f"{name} takes other arguments"))
            return result

        replace(owner, name, patched)
        return wrapper

    return install


def bind(function: Wrapper, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, however they were passed."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


@contextlib.contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on the instance for a while, which hides a subclass's versions too."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
