"""The environments that the test cluster gave the tasks of some commands.

e2e/test_recorded_environments.py checks that it still gives them.
"""

import json
from pathlib import Path

RECORDED = json.loads((Path(__file__).parent / "data" / "task-environments.json").read_text())


def tasks_of(name):
    """Each task's host and variables, in the order of the tasks."""
    return [
        (task["host"], dict(word.split("=", 1) for word in task["env"].split()))
        for task in RECORDED[name]["tasks"]
    ]
