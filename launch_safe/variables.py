"""The environment variables that pass between launchers and ranks."""

# Public. Each of our flags can be set as PREFIX + its name.
PREFIX = "LAUNCH_SAFE_"
NO_GUARD = PREFIX + "NO_GUARD"
SAVE_ON_EACH_NODE = PREFIX + "SAVE_ON_EACH_NODE"
CHECKSUMS = PREFIX + "CHECKSUMS"

# Private: these may change in any release.
PRIVATE_PREFIX = "_" + PREFIX
JOB = PRIVATE_PREFIX + "JOB"  # JSON: where the store is, and this rank's node
REPORTS = PRIVATE_PREFIX + "REPORTS"  # the folder in which ranks leave reports for their launcher
STEP = PRIVATE_PREFIX + "STEP"  # the Slurm step and MPI job that a rank belongs to
RUN = PRIVATE_PREFIX + "RUN"  # the same in all ranks of one launch, and in no others
STARTED = PRIVATE_PREFIX + "STARTED"  # JSON: set for launchers that another launcher started
