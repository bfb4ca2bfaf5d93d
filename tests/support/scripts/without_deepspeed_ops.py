"""Runs a script, and keeps DeepSpeed from building its ops: without_deepspeed_ops.py SCRIPT...

The build takes a minute, and ranks on several nodes do not use what it builds.
"""

import runpy
import sys

import deepspeed

deepspeed.ops.__compatible_ops__.clear()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
