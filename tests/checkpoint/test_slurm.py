"""scripts/train.slurm, against stand-ins for Slurm's commands and for run_train.sh."""

import os
import signal
import subprocess
import time

import pytest
from harness import ROOT

STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": """case "$1 $2" in
        "show hostnames") printf 'first\\nsecond\\n' ;;
        "show job") echo "JobId=7 $JOB" ;;
        *) echo "$@" >>events ;;
    esac""",
    "run_train.sh": """[[ $1 == --help ]] && exit
    trap 'sleep 0.2; echo saved >>events; exit 0' USR1
    echo "$NNODES $RDZV_ENDPOINT $RDZV_ID $*" >>events
    [[ $STATUS ]] && exit "$STATUS"
    for _ in {1..1200}; do sleep 0.05; done""",
}
RUNNING = "JobState=RUNNING PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime=None"
PRE_EMPTED = "JobState=RUNNING PreemptTime=2030-01-01T00:00:00"


@pytest.mark.parametrize(
    ("job", "number", "status", "after"),
    [
        pytest.param(RUNNING, None, "0", [], id="complete"),
        pytest.param(RUNNING, None, "2", [], id="failed"),
        pytest.param(RUNNING, signal.SIGUSR1, "", ["saved", "requeue 7"], id="time is up"),
        pytest.param(PRE_EMPTED, signal.SIGTERM, "", ["saved", "requeue 7"], id="pre-empted"),
        pytest.param(
            PRE_EMPTED, None, "0", ["requeue 7"], id="pre-empted, and only the step was told"
        ),
        pytest.param(
            "JobState=COMPLETING PreemptTime=None", signal.SIGTERM, "", ["saved"], id="cancelled"
        ),
    ],
)
def test_the_job_is_requeued_only_when_it_should_go_on(tmp_path, job, number, status, after):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "JOB": job,
        "STATUS": status,
        "SLURM_JOB_ID": "7",
    }
    env |= {
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "first,second",
        "SLURM_CPUS_ON_NODE": "4",
    }
    events = tmp_path / "events"
    with subprocess.Popen(
        [ROOT / "scripts/train.slurm", "--training.steps", "5"], cwd=tmp_path, env=env
    ) as script:
        if number:
            while not events.exists() and script.poll() is None:
                time.sleep(0.01)
            script.send_signal(number)
    assert script.returncode == int(status or 0)
    assert events.read_text().splitlines() == ["2 first:29500 7 --training.steps 5", *after]
