#!/bin/bash
# Each launcher in an Apptainer or Singularity container.
# Usage: sbatch apptainer.sbatch train.py [arguments]
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

trap 'export LAUNCH_SAFE_STOP_ASKED=1' USR1  # SIGUSR1 asks to save and stop, even this early.
# Put launch-safe on the PATH here. The image needs its own copy, beside torch.

image=${IMAGE:-train.sif}
# The run's record must outlast the container, whose home folder may not.
export LAUNCH_SAFE_STATE_DIR=${LAUNCH_SAFE_STATE_DIR:-$PWD/.launch-safe}
export LAUNCH_SAFE_REQUEUE=${LAUNCH_SAFE_REQUEUE:-true}
trap '' USR1
exec launch-safe srun --prefix "apptainer exec --nv $(printf %q "$image")" -- "$@"
