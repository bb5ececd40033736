"""The progress of a fit, on standard error."""

import math

from dist_logreg._utils.messages import format_bytes
from dist_logreg._utils.progress import ProgressTask, is_terminal, print_progress
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.layout import Layout
from dist_logreg.fitting.config import FitConfig, SearchConfig
from dist_logreg.optimize.callbacks import Callback, SolveTask, Stage, ThetaGetter
from dist_logreg.optimize.problem import Solution
from dist_logreg.optimize.solvers.loop import IterationRecord, Status

# With `verbose=1`, iterations after the first few are printed at most once per interval, or
# on a terminal are shown only by the bar.
_UNTHROTTLED_ITERATIONS, _MIN_INTERVAL_SECONDS = 20, 0.5
_HEADER = f"iteration {'objective':>17} {'gradient':>9} {'seconds':>8} rounds  sent"
_FINAL_STAGES = Stage.FIT, Stage.REFIT


class ProgressPrinter(Callback):
    """Prints each solve of a search, and the iterations of the final solve."""

    def __init__(self, verbose: int, progress: ProgressTask) -> None:
        self._is_throttled, self._progress = verbose <= 1, progress
        self._min_interval = math.inf if is_terminal() else _MIN_INTERVAL_SECONDS

    def on_solve_begin(self, task: SolveTask) -> None:
        self._stage, self._needs_header, self._last_line_seconds = task.stage, True, 0.0
        if task.stage is Stage.REFIT:
            print_progress(f"refitting with {task.format_penalty()}")

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        self._progress.detail = f"iteration {record.iteration:,}, objective {record.objective:.7g}"
        is_due = (
            not self._is_throttled
            or record.iteration <= _UNTHROTTLED_ITERATIONS
            or record.seconds >= self._last_line_seconds + self._min_interval
        )
        if is_due and self._stage in _FINAL_STAGES:
            if self._needs_header:
                print_progress(_HEADER)
            self._needs_header, self._last_line_seconds = False, record.seconds
            print_progress(
                f"{record.iteration:9} {record.objective:17.10g} {record.gradient_norm:9.2e} "
                f"{record.seconds:8.2f} {record.rounds:6}  {format_bytes(record.bytes)}"
            )
        return False

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        self._progress.completed += 1
        solver, count = solution.solver, len(solution.result.history)
        if task.stage is Stage.PATH:
            print_progress(f"{task.format_penalty()}: {count} iterations of {solver}")
        elif task.stage in _FINAL_STAGES:
            status = "converged" if solution.result.status is Status.CONVERGED else "stopped"
            print_progress(f"{solver} {status} at iteration {count}")


def count_solves(config: FitConfig) -> int | None:
    """Return the solves of a search with its refit. The length of a single solve is unknown."""
    if not isinstance(search := config.penalty, SearchConfig):
        return None
    strength_count = search.Cs if isinstance(search.Cs, int) else len(search.Cs)
    return strength_count * len(search.l1_ratios) + search.refit


def print_layout(layout: Layout, backend: Backend) -> None:
    workers = f"{len(backend.workers)} {'workers' if backend.is_remote else 'threads'}"
    print_progress(
        f"{layout.row_count:,} × {layout.column_count:,} "
        f"as a {layout.shape[0]} × {layout.shape[1]} grid on {workers}"
    )
    if layout.reason and backend.is_remote:
        print_progress(layout.reason)
