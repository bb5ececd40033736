"""The entry point: process settings, signals and one-line errors."""

import atexit
import gc
import signal
import sys
import traceback
import warnings
from typing import NoReturn

import typer

from dist_logreg._utils.atomic import exit_on_signals, find_signals
from dist_logreg._utils.messages import EscapingStream, escape_unprintable
from dist_logreg.cli.app import app
from dist_logreg.cli.options import replace_options_with_flags

# These cannot be caught, do not terminate a process, or report a fault that recurs on return.
_UNHANDLED_SIGNALS = find_signals(
    "SIGKILL SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGCONT SIGCHLD SIGURG SIGWINCH SIGINFO "
    "SIGSEGV SIGBUS SIGFPE SIGILL SIGTRAP SIGSYS"
)


def main() -> None:
    # Most objects come from imports and stay alive. Collecting them costs a fifth of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {escape_unprintable(message)}\n"
    sys.stdout = sys.stdout and EscapingStream(sys.stdout)
    # Respelling options here covers errors, warnings and notices, also those of a worker.
    sys.stderr = sys.stderr and EscapingStream(sys.stderr, replace_options_with_flags)
    sys.excepthook = traceback.print_exception  # the default hook's colours would be escaped
    try:
        # Unwinding removes temporary files, saves the checkpoint and stops the cluster.
        with exit_on_signals(signal.valid_signals() - _UNHANDLED_SIGNALS):
            status = app(sys.argv[1:] or ["--help"], prog_name="dist-logreg", standalone_mode=False)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), status=2)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        _exit_with_error(str(error) or type(error).__name__, status=1)
    sys.exit(status)


def _exit_with_error(message: str, status: int) -> NoReturn:
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)
