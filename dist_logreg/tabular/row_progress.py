"""The progress of a pass over the rows of a source."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from dist_logreg._utils.progress import is_terminal, print_progress, track_progress
from dist_logreg.tabular.data_source import DataSource
from dist_logreg.tabular.file_source import FileSource
from dist_logreg.tabular.size_estimate import estimate_table_size

_LINE_INTERVAL_SECONDS = 1.0


@contextmanager
def track_rows(action: str, source: DataSource, verbose: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports the row count so far: as a bar, or else in periodic lines."""
    last_line_time = time.monotonic()

    def report_count(row_count: int) -> None:
        nonlocal last_line_time
        task.completed, task.detail = row_count, f"{row_count:,} rows"
        is_due = time.monotonic() >= last_line_time + _LINE_INTERVAL_SECONDS
        if verbose and is_due and not is_terminal():
            print_progress(f"{action}: {task.detail}")
            last_line_time = time.monotonic()

    with track_progress(action, verbose, partial(_estimate_row_count, source)) as task:
        yield report_count


def _estimate_row_count(source: DataSource) -> float | None:
    with suppress(OSError, ValueError):  # the pass itself reports a file that cannot be read
        if isinstance(source, FileSource) and (size := estimate_table_size(source)):
            return size.row_count
    return None
