"""Acts inside the ranks of a script that the tests cannot edit. PLANT says how.

`record`: each rank says who it is, and exits before the script starts.
`faults`: rank 1 is killed as it saves step 8, and in the next attempt asks for a stop at step 12.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

SUPPORT = Path(__file__).parents[1]


def at_save(event, details):
    if event != "os.mkdir":
        return
    point = os.environ["LAUNCH_SAFE_ATTEMPT"], os.path.basename(details[0])
    if point == ("0", "checkpoint-8"):
        os.kill(os.getpid(), signal.SIGKILL)
    if point == ("1", "checkpoint-12"):
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(1)


runpy.run_path(str(SUPPORT / "fast_imports" / "sitecustomize.py"))
scripts = ("trl/scripts/sft.py", "axolotl.cli.train", "llamafactory/launcher.py")
if any(word.endswith(scripts) for word in sys.orig_argv[1:4]):
    if os.environ.get("PLANT") == "record":
        runpy.run_path(str(SUPPORT / "scripts" / "common.py"))["record"]()
        os._exit(0)
    if os.environ.get("PLANT") == "faults" and os.environ["RANK"] == "1":
        sys.addaudithook(at_save)
