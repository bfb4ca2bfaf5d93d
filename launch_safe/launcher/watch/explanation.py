"""The report of a failed attempt, as the lead prints and records it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from launch_safe.coordination.stacks import Frame
from launch_safe.launcher.liaison import Verdict
from launch_safe.launcher.watch import failures, likeness
from launch_safe.launcher.watch.failures import Account, Failure
from launch_safe.launcher.watch.ranks import Sign
from launch_safe.messages import say


def explain(
    verdict: Verdict, accounts: Sequence[Account], outlook: str, lost: bool
) -> dict[str, Any]:
    """Print the report, and return the fields of its event."""
    first = Failure(**verdict.failure) if verdict.failure else None
    failures.report(first, accounts)
    cause = _show_stragglers(accounts) if first and first.timed_out else ""
    if not lost or first:  # A loss is told at once.
        say(f"{verdict.text}{first.when if first else ''}{cause}; {outlook}")
    facts = ("rank", "host", "step", "type", "place")  # A message could hold a secret.
    known = {key: getattr(first, key) for key in facts} if first else {}
    return {"reason": verdict.text + cause, "code": verdict.code, **known}


def _show_stragglers(accounts: Sequence[Account]) -> str:
    """Print the stacks of the ranks that did not come, and return a clause that names them."""
    failed = {data["rank"] for account in accounts for data in account.failures}
    signs = [Sign(**data) for account in accounts for data in account.signs]
    found = {r: [Frame(*f) for f in frames] for a in accounts for r, frames in a.stacks}
    groups = likeness.groups([sign for sign in signs if sign.rank not in failed], found)
    say(likeness.details(groups))
    if absent := [group for group in groups if not group.is_blocked] or groups:
        return f" while {likeness.headline(absent)}"
    return ""
