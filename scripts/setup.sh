# shellcheck shell=bash
# Sourced by the launchers. `use_environment [dev]` sets PYTHON to an interpreter that has what titanlite needs:
# the active one if it does, or else .venv, which is built or brought up to date first.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"

use_environment() {
    local extra=${1:-} venv="$ROOT/.venv" stamp wanted
    PYTHON=$(command -v python3 || command -v python) || {
        echo "titanlite needs Python 3.11 or newer, and there is no python3 on PATH." >&2
        exit 2
    }
    # .venv is always checked against the pins, active or not.
    if [[ $PYTHON != "$venv"/* ]] && "$PYTHON" "$ROOT/scripts/has_requirements.py" "$extra" 2>/dev/null; then
        return
    fi
    stamp="$venv/.installed$extra"
    wanted=$(cat "$ROOT/pyproject.toml" "$ROOT/scripts/constraints.txt" | cksum)
    if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
        "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "titanlite needs Python 3.11 or newer; $PYTHON is $("$PYTHON" -V)." >&2
            exit 2
        }
        echo "Installing titanlite's dependencies into $venv. This takes a few minutes, once." >&2
        [[ -x $venv/bin/pip ]] || "$PYTHON" -m venv "$venv"
        "$venv/bin/pip" install -c "$ROOT/scripts/constraints.txt" -e "$ROOT${extra:+[$extra]}" >"$venv/install.log" 2>&1 || {
            tail -n 20 "$venv/install.log" >&2
            echo "The installation failed. The whole log is $venv/install.log." >&2
            exit 1
        }
        echo "$wanted" | tee "$venv/.installed" >"$stamp"
    fi
    PYTHON="$venv/bin/python"
}
