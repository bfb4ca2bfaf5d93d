"""The files that launch-safe adds to a checkpoint for an exact resume. None is essential."""

from launch_safe.checkpoint.layouts.base import Layout, Role

FINGERPRINT = "launch-safe-fingerprint.json"


def position_file(rank: int) -> str:
    return f"launch-safe-position-{rank}.json"


class RecordsLayout(Layout):
    files = {
        r"launch-safe-position-(?P<rank>[0-9]+)\.json": Role.RECORD | Role.POSITION,
        r"launch-safe-fingerprint\.json": Role.RECORD,
    }
