"""The guards of transformers' Trainer. This file has their one wrapper of `Trainer.train`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from launch_safe.guards.patching import Call, UnknownParameter, failure_reporter, replace, wraps
from launch_safe.runtime import session
from launch_safe.util.paths import absolute

# A generator that yields once, where upstream's `train` runs. It may change the call's arguments,
# or set the session's `outcome`: then neither `train` nor the hooks within it run.
Hook = Callable[[Call, session.TrainingSession], Iterator[None]]
_HOOKS = "_launch_safe_train_hooks"

FLAG = "TrainingArguments.save_on_each_node"
ENGINES = "Trainer.is_fsdp_enabled Trainer.is_deepspeed_enabled"


def around_train(module: Any, hook: Hook) -> None:
    """Run `hook` around each `train()`, outside those that were added before."""
    trainer_class = module.Trainer  # A library may give that name to something else later.
    hooks = vars(trainer_class).get(_HOOKS, ())
    replace(trainer_class, _HOOKS, ((hook, failure_reporter()), *hooks))
    if not hooks:

        @wraps(trainer_class, "train")
        def _train(call: Call) -> Any:
            with session.begin(call[0]) as own, contextlib.ExitStack() as stack:
                for each, give_up in getattr(trainer_class, _HOOKS):
                    try:
                        stack.enter_context(contextlib.contextmanager(each)(call, own))
                    except UnknownParameter as error:  # The other guards' hooks still run.
                        give_up(TypeError(f"train has no argument {error.args[1]!r}"))
                    if own.outcome:
                        return own.outcome
                return call()


def sessions_with(**attributes: Any) -> Iterator[tuple[Any, session.TrainingSession]]:
    """Yield each Trainer that has this very state or callback handler, with its session."""
    for trainer, own in session.known():
        has_them = all(getattr(trainer, name, None) is value for name, value in attributes.items())
        if has_them and own is session.of(trainer):
            yield trainer, own


def as_given(path: Path, given: str | os.PathLike[str]) -> str:
    """Spell `path` as upstream would. It lies in `given`, unless the ranks disagreed."""
    same = absolute(path.parent) == absolute(given)
    return os.path.join(given, path.name) if same else str(path)
