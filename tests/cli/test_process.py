"""Signals and terminal control characters."""

import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_logreg import load, train
from dist_logreg._utils.atomic import create_atomic_directory, exit_on_signals, open_atomic
from dist_logreg._utils.messages import log_warning
from tests.table_support import make_customers

pytestmark = pytest.mark.usefixtures("working_directory")

# Runs the command line with a command that receives a signal while it writes two outputs.
SIGNALLED_PROGRAM = """
import signal, sys
from dist_logreg._utils.atomic import create_atomic_directory, open_atomic
from dist_logreg.cli.main import app, main

@app.command()
def write(number: int):
    with open_atomic("out.csv"), create_atomic_directory("out") as directory:
        (directory / "part").touch()
        signal.raise_signal(number)

main()
"""


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGALRM"])
def test_terminating_signal_removes_temporary_files(name):
    number = signal.Signals[name]
    result = subprocess.run(
        [sys.executable, "-c", SIGNALLED_PROGRAM, "write", str(number)],
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the test run may ignore it
    )
    assert (result.returncode, os.listdir()) == (128 + number, [])


def test_sighup_is_ignored_under_nohup():
    command = ["nohup", sys.executable, "-c", SIGNALLED_PROGRAM, "write", str(signal.SIGHUP)]
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert sorted(os.listdir()) == ["out", "out.csv"]


@pytest.fixture
def default_sighup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def call_sighup_handler():
    """A real signal would end the test run if no handler were installed."""
    signal.getsignal(signal.SIGHUP)(signal.SIGHUP, None)


@pytest.mark.parametrize("open_output", [open_atomic, create_atomic_directory])
@pytest.mark.usefixtures("default_sighup")
def test_library_handles_sighup_only_while_it_writes(open_output):
    with pytest.raises(SystemExit, match="129"), open_output("out"):
        call_sighup_handler()
    assert (os.listdir(), signal.getsignal(signal.SIGHUP)) == ([], signal.SIG_DFL)


@pytest.mark.usefixtures("default_sighup")
def test_second_signal_does_not_interrupt_cleanup():
    def run_job():
        try:
            call_sighup_handler()
        finally:
            call_sighup_handler()
            os.mkdir("cleaned")

    with pytest.raises(SystemExit), exit_on_signals():
        run_job()
    assert os.listdir() == ["cleaned"]


def test_other_threads_can_write():
    with ThreadPoolExecutor() as pool:
        pool.submit(train(make_customers(), "left").save, "model").result()
    assert os.listdir() == ["model"]


def test_command_escapes_control_characters_on_both_streams():
    name, escaped_name = "\x1b]0;é\x07\x9b\u202e", r"\x1b]0;é\x07\x9b\u202e"
    make_customers().to_csv(f"{name}.csv", index=False)
    program = (
        "import sys; from dist_logreg.cli.main import main\n"
        "for line in sys.argv[1:]:\n"
        "    sys.argv[1:] = line.split()\n"
        "    try: main()\n"
        "    except SystemExit: pass"
    )
    commands = [
        f"train {name}.csv --label left --model model --workers 0",
        f"predict model {name}.csv --out {name}.tsv",
        f"predict model {name}.absent --out out.csv",
    ]
    result = subprocess.run(
        [sys.executable, "-c", program, *commands], capture_output=True, text=True
    )
    assert f"reading {escaped_name}.csv" in result.stderr
    assert f"rows to {escaped_name}.tsv" in result.stdout
    assert f"error: cannot read {escaped_name}.absent" in result.stderr
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_library_escapes_notices_and_errors(caplog):
    with caplog.at_level(logging.WARNING):
        log_warning("a\x1b[2J\nb\u3000名\\")
    assert caplog.messages == ["notice: a\\x1b[2J\\nb\u3000名\\"]
    with pytest.raises(OSError, match=r"cannot read \\x1b"):
        load("\x1b")
    with pytest.raises(OSError, match=r"cannot write \\x1b/out"), open_atomic("\x1b/out"):
        pass


def test_library_escapes_the_name_of_an_input_file(capsys):
    make_customers().to_csv("\x1b.csv", index=False)
    train("\x1b.csv", "left", verbose=1)
    assert r"reading \x1b.csv" in capsys.readouterr().err
    with pytest.raises(OSError, match=r"cannot read \\x1b"):
        train("\x1b.absent", "left")
