"""Carries Trainer's figures and its callbacks' state through a resume.

Upstream starts its sums again, so the first logged loss covers too few steps. Before 5.x it
divides the loss of the resumed steps by all steps. It saves only rank 0's callbacks, from 4.41 on.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from launch_safe.protocol.training import Figures
from launch_safe.runtime.session import TrainingSession

_SUMS = """_total_loss_scalar _globalstep_last_logged _initial_global_step
    _initial_num_input_tokens_seen _total_train_tokens""".split()  # The last one is TRL's.
_PATIENCE = "early_stopping_patience_counter"

CallbackStates = list[tuple[str, dict[str, object]]]


class Sums:
    def __init__(self, trainer: Any, own: TrainingSession) -> None:
        self._trainer, self._session, self._began = trainer, own, time.time()
        self._loss: Any = None  # Before 5.x, the loop has this tensor in a local variable.
        self._saved_loss = 0.0  # that is yet to be added to it
        self.earlier_seconds = 0.0
        self._flos: tuple[float, float] | None = None

    def begin(self, saved: Figures | None, takes_steps: bool) -> None:
        """Call it when upstream has set its sums to zero."""
        trainer, self._began = self._trainer, time.time()
        self._loss = vars(trainer).get("_tr_loss")
        if not saved:
            return
        vars(trainer).update({n: v for n, v in saved.attributes.items() if n in _SUMS})
        self.earlier_seconds = saved.seconds
        if saved.flos:
            trainer.state.total_flos, trainer.current_flos = saved.flos
        if self._loss is not None:
            self._loss += saved.loss
        elif takes_steps:
            self._saved_loss = saved.loss
        else:
            trainer._total_loss_scalar += saved.loss

    def step_end(self, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `_maybe_log_save_evaluate`."""
        self._loss = args[0] if args else kwargs["tr_loss"]
        if self._saved_loss:
            self._loss += self._saved_loss
            self._saved_loss = 0.0
        return upstream(*args, **kwargs)

    def store_flos(self, upstream: Callable[[], None]) -> None:
        """Note what the save of a stop adds up early: in float32, the order of the sum shows."""
        if self._session.interrupted:
            self._flos = float(self._trainer.state.total_flos), float(self._trainer.current_flos)
        upstream()

    def figures(self) -> Figures:
        own = vars(self._trainer)
        sums = {name: own[name] for name in _SUMS if isinstance(own.get(name), (int, float))}
        seconds = self.earlier_seconds + time.time() - self._began
        return Figures(0.0 if self._loss is None else float(self._loss), seconds, sums, self._flos)


def callback_states(trainer: Any) -> CallbackStates:
    upstream, states = sys.modules["transformers.trainer_callback"], []
    for callback in trainer.callback_handler.callbacks:
        attributes = {}
        if issubclass(type(callback), getattr(upstream, "ExportableState", ())):
            with contextlib.suppress(Exception):  # Upstream asks this of rank 0's alone.
                attributes = json.loads(json.dumps(dict(callback.state()["attributes"])))
        elif isinstance(callback, upstream.EarlyStoppingCallback):
            attributes = {_PATIENCE: getattr(callback, _PATIENCE)}
        states.append((type(callback).__name__, attributes))
    return states


def restore_callbacks(trainer: Any, saved: CallbackStates) -> None:
    """Restore their counters alone: the script has just given them the arguments it wants."""
    left = list(trainer.callback_handler.callbacks)
    for name, attributes in saved:
        places = (n for n, callback in enumerate(left) if type(callback).__name__ == name)
        if (place := next(places, None)) is not None:
            vars(left.pop(place)).update(attributes)
