"""Progress on standard error: lines of text and, on a terminal, a Rich bar below them.

Work only updates the fields of its `ProgressTask`. A thread draws the innermost task once the work
has lasted `_BAR_DELAY_SECONDS`, so a short job never imports Rich.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dist_logreg._utils.messages import EscapingStream

_BAR_DELAY_SECONDS, _REFRESH_SECONDS = 1.0, 0.125
_MAX_FRACTION = 0.99  # a total can be an estimate


@dataclass(eq=False)
class ProgressTask:
    description: str
    estimate_total: Callable[[], float | None]  # called only if the bar is drawn
    completed: float = 0
    detail: str = ""


def print_progress(text: str) -> None:
    if sys.stderr:
        sys.stderr.write(f"{text}\n")


def is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def track_progress(
    description: str, verbose: int, estimate_total: Callable[[], float | None] = lambda: None
) -> Iterator[ProgressTask]:
    """Yield a task, which a terminal shows if `verbose`, unless a nested task replaces it."""
    task = ProgressTask(description, estimate_total)
    if not (verbose and is_terminal()):
        yield task
        return
    try:
        _display.add_task(task)
        yield task
    finally:
        _display.remove_task(task)


class _Display:
    """The one bar of the process, which concurrent jobs share."""

    def __init__(self) -> None:
        self._tasks: list[ProgressTask] = []
        self._lock = threading.Lock()

    def add_task(self, task: ProgressTask) -> None:
        with self._lock:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                self._is_finished = threading.Event()
                self._thread = threading.Thread(target=self._draw_bar, daemon=True)
                self._thread.start()

    def remove_task(self, task: ProgressTask) -> None:
        with self._lock:
            self._tasks.remove(task)
            if not self._tasks:
                self._is_finished.set()
                self._thread.join()

    def _draw_bar(self) -> None:
        start_time, drawn_task, total = time.monotonic(), None, None
        if self._is_finished.wait(_BAR_DELAY_SECONDS):
            return
        with suppress(OSError), _open_bar() as bar:  # the terminal may have been closed
            while tasks := self._tasks[-1:]:
                if (task := tasks[0]) is not drawn_task:
                    for task_id in bar.task_ids:
                        bar.remove_task(task_id)
                    drawn_task, total = task, task.estimate_total()
                    task_id = bar.add_task(task.description, total=total, detail="")
                detail = f"{task.detail}  {time.monotonic() - start_time:.0f} s".lstrip()
                completed = min(task.completed, _MAX_FRACTION * (total or 0))
                bar.update(task_id, completed=completed, detail=detail, refresh=True)
                self._is_finished.wait(_REFRESH_SECONDS)


_display = _Display()


@contextmanager
def _open_bar() -> Iterator[Any]:
    """Yield a `rich.progress.Progress`. Other text on standard error is printed above it."""
    from rich import progress
    from rich.console import Console
    from rich.file_proxy import FileProxy

    # The bar's control sequences must bypass an `EscapingStream`, and all other text must not.
    is_escaping = isinstance(sys.stderr, EscapingStream)
    owner, attribute = (sys.stderr, "stream") if is_escaping else (sys, "stderr")
    terminal = getattr(owner, attribute)
    console = Console(
        file=terminal, force_jupyter=False, markup=False, emoji=False, highlight=False
    )
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stderr=False,
        redirect_stdout=False,
    )
    setattr(owner, attribute, proxy := FileProxy(console, terminal))
    try:
        with bar:
            yield bar
    finally:
        setattr(owner, attribute, terminal)
        proxy.flush()
