"""When to stop for a deadline, going by how long steps, evaluations and saves have taken."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

# Until a save has been timed: weights and Adam's state, written to a busy network disk.
_BYTES_PER_PARAMETER, _BYTES_PER_SECOND = 14, 200e6


@dataclass
class Pace:
    save_before: float | None = None  # the user's margin
    longest_save: float = 0.0
    longest_evaluation: float = 0.0
    parameters: int = 0
    span: float = 0.0  # the seconds from the launch to the deadline
    steps: deque[float] = field(default_factory=lambda: deque(maxlen=200))

    @property
    def save(self) -> float:
        guess = self.parameters * _BYTES_PER_PARAMETER / _BYTES_PER_SECOND
        return self.longest_save or min(guess, self.span / 4)

    @property
    def last_call(self) -> float:
        """The time to keep for a save, and for the job to end and requeue itself."""
        return self.save_before or 1.5 * self.save + min(max(self.span / 50, 10), 60)

    def must_stop(
        self, left: float, ahead: int, steps_to_go: int | None = None, evaluates: bool = False
    ) -> bool:
        """Whether to stop now, with `left` seconds, and not after `ahead` more steps.

        `evaluates`: an evaluation falls within those steps.
        """
        mean = sum(self.steps) / len(self.steps) if self.steps else 0.0
        evaluation = self.longest_evaluation if evaluates else 0.0
        if steps_to_go is not None and self.steps:
            to_the_end = steps_to_go * mean + evaluation + self.longest_save
            if 1.05 * to_the_end < left:
                return False
        until_next = ahead * mean + max(self.steps, default=0.0) + evaluation
        return left < self.last_call + (0 if self.save_before else until_next)
