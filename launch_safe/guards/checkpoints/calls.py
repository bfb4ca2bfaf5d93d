"""Which call of `train()` in the run's earlier attempts this one is.

Counting is not enough: a script may skip the folds or stages that it has finished.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from typing import Any

from launch_safe.coordination import brief
from launch_safe.messages import warn
from launch_safe.paths import absolute
from launch_safe.runs import stamps

_SETTINGS = ("seed", "learning_rate", "max_steps", "num_train_epochs")


def mark(trainer: Any) -> str:
    """Tells trainings apart. It fetches no sample, which could use up random numbers."""
    data = trainer.train_dataset
    facts = [getattr(trainer.args, name) for name in _SETTINGS]
    with contextlib.suppress(Exception):  # A dataset can be anything.
        facts += [getattr(data, "_fingerprint", None), len(data)]
        facts.append(data[:2] if type(data) is list else list(getattr(data, "indices", ())[:64]))
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(facts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def recall(number: int, output_dir: str, own_mark: str) -> dict[str, Any]:
    """On rank 0: the call's number, what it had done, and the other folders to look in."""
    told, here = brief.current(), absolute(output_dir)
    calls = {int(n): call for n, call in told.calls.items()}

    def likeness(n: int) -> tuple[bool, bool, bool]:
        folders = calls[n]["folders"]
        alike = stamps.masked(here) in map(stamps.masked, folders)
        return here in folders, alike, calls[n].get("mark") == own_mark

    later = sorted(n for n in calls if n >= number)
    number = max(later, key=likeness) if number in calls else number
    if number not in calls:
        return {"number": number, "elsewhere": [], "since": 0, "saved": None, "ended": None}
    known, (same_folder, alike, same_mark) = calls[number], likeness(number)
    is_new = not any(here in call["folders"] for call in calls.values())
    ended = known.get("ended")
    # To take an ended call for this one would be to skip a training.
    ours = same_mark and alike if ended is not None else same_folder or is_new
    if ended is not None and same_folder and not ours:
        warn(f"an earlier attempt trained in {here} with other data or settings. This starts anew.")
    elif ended is not None and ours and sum(likeness(n) == likeness(number) for n in later) > 1:
        warn(
            f"this train() is taken for call {number}, which has ended. If the script skips what "
            "it has finished, that is wrong: give each training a folder of its own."
        )
    return {
        "number": number,
        "anew": ended is not None and not ours,
        "elsewhere": known["folders"] if ours and is_new and told.certain else [],
        "since": known.get("since", 0),
        "saved": known.get("saved") if ours else None,
        "ended": ended if ours else None,
        "folder": (known.get("in") or known["folders"])[0],
    }
