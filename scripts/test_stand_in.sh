#!/usr/bin/env bash
# Run the CUDA path's tests on the stand-in driver, with no GPU. The first run installs a CUDA build
# of torch (6 GB). Arguments go to pytest; --slow adds the rest of the cases.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# The cases share one process, so the options for pytest-xdist are left out.
OMP_NUM_THREADS=1 exec python3 -m benchmarks.stand_in -m pytest tests/stand_in \
    --override-ini addopts=--disable-warnings "$@"
