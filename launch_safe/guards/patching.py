"""Wraps an upstream function and keeps its name, docstring and signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

Wrapper = Callable[..., Any]


def wraps(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Replace `owner.name` with the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def install(wrapper: Wrapper) -> Wrapper:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)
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
