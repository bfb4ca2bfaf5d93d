"""What a check concludes from its measurements, and on which hosts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from launch_safe.protocol.codec import TextEnum

T = TypeVar("T")


class Severity(TextEnum):
    PROBLEM = "problem"  # Only this one fails the doctor.
    WARNING = "warning"
    NOTE = "note"


PROBLEM, WARNING, NOTE = Severity


@dataclass(frozen=True)
class Finding:
    severity: Severity
    check: str
    text: str
    fix: str
    hosts: list[str] = field(default_factory=list)


def has_problem(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == PROBLEM for finding in findings)


def hosts_by(pairs: Iterable[tuple[T, str]]) -> dict[T, list[str]]:
    """Return the hosts that have each value, the most common value first."""
    found: dict[T, dict[str, None]] = {}
    for value, host in pairs:
        found.setdefault(value, {})[host] = None
    return {value: list(found[value]) for value in sorted(found, key=lambda v: -len(found[v]))}
