#!/bin/bash
# IBM Spectrum LSF, through Open MPI, MPICH or Intel MPI.
# Usage: name your script in the last line, then bsub <lsf.sh
#BSUB -J train
#BSUB -n 2
#BSUB -R "span[ptile=1] affinity[core(8)]"
#BSUB -gpu "num=2"
#BSUB -W 4:05
#BSUB -o train-%J.log

# Load your modules and activate your Python environment here.

# Save and stop before the run limit, with exit code 75. Submit the job again to resume.
export LAUNCH_SAFE_STOP_AFTER=4h LAUNCH_SAFE_RESUME=true
exec launch-safe mpirun -hostfile "$LSB_DJOB_HOSTFILE" -- train.py
