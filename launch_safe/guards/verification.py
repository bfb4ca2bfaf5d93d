"""What Trainer and hand-written loops share of the `verify` guard: the record, and the verdicts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Optional

from launch_safe.checkpoint import records
from launch_safe.checkpoint.layouts.records import FINGERPRINT
from launch_safe.distributed.group import Group
from launch_safe.guards import fingerprint, tensors
from launch_safe.protocol import codec, training
from launch_safe.protocol.training import Comparison, Fingerprint, RankSamples
from launch_safe.runtime import digests
from launch_safe.util.messages import counted, listed

_MOST_NAMED = 3

# This rank's parts of the tensors, and the schedule if the checkpoint has one.
Describe = Callable[[], tuple[list[tensors.Part], Optional[dict[str, object]]]]


def record(
    group: Group, folder: Path, describe: Describe, settings: Callable[[], dict[str, str]]
) -> None:
    """Add the fingerprint to a save. All of `group` call it."""
    whole, own = training.Samples(), None
    try:
        parts, schedule = describe()
        whole = fingerprint.samples(part for part in parts if not part.is_split)
        split = fingerprint.samples(part for part in parts if part.is_split)
        digest = digests.digest(codec.dumps(whole).encode()) if group.size > 1 else None
        own = RankSamples(split, digest or "")
    except Exception as error:  # A model can be anything, and the save matters more.
        text = (
            f"warning: the checkpoints get no fingerprint, so a resume is not verified: {error!r}"
        )
        group.say_once(text, topic="no fingerprint")

    def write(given: dict[int, RankSamples]) -> bool:
        if is_complete := len(given) == group.size:
            found = fingerprint.merged([whole, *(each.split for each in given.values())])
            agree = len({each.whole for each in given.values()}) == 1
            records.write(
                folder / FINGERPRINT, Fingerprint(found, group.size, agree, schedule, settings())
            )
        return is_complete

    group.agree(training.SAMPLE_TENSORS, own, write)


def united(given: dict[int, Comparison]) -> Comparison:
    fields = [vars(each) for each in given.values()]
    return Comparison(
        **{
            k: list(dict.fromkeys(n for each in fields for n in each[k]))
            for k in vars(Comparison())
        }
    )


def in_both(first: Comparison, second: Comparison) -> Comparison:
    later = vars(second)
    return Comparison(**{k: [n for n in v if n in later[k]] for k, v in vars(first).items()})


def lost(found: Comparison) -> str:
    """Name what has been trained and is not back; nothing if all is."""
    parts = [f"the values of {_named(found.weights, 'trainable weight')}"] if found.weights else []
    if found.optimizer:
        parts.append(f"the optimizer's state for {_named(found.optimizer, 'weight')}")
    return " or ".join(parts)


def refusal(path: Path, missing: str) -> str:
    return (
        f"cannot resume from {path}: the load has not brought back {missing}, so their training "
        "would be lost. The checkpoint is unchanged. If the script changes them on purpose, pass "
        "--no-guard verify."
    )


def warnings(path: Path, found: Comparison) -> list[str]:
    texts = []
    if missing := lost(found):
        texts.append(f"loading {path} has not brought back {missing}.")
    if found.frozen:
        texts.append(
            f"the model has other values in {_named(found.frozen, 'frozen weight')} than when "
            f"{path} was saved. Check the base model, and seed the parts that are new."
        )
    if found.schedule:
        texts.append(f"the schedule is not that of {path}: {listed(found.schedule)}.")
    return texts


def _named(names: list[str], noun: str) -> str:
    return f"{counted(len(names), noun)} ({listed(names, _MOST_NAMED)})"
