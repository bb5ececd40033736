"""Messages for a fit that failed or did not converge, which name the columns and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.fitting.config import FitConfig
from dist_logreg.fitting.data import FeatureNames
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.problem import Problem, Solution
from dist_logreg.optimize.solvers.loop import NotFiniteError, Status
from dist_logreg.optimize.solvers.registry import SOLVERS

_MAX_LISTED_COLUMNS = 5


def describe_termination(solution: Solution, config: FitConfig, names: FeatureNames) -> str | None:
    """Return why the solve did not converge, or None if it did or if a callback ended it."""
    status, solver, count = solution.result.status, solution.solver, len(solution.result.history)
    if status in (Status.CONVERGED, Status.INTERRUPTED):
        return None
    if status is Status.SEPARATED:
        firth = "`firth=True`, " if solution.coef.shape[1] == 1 else ""
        return (
            f"Separation: {format_columns(solution.result.separating_columns, names)} can classify "
            "some rows perfectly, so without a penalty the coefficients have no finite optimum. "
            f"Use {firth}a finite `C` (a positive `alpha`), or drop the column"
        )
    has_fixed_step = not config.firth and SOLVERS[solver].accepts_learning_rate
    if status is Status.OUT_OF_ITERATIONS:
        cause, remedy = f"reached `max_iter={count}` before it converged", "Increase `max_iter`"
    else:
        cause = f"stopped making progress after {count} iterations, before it converged"
        remedy = "Lower `learning_rate`" if has_fixed_step else "Check for nearly collinear columns"
    if config.firth:
        return f"{solver} {cause}. {remedy}"
    conditioning = "scale the columns" if has_fixed_step else "lower `C` (increase `alpha`)"
    other_solver = "" if config.solver.name == "auto" else ", or set `solver='auto'`"
    return f"{solver} {cause}. {remedy}, or {conditioning}{other_solver}"


@contextmanager
def explain_non_finite_errors(
    problem: Problem, config: FitConfig, names: FeatureNames
) -> Iterator[None]:
    """Convert a `NotFiniteError` to a `ValueError` that names its cause.

    X is scanned only then: the first pass of a fit detects non-finite values at no extra cost.
    """
    try:
        yield
    except NotFiniteError as error:
        coordinator, rate = problem.coordinator, config.solver.learning_rate
        mask = coordinator.apply(
            BlockMatrix.find_non_finite_columns, problem.X, into=PartitionAxis.FEATURES
        )
        columns = np.flatnonzero(coordinator.layout.join_columns(coordinator.gather(mask))).tolist()
        if columns:
            message = f"Input X contains NaN or infinity, in {format_columns(columns, names)}"
        elif error.iteration and rate:
            message = (
                f"gradient descent diverged: `learning_rate={rate}` is too large. Lower or omit it"
            )
        else:
            message = "the objective overflows: X, `C` or the weights are too large for float64"
        raise ValueError(message) from None


def describe_collinearity(indices: list[int], column_count: int, names: FeatureNames) -> str | None:
    """Return the warning for the collinear `indices`, of which `column_count` is the intercept."""
    if not (columns := [index for index in indices if index < column_count]):
        return None
    intercept = " and the intercept" if column_count in indices else ""
    return (
        f"Collinearity: the data cannot identify the coefficient{'s' * (len(columns) > 1)} of "
        f"{format_columns(columns, names)}{intercept}, which therefore get no standard error. "
        "Drop a column that is a linear combination of the others"
    )


def format_columns(columns: list[int], names: FeatureNames) -> str:
    """List the first few of `columns` by name, or by index if there are no `names`."""
    labels = [
        str(j) if names is None else repr(str(names[j])) for j in columns[:_MAX_LISTED_COLUMNS]
    ]
    remainder = f" and {len(columns) - len(labels):,} more" if len(columns) > len(labels) else ""
    return f"column{'s' if len(columns) > 1 else ''} {', '.join(labels)}{remainder}"
