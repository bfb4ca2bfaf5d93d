#!/bin/bash
# FSDP2 under srun.
# Usage: launch-safe template fsdp.yaml >fsdp.yaml
#        sbatch fsdp.sbatch train.py [arguments]
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

trap 'export LAUNCH_SAFE_STOP_ASKED=1' USR1  # SIGUSR1 asks to save and stop, even this early.
# Load your modules and activate your Python environment here.

export LAUNCH_SAFE_REQUEUE=${LAUNCH_SAFE_REQUEUE:-true}
trap '' USR1
exec launch-safe srun -- --config_file fsdp.yaml "$@"
