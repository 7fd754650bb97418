#!/usr/bin/env bash
# Run the tests on the oldest supported torch, the pinned one and the newest supported, with everything else at its newest.
# Arguments go to pytest. VERSIONS picks some of the three; ENVIRONMENTS is where they are kept (about 6 GB each).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
declare -A pins=([2.11]="torch==2.11.* torchao==0.17.*" [2.13]="torch==2.13.0" [newest]="torch")
failed=()
for version in ${VERSIONS:-2.11 2.13 newest}; do
    venv="${ENVIRONMENTS:-.cache/environments}/torch-$version"
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    read -ra wanted <<<"${pins[$version]}"
    "$venv/bin/pip" install --quiet --upgrade --upgrade-strategy eager "${wanted[@]}" -e ".[dev]"
    "$venv/bin/pip" list 2>/dev/null | grep -E '^(torch|torchao|datasets|tokenizers|transformers) '
    PATH="$(realpath "$venv")/bin:$PATH" ./scripts/test.sh "$@" || failed+=("$version")
done
[[ ${#failed[@]} == 0 ]] || { echo "Failed on: ${failed[*]}" >&2; exit 1; }
