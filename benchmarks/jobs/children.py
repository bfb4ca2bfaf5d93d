"""Prints how long a Python child of this rank takes to start, and how long without the stub."""

import os
import statistics
import subprocess
import sys
import time


def start(env: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began


bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
pairs = [(start(dict(os.environ)), start(bare)) for _ in range(100)]
print("result", *map(statistics.median, zip(*pairs)))
