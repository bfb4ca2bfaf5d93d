"""A rank without torch, which ends when `end-<attempt>` appears."""

import os
import time
from pathlib import Path

from common import record

record()
while not Path(f"end-{os.environ['LAUNCH_SAFE_ATTEMPT']}").exists():
    time.sleep(0.05)
