"""Working sets: under L1 most coefficients are zero, so a solver can iterate on a few columns.

Only the optimality check of the other columns reads all of X or sends a message as long as θ. A
fit cannot converge without passing that check.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective, Point
from dist_logreg.optimize.solvers.interface import Iterate
from dist_logreg.optimize.solvers.loop import (
    N_ITER_NO_CHANGE,
    NotFiniteError,
    StallDetector,
    estimate_relative_gap,
)
from dist_logreg.optimize.solvers.restricted_problem import (
    RestrictedProblem,
    choose_columns,
    count_violations,
    supports_working_set,
)

# Runs a solver on an objective, which may be restricted, from an evaluated starting point.
type PointSolver = Callable[[Objective, Point], Iterator[Iterate]]

# The first set has at most this many columns per row. An optimum under L1 has fewer than 1.
_INITIAL_COLUMNS_PER_ROW, _MIN_INITIAL_COLUMNS = 0.25, 100
# If X has at most `_SMALL_NNZ` entries, this replaces the storage's `max_working_set_fraction`.
_SMALL_DATA_FRACTION, _SMALL_NNZ = 0.75, 1 << 22
# A new set is first checked when its decrement has fallen to this fraction of its initial value.
_FIRST_CHECK_FRACTION = 1e-3
# After a smaller relative decrease of the objective, the gradient has hardly changed since the set
# was chosen. A violation is then unlikely, so the check waits until the set is solved.
_MIN_CHECKED_DECREASE = 1e-3
# A bound on the gap that falls by this factor in each iteration will soon prove convergence.
_FAST_BOUND_RATIO = 3


def iterate_on_working_set(
    objective: Objective, theta: DistributedValue, solver: PointSolver, tol: float
) -> Iterator[Iterate]:
    """Run `solver` on a sequence of working sets, and on all columns if a set grows too large."""
    layout = objective.layout
    is_small = layout.nnz <= _SMALL_NNZ
    fraction = _SMALL_DATA_FRACTION if is_small else layout.storage.max_working_set_fraction
    max_columns = layout.column_count * fraction
    required_columns, previous_gradient, skip_count = None, None, 0
    is_worthwhile = max_columns >= _MIN_INITIAL_COLUMNS and supports_working_set(objective)
    point = objective.evaluate_point(
        theta if objective.get_cached_loss(theta) else objective.center_one_hot_sets(theta)
    )
    while is_worthwhile:
        columns = _choose_working_set(objective, point, required_columns, previous_gradient)
        if not (subset := RestrictedProblem.from_columns(objective, columns, max_columns)):
            break
        iterates = islice(solver(*subset.restrict_point(objective, point)), skip_count, None)
        violation, was_solved = yield from _iterate_until_violation(
            objective, subset, iterates, point, tol
        )
        if not violation:
            return
        # After a set has been solved to `tol`, columns are only added, which ensures termination.
        required_columns = subset.columns if was_solved or required_columns else None
        previous_gradient, point = point.gradient, violation
        skip_count = 1  # the next starting point has already been yielded
        del subset, iterates  # frees the copy of X before the next one is made
    iterates = islice(solver(objective, point), skip_count, None)
    del point, previous_gradient  # frees their vectors once the solver has taken a step
    yield from iterates


@dataclass
class _CheckSchedule:
    """Decides at which iterates on one working set the other columns are checked."""

    _initial_value: float
    _max_relative_gap: float
    _decrement_threshold: float | None = None
    _previous_bound: float = 0.0
    _was_checked: bool = False

    def is_due(self, iterate: Iterate, is_solved: bool) -> bool:
        """Record `iterate`. `is_solved` says that its estimated gap is within the tolerance."""
        value, decrement = iterate.point.value, iterate.estimate.decrement
        bound, previous_bound = iterate.estimate.gap_bound, self._previous_bound
        self._previous_bound = bound
        if self._decrement_threshold is None:
            self._decrement_threshold = _FIRST_CHECK_FRACTION * decrement
        if self._was_checked:  # the set is probably final, so only the proof needs another check
            is_proof_near = (
                self._max_relative_gap * value < bound < previous_bound / _FAST_BOUND_RATIO
            )
            return is_solved and not is_proof_near
        has_moved = self._initial_value - value > _MIN_CHECKED_DECREASE * value
        self._was_checked = is_solved or (has_moved and decrement < self._decrement_threshold)
        return self._was_checked


def _iterate_until_violation(
    objective: Objective,
    subset: RestrictedProblem,
    iterates: Iterator[Iterate],
    start: Point,
    tol: float,
) -> Generator[Iterate, None, tuple[Point | None, bool]]:
    """Yield `iterates`, checking the columns outside `subset` when the decrement is small.

    Returns the point at which a check failed, or None, and whether the set had been solved.
    """

    def find_violation(iterate: Iterate | None) -> Point | None:
        """Return the full point of `iterate` if a column outside the set should be nonzero."""
        theta = iterate.get_full_theta() if iterate else start.theta
        # The set's logits save half of the pass, but the next fit on a path cannot reuse it then.
        logits = iterate.point.logits if iterate and not objective.warm_start_cache else None
        point = objective.evaluate_point(theta, logits)
        count = objective.coordinator.reduce_sum(
            count_violations, point.gradient, subset.columns, objective.slice_config
        )
        return point if count.get() else None

    stall_detector, last = StallDetector(N_ITER_NO_CHANGE // 2), None
    schedule = _CheckSchedule(start.value, tol**2)
    for iteration, (point, estimate, _) in enumerate(iterates):
        last = Iterate(point, estimate, cache(partial(subset.expand_vector, point.theta)))
        has_stalled = stall_detector.has_stalled(point.value, estimate.decrement)
        is_solved = estimate_relative_gap(point, estimate, iteration) <= tol**2 or has_stalled
        is_due = schedule.is_due(last, is_solved) or has_stalled
        violation = find_violation(last) if is_due else None
        yield last._replace(estimate=replace(estimate, is_conclusive=is_due and not violation))
        if violation or has_stalled:
            return violation, is_solved
    # Rounding error left the solver no step. Check its last point, and yield it again.
    violation = find_violation(last)
    if last and not violation:
        yield last
    return violation, True


def _choose_working_set(
    objective: Objective,
    point: Point,
    required_columns: DistributedValue | None,
    previous_gradient: DistributedValue | None,
) -> DistributedValue:
    coordinator, row_count = objective.coordinator, objective.layout.row_count
    gradient_sum = coordinator.reduce_sum(np.sum, point.gradient)  # before `value` runs a round
    if not math.isfinite(point.value + gradient_sum.get()):
        raise NotFiniteError(0)
    min_size = max(_MIN_INITIAL_COLUMNS, int(_INITIAL_COLUMNS_PER_ROW * row_count))
    return coordinator.apply(
        choose_columns,
        point.gradient,
        point.theta,
        required_columns,
        min_size,
        objective.slice_config,
        previous_gradient,
    )
