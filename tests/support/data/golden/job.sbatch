#!/bin/bash
#SBATCH -N4
#SBATCH --gpus-per-node=8
#SBATCH -J"my run"
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --requeue

trap 'export LAUNCH_SAFE_STOP_ASKED=1' USR1  # SIGUSR1 asks to save and stop, even this early.
export _LAUNCH_SAFE_LINK="$SLURM_JOB_ID "'[["-N4", "--gpus-per-node=8", "-Jmy run"], "", 0]'
export SLURM_EXPORT_ENV=ALL  # What the job has, its launchers get.
set -m  # Keeps the commands below from `scancel --full --signal`.
module load cuda

type launch-safe &>/dev/null || PATH=$PATH:/env/bin

export LAUNCH_SAFE_REQUEUE=${LAUNCH_SAFE_REQUEUE:-true}
trap '' USR1
exec launch-safe srun '--prefix=env A=1' -- train.py 'a b' $'x\x0a#SBATCH'
