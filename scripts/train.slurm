#!/usr/bin/env bash
# Runs a job on a Slurm cluster. Submit it from the repository's root:
#   CONFIG_FILE=train_configs/llama3_70b.toml sbatch --nodes 32 scripts/train.slurm [flags]
# Before its time is up, or when it is pre-empted, the job saves and returns to the queue.
# scancel ends it for good.
#SBATCH --job-name=titanlite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES RDZV_ID=$SLURM_JOB_ID MAX_RESTARTS=${MAX_RESTARTS:-3}
export RDZV_ENDPOINT=${RDZV_ENDPOINT:-${hosts%%$'\n'*}:29500}

./run_train.sh --help >/dev/null # any set-up happens here, and not on every host at once

warned=false status=0
trap 'warned=true; kill -USR1 "${!:-}" 2>/dev/null || true' USR1 TERM
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" ./run_train.sh "$@" &
step=$!
# A trapped signal interrupts wait, so wait until the step has really ended.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step" || status=$?

# Pre-emption may signal the step alone. A job that was cancelled, or that Slurm has requeued, is
# no longer running.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job == *JobState=RUNNING* ]] && { $warned || [[ $job == *PreemptTime=[0-9]* ]]; }; then
    echo "Returning job $SLURM_JOB_ID to the queue."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
