"""The environment variables that pass between launchers and ranks."""

# Public. Each of our flags can be set as PREFIX + its name.
PREFIX = "LAUNCH_SAFE_"
NO_GUARD = PREFIX + "NO_GUARD"
SAVE_ON_EACH_NODE = PREFIX + "SAVE_ON_EACH_NODE"
CHECKSUMS = PREFIX + "CHECKSUMS"
STATE_DIR = PREFIX + "STATE_DIR"
RUN = PREFIX + "RUN_ID"  # the same in all ranks and attempts of one run, and in no others
ATTEMPT = PREFIX + "ATTEMPT"  # from 0, over restarts and requeues

# Private: these may change in any release.
PRIVATE_PREFIX = "_" + PREFIX
JOB = PRIVATE_PREFIX + "JOB"  # JSON: where the store is, and this rank's node
BRIEF = PRIVATE_PREFIX + "BRIEF"  # JSON: when to save and stop, and what earlier attempts did
REPORTS = PRIVATE_PREFIX + "REPORTS"  # the folder in which ranks leave reports for their launcher
PARENT = PRIVATE_PREFIX + "PARENT"  # the pid of a launcher that prints its ranks' tracebacks
OWNER = PRIVATE_PREFIX + "OWNER"  # the pid of the Python process that is the rank; see `deaths`
PRELOAD = PRIVATE_PREFIX + "PRELOAD"  # JSON: this process is to import, and fork the ranks
STEP = PRIVATE_PREFIX + "STEP"  # the Slurm step and MPI job that a rank belongs to
STARTED = PRIVATE_PREFIX + "STARTED"  # JSON: set for launchers that another launcher started
