"""Prints 1 GB, and the launcher's memory in MB after the first tenth of it and at the end."""

import os
import time

import psutil

LINES = ("x" * 99 + "\n").encode() * 1000
ours = psutil.Process()
launcher = psutil.Process(os.getppid())


def memory() -> float:
    """With its helpers. Pages that they share count once."""
    helpers = [child for child in launcher.children() if child.cmdline() != ours.cmdline()]
    return sum(process.memory_full_info().pss for process in (launcher, *helpers)) / 1e6


readings = []
for number in range(5000):
    os.write(1, LINES)
    if number in (500, 4999):
        readings.append(memory())
if os.environ["RANK"] == "0":
    os.write(2, f"result {readings[0]} {readings[1]}\n".encode())
time.sleep(1)
