#!/usr/bin/env bash
# Usage: demo.sh OUTPUT_DIR LAUNCHER...
# Trains for 4 steps, then resumes from the checkpoint and trains to step 8.
set -euo pipefail
mkdir -p "$1"
output=$(mktemp -d "$1/run-XXXX")
shift
train=("$(dirname "$(realpath "$0")")/train.py" --output_dir "$output" --use_cpu true
    --per_device_train_batch_size 2 --save_steps 4 --save_total_limit 1 --logging_steps 2
    --report_to none --disable_tqdm true)
export HF_HUB_DISABLE_PROGRESS_BARS=1

echo "== training to step 4"
"$@" "${train[@]}" --max_steps 4
echo "== the same command again, to step 8"
"$@" "${train[@]}" --max_steps 8
echo "== the model is in $output"
