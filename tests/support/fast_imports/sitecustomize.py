"""Halves the time that a test's process takes to import torch and transformers, and to exit.

The garbage collector searches the objects of those imports many times, and again at exit. Here it
leaves out whatever exists while an import runs. launch-safe's own command runs unchanged.
"""

import gc
import os
import sys


def _freeze_during_imports(phase, info):
    if phase == "start" and info["generation"] < 2:  # `gc.collect()` still collects.
        frame = sys._getframe()
        while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            gc.freeze()


_command = getattr(sys, "orig_argv", [sys.executable, *sys.argv])[1:3]
if not {"launch-safe", "launch_safe"} & set(map(os.path.basename, _command)):
    gc.set_threshold(20_000)
    gc.callbacks.append(_freeze_during_imports)
