#!/usr/bin/env bash
# Set up if need be, then train with torchrun. Arguments are config flags: ./run_train.sh --help
#   CONFIG_FILE    the job (default: train_configs/debug_model.toml)
#   NGPU           processes on this host (default: one per GPU, or one on a CPU)
#   LOG_RANK       the ranks that log, comma-separated (default: 0)
#   MAX_RESTARTS   how often to start the ranks again after a failure (default: 0)
#   NNODES         hosts, each of which runs this same command (default: 1)
#   RDZV_ENDPOINT  HOST:PORT of one of them, where they meet
#   RDZV_ID        the job's name at that meeting (default: titanlite)
set -euo pipefail
TITANLITE_LAUNCH_TIME=$(date +%s)  # training.time_limit_minutes counts from here
export TITANLITE_LAUNCH_TIME
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
use_environment
config=${CONFIG_FILE:-$ROOT/train_configs/debug_model.toml}
exec "$PYTHON" -m titanlite.cli.launch --job.config_file "$config" "$@"
