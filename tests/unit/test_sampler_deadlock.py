"""A look at the main thread's stack survives a garbage collection that is due just then."""

import subprocess
import sys

# Each round leaves a `threading.local` as garbage, and moves the collection on by one allocation.
SCRIPT = """
import gc, threading
from launch_safe.guards import progress

for threshold in range(1, 30):
    gc.collect()
    gc.disable()
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(gc.get_count()[0] + threshold)
    gc.enable()
    assert progress._current_frames() and gc.isenabled()
gc.disable()
assert progress._current_frames() and not gc.isenabled()
"""


def test_a_collection_does_not_deadlock_the_rank():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=60).returncode == 0
