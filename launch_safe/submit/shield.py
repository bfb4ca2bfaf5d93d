"""`shield.py PROGRAM...` runs an MPI daemon that does not see the SIGTERM of a job that ends.

Slurm sends it to the launchers too. The daemon would kill them a second later, in mid-save.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.execvp(sys.argv[1], sys.argv[1:])
