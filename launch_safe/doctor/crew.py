"""The doctor's ranks as a team whose every wait has an end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from launch_safe.distributed.group import Group, PerNode, StoreGroup
from launch_safe.distributed.job import current_job
from launch_safe.distributed.store import Store
from launch_safe.doctor.findings import Facts, hosts_by
from launch_safe.doctor.isolate import Child, Work
from launch_safe.protocol.codec import Name
from launch_safe.util.messages import listed

# Beyond the time that a step itself may take. The others get twice that, so rank 0 speaks first.
_SLACK = 20.0


class Crew:
    def __init__(self, timeout: float) -> None:
        self.job, self.timeout = current_job(), timeout
        job = self.job
        self.team = StoreGroup(job, "doctor", job.rounds.under(Name("doctor"))) if job else Group()
        self.rank, self.size = self.team.rank, self.team.size
        self.node, self.leads_node = self.team.node, self.team.leads_node
        self.memory: Store | None = (
            job.root.under(Name("doctor")) if job else None
        )  # outlasts a restart

    def agree(
        self, step: str, value: Any, decide: Callable[[list[Any]], Any], seconds: float = 0
    ) -> Any:
        """Rank 0 decides from the values that are not None, in the order of the ranks."""
        if self.job:
            slack = 2 * _SLACK if self.rank else _SLACK
            self.team.timeout = (seconds or self.timeout) + slack
        return self.team.exchange(step, value, lambda got: decide([got[r] for r in sorted(got)]))

    def collect(self, step: str, value: Any = None, seconds: float = 0) -> list[Any]:
        """Wait for all ranks. Rank 0 gets their values, and the others an empty list."""
        values: list[Any] = []
        self.agree(step, value, values.extend, seconds)
        return values

    def assign(self, step: str, value: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Each node's leader gives a value and gets its own part of the decision."""

        def parts(values: list[Any]) -> PerNode:
            return PerNode(dict(enumerate(decide([v for _, v in sorted(values)]))), True)

        return self.agree(step, [self.node, value] if self.leads_node else None, parts)

    def watch(self, child: Child, name: str, seconds: float) -> Facts:
        """Wait for this rank's child, or until any rank's has failed."""
        keys = self.job.rounds.under(Name("doctor/failed")) if self.job else None
        facts = child.watch(seconds, lambda: bool(keys and keys.has(name)), self.rank == 0)
        if keys and "done" not in facts:
            keys.set(name)
        return {**facts, "who": self.team.name}

    def together(self, name: str, work: Work, seconds: float) -> list[Facts]:
        """Run `work` in a child of every rank. Rank 0 gets what each has yielded."""
        with Child(work) as child:
            return self.collect(f"finish {name}", self.watch(child, name, seconds), seconds)


def failure(results: list[Facts], seconds: float) -> str | None:
    """What went wrong in `Crew.together`: the cause before what it did to the other ranks."""
    errors = sorted((r for r in results if "error" in r), key=lambda r: r.get("collateral", False))
    if errors:
        return f"{errors[0]['who']} failed while {errors[0]['stage']}: {errors[0]['error']}"
    stages = hosts_by((r["stage"], r["who"]) for r in results if "done" not in r)
    stuck = [f"{listed(who)} still {stage}" for stage, who in reversed(stages.items())]
    return f"no end after {seconds:g} s, with {'; '.join(stuck)}" if stuck else None
