#!/usr/bin/env bash
# The demo on two nodes of the test cluster, two ranks each. Needs root.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
cluster=$here/../slurm/cluster.py
root=$(mktemp -d /tmp/launch-safe-XXXX)
"$cluster" up "$root"
trap '"$cluster" down "$root"' EXIT

# The cluster has no route out, so fetch the model first.
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
python -c 'import sys; sys.path.insert(0, sys.argv[1]); import train; train.load(train.Settings.model, "")' "$here"
HF_HUB_OFFLINE=1 "$cluster" run "$root" -- \
    "$here/demo.sh" "$root/shared" srun -N2 launch-safe --num_processes 4
