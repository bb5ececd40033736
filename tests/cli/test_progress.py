"""Progress is a bar on a terminal, and plain lines elsewhere."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from dist_logreg import train
from tests.table_support import make_customers

pytestmark = pytest.mark.usefixtures("working_directory")

# Runs each argument as a command. After the first, every task lasts until the bar has drawn it,
# and meanwhile logs a notice.
PROGRAM = r"""
import sys, threading
from dist_logreg._utils import progress
from dist_logreg.cli.main import main

def run_command(line):
    sys.argv[1:] = line.split()
    streams = sys.stdout, sys.stderr
    try:
        main()
    except SystemExit:
        sys.stdout, sys.stderr = streams

first_line, *lines = sys.argv[1:]
progress._BAR_DELAY_SECONDS = 1000
run_command(first_line)
print("imported Rich's bar:", "rich.progress" in sys.modules)

from rich.progress import Progress
is_drawn, update, remove_task = threading.Event(), Progress.update, progress._Display.remove_task
Progress.update = lambda *args, **kwargs: update(*args, **kwargs) or is_drawn.set()

def remove_after_drawing(display, task):
    for _ in range(2):
        is_drawn.clear()
        assert is_drawn.wait(60)
    print("notice: \x1b[31m[bold]:smile:", file=sys.stderr)
    remove_task(display, task)

progress._Display.remove_task = remove_after_drawing
progress._BAR_DELAY_SECONDS, progress._REFRESH_SECONDS = 0, 0.01
for line in lines:
    run_command(line)
    print("end of command")
"""


def run_on_terminal(*commands):
    primary, secondary = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1"}
    command, chunks = [sys.executable, "-c", PROGRAM, *commands], []
    with subprocess.Popen(command, stdout=secondary, stderr=secondary, env=environment):
        os.close(secondary)
        with open(primary, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at the end
            while chunk := terminal.read(1 << 16):
                chunks.append(chunk)
    return b"".join(chunks).decode()


def test_terminal_shows_a_bar_and_no_control_sequence_of_the_user():
    make_customers().rename(columns={"age": "\x1b]0;[/]\x07"}).to_csv("in.csv", index=False)
    output = run_on_terminal(
        "train in.csv --label left",
        "train in.csv --label left --cv 2 --C 1,2 --model m",
        "predict m in.csv --out p.csv",
        "evaluate m in.csv",
        "predict m in.csv --out p.csv --quiet",
        "train in.csv --label left --weight plan",
    )
    assert "imported Rich's bar: False" in output
    trained, predicted, evaluated, quiet, failed, _ = output.split("end of command\r\n")
    for text, pattern in (
        (trained, "reading .* 99%.* 400 rows"),
        (trained, r"fitting .* 99%.* iteration \d+, objective"),
        (trained, "writing .* s"),
        (predicted, "predicting .* 400 rows"),
        (predicted, "writing .* s"),
        (evaluated, "evaluating .* 400 rows"),
    ):
        assert re.search(pattern, text), text
    assert quiet == "wrote 400 rows to p.csv\r\n"
    assert r"notice: \x1b[31m[bold]:smile:" in trained
    assert r"'\x1b]0;[/]\x07'" in trained
    assert not re.search("\x1b]|\x07|\x1b\\[31m", output)
    # The cursor is restored, and the bar erased, before an error is printed.
    assert output.count("\x1b[?25l") == output.count("\x1b[?25h") == 4
    assert re.search("\x1b\\[2Kerror: [^\x1b]*$", failed)


def test_other_streams_get_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("dist_logreg.tabular.row_progress._LINE_INTERVAL_SECONDS", 0)
    model = train(frame := make_customers(), "left", verbose=1)
    model.write_predictions(frame, "p.csv", verbose=1)
    model.evaluate(frame, verbose=1)
    stderr = capsys.readouterr().err
    assert re.findall(r"^(\w+): 400 rows$", stderr, re.M) == ["reading", "predicting", "evaluating"]
    assert stderr.replace("\n", "").isprintable()
    model.evaluate(frame)
    assert not capsys.readouterr().err
