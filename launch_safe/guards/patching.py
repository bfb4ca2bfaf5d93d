"""The tools of a guard: wrap an upstream function, and say what else a patch needs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Patch = Callable[[Any], None]  # gets the upstream module
_ABSENT = object()  # The owner only inherited the attribute.


class Mismatch(Exception):
    """A wrapper has asked for an argument that the call, which is `args[0]`, cannot give."""


class UnknownParameter(Mismatch):
    """The call is sound, and its function has no such parameter as `args[1]`."""


class Call:
    """A call of a wrapped function. Index it for an argument, and call it to run the original."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.has_run = False

    def __call__(self) -> Any:
        self.has_run = True
        return self.function(*self.args, **self.kwargs)

    def __getitem__(self, parameter: int | str) -> Any:
        """Return an argument by its parameter's name or place. For a method, 0 is the object."""
        if isinstance(parameter, int) and parameter < len(self.args):
            return self.args[parameter]
        arguments = self._bind(parameter).arguments
        return arguments[list(arguments)[parameter] if isinstance(parameter, int) else parameter]

    def __setitem__(self, name: str, value: Any) -> None:
        bound = self._bind(name)
        bound.arguments[name] = value
        self.args, self.kwargs = bound.args, bound.kwargs

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument whose parameter only some versions have."""
        return self[name] if name in inspect.signature(self.function).parameters else default

    def _bind(self, parameter: int | str) -> inspect.BoundArguments:
        try:
            bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        except TypeError:
            raise Mismatch(self) from None
        bound.apply_defaults()
        if parameter not in (*bound.arguments, *range(len(bound.arguments))):
            raise UnknownParameter(self, parameter)
        return bound


@dataclass
class _Batch:
    give_up: Callable[[Exception], None]
    replaced: list[tuple[Any, str, Any]] = field(default_factory=list)


_batches: list[_Batch] = []  # A patch may import another module that has patches.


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


def failure_reporter() -> Callable[[Exception], None]:
    """Return the function that reports a failure of the guard whose patch is running."""
    return _batches[-1].give_up if _batches else lambda _: None


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of an upstream module or class, so that `all_or_nothing` can undo it."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if _batches:
        _batches[-1].replaced.append((owner, name, original))


def wraps(owner: Any, *names: str) -> Callable[[Callable[[Call], Any]], None]:
    """Replace these functions of `owner` with the decorated one, which gets each `Call`."""

    def install(wrapper: Callable[[Call], Any]) -> None:
        for name in names:
            replace(owner, name, _wrapped(owner, name, wrapper))

    return install


def _wrapped(owner: Any, name: str, wrapper: Callable[[Call], Any]) -> Any:
    original = getattr(owner, name)
    is_unbound = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
    if is_unbound or not callable(original):
        raise TypeError(f"{name} is no plain function")
    give_up = failure_reporter()

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs)
        try:
            return wrapper(call)
        except Mismatch as mismatch:
            if mismatch.args[0] is not call or call.has_run:
                raise
        result = original(*args, **kwargs)  # It raises if the arguments are the script's mistake.
        give_up(TypeError(f"{name} takes other arguments"))
        return result

    return patched


@contextlib.contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on the instance for a while, which hides a subclass's versions too."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)  # Not removed first: another thread may be reading it.
        for name in attributes.keys() - before:
            own.pop(name, None)


def intercepted(
    instance: Any, **wrappers: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Wrap methods of one instance for a while. Each wrapper gets the method, and its arguments."""
    bound = {n: functools.partial(each, getattr(instance, n)) for n, each in wrappers.items()}
    return shadowed(instance, **bound)


def requires(*names: str) -> Callable[[Patch], Patch]:
    """Have a patch check first for the names that its wrappers use only when they run.

    A wrapper that found one gone in mid-training could not back out: other ranks may already wait
    for it. At import, every rank comes to the same answer, and nothing has begun. `Class.name` is a
    method, a field or an attribute of instances, and `function(a,b)` has those parameters.
    """

    def decorate(patch: Patch) -> Patch:
        def checked(module: Any) -> None:
            for name in " ".join(names).split():
                if not _has(module, name):
                    raise LookupError(f"there is no {name}")
            patch(module)

        return functools.wraps(patch)(checked)

    return decorate


def _has(module: Any, requirement: str) -> bool:
    path, _, parameters = requirement.rstrip(")").partition("(")
    holder, _, name = path.rpartition(".")
    owner = getattr(module, holder) if holder else module
    if parameters:
        return inspect.signature(getattr(owner, name)).parameters.keys() >= {*parameters.split(",")}
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    # An attribute of instances shows in the names that the class's own methods use.
    members = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    functions = (getattr(member, "func", member) for member in members)  # `cached_property`
    return any(
        name in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
        for function in functions
        if inspect.isfunction(function)
    )
