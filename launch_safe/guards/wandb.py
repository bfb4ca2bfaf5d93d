"""The `resume` and `progress` guards for Weights & Biases.

The launcher names the run in `WANDB_RUN_ID`, so that all attempts draw one curve. Left at that,
a script that opens several runs, one per fold or per rank, would pour them all into it.
"""

import contextlib
import io
import os
import sys
from typing import Any

from launch_safe.guards.patching import Call, wraps
from launch_safe.protocol import reports, shm, variables

_OWN_CHOICE = ("id", "resume", "resume_from", "fork_from")


def one_curve_each(module: Any) -> None:
    run = os.environ.get(variables.RUN)
    if not run or os.environ.get("WANDB_RUN_ID") != run:
        return
    # wandb reads them once, for all runs of the process. Each `init` gets them as arguments.
    del os.environ["WANDB_RUN_ID"]
    resume = os.environ.pop("WANDB_RESUME", None)

    @wraps(module, "init")
    def _init(call: Call) -> Any:
        named = {"WANDB_RUN_ID", "WANDB_SWEEP_ID"} & os.environ.keys()
        kwargs = call.kwargs
        settings = kwargs.get("settings")
        in_settings = dict(settings).get("run_id") if settings else None
        if not named and not in_settings and all(kwargs.get(k) is None for k in _OWN_CHOICE):
            shared = shm.of_rank()  # It counts the runs of all of the rank's processes.
            rank, number = int(os.environ.get("RANK", 0)), shared.tracker_runs
            shared.tracker_runs += 1
            own = f"{run}-{rank}-{number}" if rank or number else run
            kwargs.update(id=own, resume=os.environ.get("WANDB_RESUME", resume))
        return call()


def fold_lost_peers(module: Any) -> None:
    """Silence wandb's `excepthook`, which prints each traceback, on ranks that only lost a peer."""

    @wraps(module, "init")
    def _init(call: Call) -> Any:
        run, theirs = call(), sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            folds = reports.is_collateral(error) and variables.PARENT in os.environ
            with contextlib.redirect_stderr(io.StringIO() if folds else sys.stderr):
                theirs(kind, error, traceback)

        sys.excepthook = excepthook
        return run
