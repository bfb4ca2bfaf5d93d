#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00

# Usage: sbatch ddp.sbatch train.py [arguments]
# Load your modules and activate your Python environment here.

# One launcher per node, and one rank per GPU. srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" launch-safe "$@"
