"""How any command ends when it is interrupted, or when a path, a value or its console is bad."""

import errno
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from harness import ROOT, words
from small_runs import At, checkpoints, rows, small, small_flags

import titanlite
from titanlite import cli
from titanlite.cli import config as config_command
from titanlite.errors import ConfigError, RunError
from titanlite.log import Console
from titanlite.run.stopping import SIGNALS

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}


def ending(capsys, *argv):
    with pytest.raises(SystemExit) as caught:
        cli.main(words(*argv))
    return caught.value.code, capsys.readouterr().err


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a function as the body of a command."""

    def run(body):
        monkeypatch.setattr(config_command, "main", lambda argv: body())
        return ending(capsys, "config")

    return run


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "theirs/a"), 2, '"theirs/a" cannot be'),
        (
            OSError(errno.EBUSY, "Busy", "a", None, "volume"),
            2,
            '"a" or "volume" cannot be used: Busy',
        ),
        (OSError(errno.ENOSPC, "No space", "a"), 1, "Make room"),
        (OSError("Stale handle"), 1, "failed: Stale handle"),
        (MemoryError(), 1, "out of memory"),
        (ConfigError("No http://me:MADEUP@127.0.0.1/a"), 2, "No http://***@127.0.0.1/a"),
        (RunError("No http://127.0.0.1/a?token=MADEUP"), 1, "No http://127.0.0.1/a?***"),
    ],
)
def test_a_failure_is_one_line(command, error, status, expected):
    got, said = command(lambda: throw(error))
    assert got == status and expected in said and said.count("\n") == 1
    assert "MADEUP" not in f"{said}{error}"


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_unwinds_a_command_and_a_repeat_does_not_break_the_clean_up(command, number):
    cleaned, handler = [], signal.getsignal(number)
    if handler == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("the tests run under nohup")

    def body():
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt as error:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)
            raise ImportError("what a library makes of it") from error

    status, said = command(body)
    assert (status, cleaned) == (128 + number, [True]) and said.endswith(f"by {number.name}.\n")
    assert signal.getsignal(number) is handler


def test_a_signal_at_any_line_of_a_failing_command_ends_it_without_a_traceback(command):
    """When a rank dies, the others get an error and the launcher's SIGTERM at the same moment."""
    statuses, unhandled = [], signal.getsignal(signal.SIGTERM)
    for point in range(200):
        lines = []

        def trace(frame, event, argument):
            if signal.getsignal(signal.SIGTERM) is not unhandled:
                lines.append(event)  # noqa: B023
                if len(lines) == point + 1:  # noqa: B023
                    signal.raise_signal(signal.SIGTERM)
            return trace if "titanlite/cli" in frame.f_code.co_filename else None

        def body():
            frame = sys._getframe()
            while frame := frame.f_back:
                frame.f_trace = trace if "titanlite/cli" in frame.f_code.co_filename else None
            sys.settrace(trace)
            raise RunError("Lost contact.")

        try:
            status, said = command(body)
        finally:
            sys.settrace(None)
        assert said.count("\n") == 1 and signal.getsignal(signal.SIGTERM) is unhandled
        statuses.append(status)
        if len(lines) <= point:
            break
    assert set(statuses) == {128 + signal.SIGTERM, 1} and 10 < len(statuses) < 200


def test_a_signal_that_strikes_in_a_finalizer_is_not_lost(command):
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    status, said = command(lambda: (Finalized() and None, time.sleep(60)))
    assert status == 128 + signal.SIGTERM and said.count("\n") == 1


def python(code, **options):
    code = f"from titanlite.cli import *\n{textwrap.dedent(code)}"
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, **options)


def test_a_signal_ends_a_command_that_is_stuck_in_a_library():
    done = python("""
        import ctypes, threading
        interrupts.GRACE_SECONDS = 0.1
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        def stuck():
            libc.pthread_mutex_lock(mutex)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
            libc.pthread_mutex_lock(mutex)
        run_command(stuck)
    """)
    assert done.returncode == 128 + signal.SIGTERM and "Traceback" not in done.stderr


def test_libraries_warnings_and_tracebacks_show_no_password():
    done = python("""
        import logging
        url = "http://me:" + "MADE" + "UP@127.0.0.1/a"
        def fail():
            logging.getLogger("library").warning("Retrying %s", url)
            raise ValueError(url)
        run_command(fail)
    """)
    assert done.stderr.count("http://***@127.0.0.1/a") == 2 and "MADEUP" not in done.stderr


def test_a_result_that_cannot_be_written_gives_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe, open("/dev/full", "w") as full:
        for stdout, status, lines in ((pipe, 128 + signal.SIGPIPE, 0), (full, 1, 1)):
            streams = {"capture_output": False, "stdout": stdout, "stderr": subprocess.PIPE}
            done = python("main(['--help'])", **streams)
            assert (done.returncode, done.stderr.count("\n")) == (status, lines), done.stderr


@pytest.mark.parametrize(
    "name", ["~nobody-has-this-name/a", "a" * 5000, "loop", "caf\udce9.toml", "."]
)
def test_an_odd_config_path_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    with pytest.raises(ConfigError, match=r"^job\.config_file"):
        config_command.main(["--job.config_file", name])


@pytest.mark.parametrize(
    "prompt", ["--- Chapter 1 ---", "-hello", "--", "[1, 2]", "$$ ${a}", "a\nb"]
)
def test_a_prompt_stays_text(prompt, capsys):
    import tomli

    cli.main(["config", "--validation.prompt", prompt, "--training.steps", "1e3"])
    config = tomli.loads(capsys.readouterr().out)
    assert (config["validation"]["prompt"], config["training"]["steps"]) == (prompt, 1000)


def test_a_run_without_an_end_in_sight_trains(out, log):
    config = small(out, f"--training.steps {sys.maxsize} --lr_scheduler.total_steps None")
    assert len(titanlite.train(config, [At(2, lambda run: run.stop())])) == 2


def test_a_dump_folder_whose_name_is_not_utf8_trains_and_resumes(tmp_path, log):
    log.set_level("WARNING", "titanlite")
    for steps in (1, 2):
        config = small(
            tmp_path / "caf\udce9", f"--metrics.enable_tensorboard --training.steps {steps}"
        )
        assert len(titanlite.train(config)) == steps
    assert "dump_folder" not in log.text and "failed" not in log.text


def test_under_nohup_a_closed_terminal_does_not_stop_a_run(out):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        titanlite.train(small(out), [At(1, lambda run: signal.raise_signal(signal.SIGHUP))])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert len(rows(out)) == 6


def test_a_second_ctrl_c_does_not_wait_and_does_not_end_a_notebooks_kernel(out):
    twice = At(3, lambda run: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        titanlite.train(small(out), [twice])
    assert checkpoints(out) == [2]


def test_a_console_that_has_gone_is_done_without():
    window, terminal = pty.openpty()
    os.close(window)
    with open(terminal, "w") as stream:
        print("lost", file=Console(stream), flush=True)
        assert os.path.samefile(f"/dev/fd/{terminal}", os.devnull)


@pytest.mark.slow
def test_closing_the_terminal_saves_and_the_launcher_keeps_dollars(tmp_path):
    out, prompt = tmp_path / "run$$1", "$$E=mc^2$$ ${local_rank} $"
    endless = "--training.steps 1e6 --checkpoint.interval 1e6"
    flags = [*small_flags(out, endless), "--validation.prompt", prompt]
    # It takes the terminal as its own, as a shell's job does, so closing that sends it SIGHUP.
    own_terminal = (
        "import os, runpy, signal; os.login_tty(0); signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "runpy.run_module('titanlite.cli.launch', run_name='__main__')"
    )
    window, terminal = pty.openpty()
    environment = ENVIRONMENT | {"NGPU": "2", "XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", own_terminal, *flags], stdin=terminal, env=environment
    ) as job:
        os.close(terminal)
        shown = b""
        try:
            while b"step:  2" not in shown:
                shown += os.read(window, 4096)
        finally:
            os.close(window)
    assert job.returncode == 0 and checkpoints(out) == [rows(out)[-1]["step"]]
    assert f'prompt = "{prompt}"' in (out / "resolved_config.toml").read_text()
