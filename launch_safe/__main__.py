import os
import sys

from launch_safe.cli import main

# `-m` puts the working folder first, where a script's `queue.py` would hide the standard one.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))
main()
