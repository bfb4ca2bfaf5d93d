"""Claims the working folder, as another job that saves there would."""

import time
from pathlib import Path

from launch_safe.checkpoint import dir_lock

dir_lock.acquire(Path("."), "another run")
time.sleep(99)
