"""A rank with a child that waits to be ended. `fail-<rank>` makes it exit with that file's code."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from common import RANK, record

if "--stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *_: Path(f"usr1-{RANK}").touch())
record(child=subprocess.Popen(["sleep", "300"]).pid)
order = Path(f"fail-{RANK}")
while not (order.exists() and order.read_text()):
    time.sleep(0.05)
sys.exit(int(order.read_text()))
