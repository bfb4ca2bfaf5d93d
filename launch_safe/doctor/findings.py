"""What a check concludes from its measurements.

The doctor's flags, as they travel to its ranks.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Facts = dict[str, Any]  # JSON data

# Only a problem fails the doctor.
PROBLEM, WARNING, NOTE = SEVERITIES = ("problem", "warning", "note")


@dataclass(frozen=True)
class Finding:
    severity: str
    check: str
    text: str
    fix: str
    hosts: list[str] = field(default_factory=list)


def has_problem(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == PROBLEM for finding in findings)


def hosts_of(records: Iterable[Facts]) -> list[str]:
    return list(dict.fromkeys(record["host"] for record in records))


def hosts_by(pairs: Iterable[tuple[T, str]]) -> dict[T, list[str]]:
    """The hosts that have each value, the most common value first."""
    found: dict[T, dict[str, None]] = {}
    for value, host in pairs:
        found.setdefault(value, {})[host] = None
    return {value: list(found[value]) for value in sorted(found, key=lambda v: -len(found[v]))}


@dataclass(frozen=True)
class Settings:
    output_dir: str = "."
    drill: bool = False
    json: bool = False
    min_free: float = 1.0  # GB
    timeout: float = 60.0

    def dumps(self) -> str:
        return json.dumps(asdict(self))
