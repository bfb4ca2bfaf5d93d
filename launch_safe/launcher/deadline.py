"""Keeps the job's deadline in the orders. Slurm is asked again, since limits get extended."""

from __future__ import annotations

import math
import os
import threading
import time

from launch_safe.coordination.board import Desk
from launch_safe.submit import slurm_job

_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 1800.0


def follow(desk: Desk, own: float | None) -> None:
    """`own`: the time that `--stop-after` gives."""
    desk.orders.deadline = own or 0

    def run() -> None:
        # A thousand one-task jobs that never train should not each put a question to Slurm.
        while not any(board.call or board.longest_step for board in desk.boards.values()):
            time.sleep(0.1)
        slurms = math.inf
        while True:
            slurms = slurm_job.end_time(os.environ) or slurms
            deadline = min(slurms, own or math.inf)
            desk.orders.deadline = deadline if deadline < math.inf else 0
            time.sleep(min(max((slurms - time.time()) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    if "SLURM_JOB_ID" in os.environ:
        threading.Thread(target=run, daemon=True).start()
