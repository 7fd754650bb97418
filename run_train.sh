#!/usr/bin/env bash
# Set up if need be, then train with torchrun. Arguments are config flags: ./run_train.sh --help
#   CONFIG_FILE  the job (default: train_configs/debug_model.toml)
#   NGPU         processes on this host (default: one per GPU, or one on a CPU)
#   LOG_RANK     the ranks that log, comma-separated (default: 0)
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
use_environment
exec "$PYTHON" -m titanlite.cli.launch --job.config_file "${CONFIG_FILE:-$ROOT/train_configs/debug_model.toml}" "$@"
