#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest; --slow adds the slow suite.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
use_environment dev
cd "$ROOT"
exec "$PYTHON" -m pytest "$@"
