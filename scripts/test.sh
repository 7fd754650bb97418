#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest; --slow adds the slow suite.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
use_environment dev
cd "$ROOT"
# Each worker and rank gets one thread: threads that spin while they wait would starve the others.
OMP_NUM_THREADS=1 exec "$PYTHON" -m pytest --numprocesses auto --maxprocesses 4 "$@"
