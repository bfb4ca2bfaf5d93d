"""launch-safe's own settings, beside Accelerate's."""

from __future__ import annotations

from dataclasses import dataclass

from launch_safe.guards import GUARDS

DEFAULT_JOIN_TIMEOUT = 900.0
DEFAULT_MAX_REQUEUES = 100
DEFAULT_HANG_WARNING = 300.0


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    json: bool = False
    via: str = "direct"
    join_timeout: float | None = None
    no_guard: tuple[str, ...] = ()
    save_on_each_node: str = "auto"
    checksums: bool = False
    stop_after: float | None = None
    save_before: float | None = None
    save_every: float | None = None
    requeue: bool = False
    max_requeues: int = DEFAULT_MAX_REQUEUES
    resume: bool = False
    hang_warning: float | None = None
    hang_timeout: float | None = None
    state_dir: str | None = None
    preload: bool = False
    raw_output: bool = False

    @property
    def guards(self) -> list[str]:
        return [name for name in GUARDS if not {name, "all"} & set(self.no_guard)]
