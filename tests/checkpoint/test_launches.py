"""Real launchers and real signals. Each job would run for hours, and is ended by the fault under test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import ROOT, titanlite
from runs import flags, listing, losses, run

from titanlite.checkpoint.store import find_checkpoint, numbered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")

ENDLESS = "--training.steps 1000000 --checkpoint.async_mode async --checkpoint.keep_latest_k 2"
RUN_TRAIN = (ROOT / "run_train.sh",)
PYTHON = (sys.executable, ROOT / "train.py")
TORCHRUN = (
    *(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
    ),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", ROOT / "train.py"),
)


class Job:
    def __init__(self, program, arguments, log, env):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*program, *arguments], env=env, stdout=file, stderr=file
            )

    @property
    def text(self):
        return self.log.read_text()

    def ranks(self):
        """The launcher's children, oldest first."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_text().rpartition(")")[2].split()[1]) == self.process.pid:
                    found.append(int(stat.parent.name))
        return sorted(found)

    def until(self, condition, alive=True):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline and not (
                alive and self.process.poll() is not None
            ), self.text
            time.sleep(0.02)

    def until_saved(self, launch=1):
        self.until(lambda: "Saved" in "".join(self.text.split("Job:")[launch:]))

    def status(self):
        return self.process.wait(600)

    def kill(self):
        """As when its host loses power."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            for rank in self.ranks():
                os.kill(rank, signal.SIGKILL)
            self.process.kill()
            self.process.wait()


@pytest.fixture
def start(out, tmp_path):
    # run_train.sh then finds an environment that has all it needs, and installs nothing.
    (python := tmp_path / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    ours = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
    }
    ours |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NGPU": "2"}
    jobs = []

    def start(program, *more, **env):
        jobs.append(
            Job(
                program,
                flags(out, ENDLESS, *more),
                tmp_path / f"log-{len(jobs)}",
                os.environ | ours | env,
            )
        )
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def assert_saved_and_unbroken(out):
    got = losses(out)
    assert find_checkpoint(out).step == len(got) and not any(
        name.startswith(".") for name in listing(out)
    )
    run(out.with_name("unbroken"), f"--checkpoint.no-enable --training.steps {len(got)}")
    assert got == pytest.approx(losses(out.with_name("unbroken")), abs=1e-4)


def newest(out):
    return numbered(out / "checkpoint")[0][0]


def resumed_after(text):
    return int(text.partition("Resuming from")[2].partition("after step ")[2].partition(".")[0])


@pytest.mark.parametrize("program", [RUN_TRAIN, pytest.param(TORCHRUN, marks=pytest.mark.slow)])
def test_a_killed_rank_is_restarted_and_sigterm_saves(start, out, program):
    job = start(program, "--job.description '$$ ${local_rank}'", MAX_RESTARTS="1")
    job.until_saved()
    saved = newest(out)
    os.kill(job.ranks()[1], signal.SIGKILL)
    job.until_saved(launch=2)
    job.process.terminate()
    status = job.status()
    assert resumed_after(job.text) >= saved and "because a signal came" in job.text
    if program == RUN_TRAIN:
        assert status == 0 and "Traceback" not in job.text and "Job: $$ ${local_rank}" in job.text
    assert_saved_and_unbroken(out)


@pytest.mark.slow
def test_of_two_hosts_one_is_killed_and_comes_back(start, out):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    env = {
        "NNODES": "2",
        "NGPU": "1",
        "RDZV_ENDPOINT": f"127.0.0.1:{port}",
        "MAX_RESTARTS": "2",
        "LOG_RANK": "0,1",
    }
    first = start(RUN_TRAIN, **env)
    first.until(listening)  # so it is the one that hosts the meeting
    second = start(RUN_TRAIN, **env)
    first.until_saved()
    saved = newest(out)
    second.kill()
    again = start(RUN_TRAIN, **env)
    again.until_saved()
    again.process.send_signal(signal.SIGUSR1)  # to one host only
    assert (first.status(), again.status()) == (0, 0), first.text + again.text
    assert "Layout: shard 2" in again.text and resumed_after(again.text) >= saved
    assert_saved_and_unbroken(out)


@pytest.mark.parametrize(
    "env", [{"NNODES": "2"}, {"NNODES": "two"}, {"RDZV_ENDPOINT": "127.0.0.1"}]
)
def test_a_bad_rendezvous_is_refused(env):
    done = titanlite(program=(sys.executable, "-m", "titanlite.cli.launch"), env=env, status=2)
    assert next(iter(env)) in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "name", "target"),
    [
        (RUN_TRAIN, "SIGINT", "launcher"),
        (RUN_TRAIN, "SIGTERM", "rank"),
        (RUN_TRAIN, "SIGQUIT", "launcher"),
        (TORCHRUN, "SIGINT", "launcher"),
        (TORCHRUN, "SIGUSR1", "launcher"),
        (PYTHON, "SIGINT", "launcher"),
    ],
)
def test_a_signal_saves_whoever_gets_it(start, out, program, name, target):
    job = start(program, "--checkpoint.interval 1000000")
    job.until(lambda: "step:  2" in job.text)
    os.kill(job.process.pid if target == "launcher" else job.ranks()[1], getattr(signal, name))
    status = job.status()
    job.until(lambda: "Stopped after step" in job.text, alive=False)
    assert status == 0 or program == TORCHRUN
    assert_saved_and_unbroken(out)


@pytest.mark.slow
def test_a_signal_during_start_up_ends_the_job_without_a_restart(start):
    job = start(RUN_TRAIN, MAX_RESTARTS="3")
    job.until(
        lambda: (
            len(job.ranks()) == 2
            and "launch" in Path(f"/proc/{job.process.pid}/cmdline").read_text()
        )
    )
    time.sleep(0.2)
    job.process.terminate()
    assert job.status() == 128 + signal.SIGTERM and "Traceback" not in job.text


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_within_the_timeout(start, out):
    job = start(RUN_TRAIN, "--comm.train_timeout_seconds 5 --checkpoint.interval 1000000")
    job.until(lambda: "step:  2" in job.text)
    os.kill(job.ranks()[1], signal.SIGSTOP)
    assert (
        job.status() == 1
        and "Lost contact with another rank" in job.text
        and "Traceback" not in job.text
    )


@pytest.mark.slow
def test_divergence_is_a_failure_of_the_job(start, out):
    job = start(RUN_TRAIN, "--optimizer.lr 1e30 --checkpoint.interval 10")
    assert job.status() == 1 and "The run has diverged: step" in job.text and listing(out) == []


@pytest.mark.slow
def test_the_time_limit_ends_the_job(start, out):
    job = start(RUN_TRAIN, "--training.time_limit_minutes 0.01")
    assert (
        job.status() == 0
        and "time_limit_minutes is near" in job.text
        and listing(out) == ["step-1"]
    )


@pytest.mark.slow
def test_the_soak():
    assert (
        "8 stops"
        in titanlite("--stops 8", program=(sys.executable, ROOT / "scripts/soak.py")).stdout
    )
