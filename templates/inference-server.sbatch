#!/bin/bash
# A trainer on all nodes but the last, which serves a model to it at SERVER_URL.
# Usage: sbatch inference-server.sbatch train.py [arguments]
#SBATCH --job-name=train
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

trap 'export LAUNCH_SAFE_STOP_ASKED=1' USR1  # SIGUSR1 asks to save and stop, even this early.
# Load your modules and activate your Python environment here.

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1)
port=8000
# The server ends with the job. To stop only the trainer, use `scancel --batch --signal=USR1`.
srun --nodes=1 --ntasks=1 --nodelist="$host" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    vllm serve "${MODEL:-Qwen/Qwen2.5-0.5B-Instruct}" --host "$host" --port "$port" &
until (: <"/dev/tcp/$host/$port") 2>/dev/null; do
    kill -0 $! 2>/dev/null || { echo "the server did not start" >&2; exit 1; }
    sleep 1
done
export SERVER_URL=http://$host:$port

export LAUNCH_SAFE_REQUEUE=${LAUNCH_SAFE_REQUEUE:-true}
trap '' USR1
exec launch-safe srun --nodes=$((SLURM_JOB_NUM_NODES - 1)) --exclude="$host" -- "$@"
