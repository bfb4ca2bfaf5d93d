"""The value of --resume-args. The wrappers import this: keep it light."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

PLACEHOLDER = "{checkpoint}"
HOW_TO_GIVE = (
    f"Name the script's own option for that, as in --resume-args '--from {PLACEHOLDER}', or pass "
    "--resume-args '' if it finds its checkpoints itself"
)


def split(text: str) -> tuple[str, ...]:
    if other := re.search(r"\{(?!checkpoint\})\w*\}", text):
        raise ValueError(f"write {PLACEHOLDER} for the path, and not {other[0]}")
    return tuple(shlex.split(text))


def filled(words: Sequence[str], checkpoint: str) -> list[str]:
    return [word.replace(PLACEHOLDER, checkpoint) for word in words]
