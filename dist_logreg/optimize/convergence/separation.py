"""Detection of separation along directions that no penalty or bound limits.

If some direction lowers the loss of some rows and raises that of none, there is no finite optimum:
the objective converges while θ diverges. The symptom is a Newton step that still changes some
logits by about 1, whereas at a finite optimum it changes none. A gain is a logit, or a change of
one, signed so that positive favors the row's label (see `compute_gains`).
"""

from dataclasses import replace

import numpy as np

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.convergence.newton_step import compute_newton_step
from dist_logreg.optimize.losses import Loss
from dist_logreg.optimize.objective import Objective, ObjectiveConfig, Point
from dist_logreg.optimize.preconditioners.config import (
    DIAGONAL,
    MIN_BUDGET,
    OperationCosts,
    configure_within_budget,
)
from dist_logreg.optimize.preconditioners.preconditioner import Preconditioner
from dist_logreg.optimize.preconditioners.proximal import (
    ProximalMetric,
    build_proximal_preconditioner,
    find_core_columns,
)
from dist_logreg.optimize.preconditioners.smooth import build_preconditioner
from dist_logreg.optimize.solvers.interface import Iterate
from dist_logreg.optimize.solvers.line_search import search_line
from dist_logreg.optimize.vectors import compute_dot

# Relative to the objective. At this decrement all other directions have converged, and the
# curvature along a separating direction is still above rounding error.
_DECISIVE_DECREMENT = 1e-10
_PERFECT_FIT_LOSS = 1e-8  # relative to the weight of the rarest class
_MIN_DRIFT = 0.1  # a logit that gains more in one Newton step is still diverging
_NEGLIGIBLE_CHANGE = 1e-2  # of a logit, absolute or relative to the largest gain
_SEPARATED_GAIN = 14  # a row with a larger gain is itself separated, and may lose some of it
_MAX_GAIN = 20  # larger gains are capped when the Newton step is computed
_LARGE_LOGIT = 50  # above this magnitude, the change of a logit is measured relative to the logit
_LEADING_FRACTION = 0.2  # columns are reported down to this fraction of the largest effect
_CHECK_PASSES = 30  # the cost allowed for one Newton step, in passes over X
_MAX_REFINEMENT_STEPS = 8
_MAX_CORE_SIZE = 500


class SeparationDetector:
    """Checks the iterates of one solve. `columns` lists the separating columns, once found."""

    def __init__(self, objective: Objective, is_enabled: bool) -> None:
        self.columns: list[int] = []
        self._objective = objective
        self._is_enabled = is_enabled and not objective.config.penalty.is_coercive
        self._has_drifted = self._has_run = False

    def detect_perfect_fit(self, iterate: Iterate) -> bool:
        """Detect complete separation, where the loss tends to zero."""
        weights, value = self._objective.class_weight_sums, iterate.point.value
        if self._is_enabled and value < _PERFECT_FIT_LOSS * weights[weights > 0].min():
            self.columns = _find_leading_columns(self._objective, iterate.get_full_theta())
        return bool(self.columns)

    def accept_interior_proof(self, point: Point) -> None:
        """End the checks, given that Newton's bound holds at `point` with no row relaxed.

        Its dual point then has only positive probabilities, so a finite optimum exists (Stiemke's
        lemma). Beyond `_MAX_GAIN`, rounding error could hide a row's part of the gradient.
        """
        if self._is_enabled:
            objective = self._objective
            arguments = point.logits, objective.targets, objective.config.loss
            self._is_enabled = (
                objective.coordinator.reduce_sum(_count_large_gains, *arguments).get() > 0
            )

    def is_due(self, point: Point, decrement: float) -> bool:
        """Return whether `check_step` would run the detection even if the gap is not small."""
        is_decisive = decrement <= _DECISIVE_DECREMENT * point.value
        return self._is_enabled and is_decisive and not self._has_run

    def check_step(self, iterate: Iterate, is_close: bool) -> bool:
        """Call after each step. Returns False if more steps are needed to decide on separation."""
        if not self._is_enabled:
            return True
        if iterate.estimate.decrement <= _DECISIVE_DECREMENT * iterate.point.value:
            if is_close or not self._has_run:
                self.run_detection(iterate)
            return True
        if is_close and not self._has_drifted:
            point = iterate.get_full_point(self._objective)
            self._has_drifted = _compute_probe_step(self._objective, point)[1] > _MIN_DRIFT
        return not self._has_drifted

    def run_detection(self, iterate: Iterate, pass_budget: int = 0) -> None:
        """Set `columns` if the Newton step at `iterate` is a separating direction.

        Up to `pass_budget` passes over X are spent on Newton steps that refine a slow solver's
        result, so that only the separating direction remains.
        """
        if not self._is_enabled:
            return
        objective, coordinator, self._has_run = self._objective, self._objective.coordinator, True
        point = iterate.get_full_point(objective)
        max_steps = min(pass_budget // _CHECK_PASSES, _MAX_REFINEMENT_STEPS)
        for step_count in range(max_steps + 1):
            step, max_gain, max_decrease = _compute_probe_step(objective, point)
            is_one_sided = max_gain > _MIN_DRIFT and max_decrease < _NEGLIGIBLE_CHANGE * max_gain
            if is_one_sided and _moves_typical_values(objective, step):
                self.columns = _find_leading_columns(
                    objective, coordinator.apply(np.negative, step)
                )
            if self.columns or not max_gain > _MIN_DRIFT or step_count == max_steps:
                return
            derivative = -coordinator.reduce_sum(compute_dot, point.gradient, step).get()
            accepted = search_line(
                objective, point, coordinator.apply(np.negative, step), derivative
            )
            point = accepted[0] if accepted else point


def flag_separated(
    change: np.ndarray, logits: np.ndarray, targets: Targets, loss: Loss
) -> np.ndarray:
    """Return an (n, K) mask of the diverging logits, given their `change` in a Newton step."""
    is_separated = loss.compute_gains(logits, targets) > _SEPARATED_GAIN
    return is_separated | (loss.compute_gains(change, targets) > _MIN_DRIFT)


def build_check_preconditioner(
    objective: Objective, point: Point, may_reuse: bool = False
) -> Preconditioner:
    """Build the most accurate preconditioner that costs at most `_CHECK_PASSES` passes."""
    config = configure_within_budget(objective, _CHECK_PASSES)
    return build_preconditioner(objective, point, config, may_reuse=may_reuse)


def _compute_probe_step(
    objective: Objective, point: Point
) -> tuple[DistributedValue, float, float]:
    """Return M⁻¹g for a new M, and the largest increase and decrease of a gain along −M⁻¹g."""
    coordinator, targets, loss = objective.coordinator, objective.targets, objective.config.loss
    if OperationCosts.from_objective(objective).get_newton_cost(loss.couples_classes) <= MIN_BUDGET:
        capped = objective.with_targets(coordinator.apply(_cap_gains, point.logits, targets, loss))
        point = capped.evaluate_point(point.theta)
        newton_step = compute_newton_step(capped, point, point.logits, MIN_BUDGET)
        step = _convert_to_probe(objective, point, newton_step.direction)
    elif objective.config.penalty.requires_proximal_steps:
        step = _convert_to_probe(objective, point, _compute_proximal_direction(objective, point))
    else:  # in a column layout, this misses a direction that spans several blocks
        step, _ = build_check_preconditioner(objective, point).solve(point)
    arguments = objective.matvec(step), point.logits, targets, loss
    max_gain, max_decrease = coordinator.apply(
        _find_extreme_gains, *arguments, into=PartitionAxis.REDUCED, combine=np.maximum
    ).get()
    return step, max_gain, max_decrease


def _compute_proximal_direction(objective: Objective, point: Point) -> DistributedValue:
    config = configure_within_budget(objective, _CHECK_PASSES)
    if config == DIAGONAL and find_core_columns(objective.config.penalty).sum() <= _MAX_CORE_SIZE:
        config = replace(config, has_core_matrix=True)
    preconditioner = build_proximal_preconditioner(objective, point, config)
    step, _ = preconditioner.solve(point)
    return objective.coordinator.apply(ProximalMetric.center_step, preconditioner.metric, step, -1)


def _convert_to_probe(
    objective: Objective, point: Point, direction: DistributedValue
) -> DistributedValue:
    """Return the negative of the part of `direction` that θ can follow without limit."""
    coordinator = objective.coordinator
    if objective.config.penalty:
        centered = objective.center_step(point.theta, direction)
        direction = coordinator.apply(
            ObjectiveConfig.mask_direction, objective.slice_config, centered
        )
    return coordinator.apply(np.negative, direction)


def _count_large_gains(logits: np.ndarray, targets: Targets, loss: Loss) -> int:
    return int(np.count_nonzero(loss.compute_gains(logits, targets) > _MAX_GAIN))


def _cap_gains(logits: np.ndarray, targets: Targets, loss: Loss) -> Targets:
    """Add offsets that limit gains to `_MAX_GAIN`, which keeps curvatures above rounding error."""
    excess = np.maximum(loss.compute_gains(logits, targets) - _MAX_GAIN, 0)
    return replace(targets, offset=targets.add_offset(loss.invert_gains(-excess, targets)))


def _find_extreme_gains(
    change: np.ndarray, logits: np.ndarray, targets: Targets, loss: Loss
) -> np.ndarray:
    scale = np.maximum(1, np.abs(logits).max(axis=1, keepdims=True) / _LARGE_LOGIT)
    gains = loss.compute_gains(-change, targets) / scale * (targets.weights > 0)[:, None]
    is_unseparated = loss.compute_gains(logits, targets) < _SEPARATED_GAIN
    return np.array([gains.max(), -gains.min(initial=0, where=is_unseparated)])


def _moves_typical_values(objective: Objective, step: DistributedValue) -> bool:
    """Return False if `step` is so small that it changes only the logits of outliers."""
    typical = objective.magnitudes.typical
    change = objective.coordinator.apply(
        _compute_typical_change, step, typical, into=PartitionAxis.REDUCED, combine=max
    )
    return change.get() > _NEGLIGIBLE_CHANGE


def _compute_typical_change(step: np.ndarray, typical: np.ndarray) -> float:
    return float(np.max(np.abs(step[:-1]).T * typical))


def _find_leading_columns(objective: Objective, direction: DistributedValue) -> list[int]:
    """Return the columns that change the logits most along `direction`, in decreasing order.

    Columns that a penalty or a bound stops are omitted.
    """
    coordinator = objective.coordinator
    moments = objective.compute_moments(coordinator.apply(_get_weight_column, objective.targets))
    effects = objective.gather_columns(coordinator.apply(_compute_effects, direction, moments))
    is_leading = effects >= _LEADING_FRACTION * effects.max()
    if objective.config.penalty:
        masked = coordinator.apply(
            ObjectiveConfig.mask_direction, objective.slice_config, direction
        )
        is_leading &= objective.layout.join_with_intercept(coordinator.gather(masked))[:-1].any(
            axis=1
        )
    leading = np.flatnonzero(is_leading)
    return leading[np.argsort(-effects[leading], kind="stable")].tolist()


def _get_weight_column(targets: Targets) -> np.ndarray:
    return targets.weights[:, None].copy()


def _compute_effects(direction: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return each column's largest |coefficient| times its standard deviation."""
    mean, mean_square = moments[:-1, :, 0].T / moments[-1, 0, 0]
    return np.abs(direction[:-1]).max(axis=1) * np.sqrt(np.maximum(mean_square - mean**2, 0))
