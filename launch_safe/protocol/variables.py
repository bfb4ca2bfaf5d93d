"""The environment variables that pass between processes. The stub imports this: keep it light."""

import os

# Public. Each of our flags can be set as PREFIX + its name.
PREFIX = "LAUNCH_SAFE_"
NO_GUARD = PREFIX + "NO_GUARD"
SAVE_ON_EACH_NODE = PREFIX + "SAVE_ON_EACH_NODE"
CHECKSUMS = PREFIX + "CHECKSUMS"
STATE_DIR = PREFIX + "STATE_DIR"
DEBUG = PREFIX + "DEBUG"
RUN = PREFIX + "RUN_ID"  # the same in all ranks and attempts of one run, and in no others
ATTEMPT = PREFIX + "ATTEMPT"  # from 0, over restarts and requeues

# Private: these may change in any release. From a launcher to its ranks:
PRIVATE_PREFIX = "_" + PREFIX
CONFIG = PRIVATE_PREFIX + "CONFIG"  # a `config.RankConfig`
REPORTS = PRIVATE_PREFIX + "REPORTS"  # the folder for report files and shared memory
PARENT = PRIVATE_PREFIX + "PARENT"  # the pid of a launcher that prints its ranks' tracebacks
PRELOAD = PRIVATE_PREFIX + "PRELOAD"  # a `config.PreloadConfig`: import, and fork the ranks
STEP = PRIVATE_PREFIX + "STEP"  # the scheduler's step and the MPI job that a rank belongs to

# From a rank to its children:
OWNER = PRIVATE_PREFIX + "OWNER"  # the pid of the Python process that is the rank
NO_RANK = "starter"  # the OWNER of a process that only starts the ranks
JOINED = PRIVATE_PREFIX + "JOINED"  # the pid of a process in the job's gloo group

# To a launcher, from whatever started it:
STARTED = PRIVATE_PREFIX + "STARTED"  # set for launchers that another launcher started
SUPERVISED = PRIVATE_PREFIX + "ATTENDED"  # the job's id, and the pid of its batch supervisor
STEP_START = PRIVATE_PREFIX + "STEP_START"  # a `steps.StepStart`, from the srun wrapper
OUTPUT = PRIVATE_PREFIX + "OUTPUT"  # a list of `streams.Destination`: where a wrapper's output goes


def guard_is_on(guard: str) -> bool:
    off = os.environ.get(NO_GUARD, "").split(",")
    return guard not in off and "all" not in off
