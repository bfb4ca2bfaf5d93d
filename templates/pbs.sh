#!/bin/bash
# PBS Pro or OpenPBS, through Open MPI, MPICH or Intel MPI.
# Usage: name your script in the last line, then qsub pbs.sh
#PBS -N train
#PBS -l select=2:ncpus=8:ngpus=2:mpiprocs=1
#PBS -l place=scatter
#PBS -l walltime=4:05:00
#PBS -j oe

cd "$PBS_O_WORKDIR" || exit
# Load your modules and activate your Python environment here.

# Save and stop before the walltime, with exit code 75. Submit the job again to resume.
export LAUNCH_SAFE_STOP_AFTER=4h LAUNCH_SAFE_RESUME=true
exec launch-safe mpirun -hostfile "$PBS_NODEFILE" -- train.py
