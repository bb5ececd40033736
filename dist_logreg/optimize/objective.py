"""The objective on partitioned data: its value, gradient and curvature at any θ.

θ is partitioned like the columns of X, into slices of shape (columns + 1, K). The last row of a
slice is its contribution to the intercept, so all blocks compute their partial logits in the same
way. These contributions sum to the intercept. In a slice of a gradient, by contrast, the last row
is the complete derivative with respect to the intercept.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.layout import Layout, fill_ranges, select_ranges
from dist_logreg.distributed.queued_calls import Compression, DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.optimize.cache import DataCache, LossEvaluation, WarmStartCache
from dist_logreg.optimize.column_statistics import (
    ColumnMagnitudes,
    compute_magnitudes,
    compute_shift,
    sum_about_shift,
)
from dist_logreg.optimize.loss_passes import (
    evaluate_loss,
    evaluate_losses_between,
    run_fused_hessian_product,
    run_fused_loss,
)
from dist_logreg.optimize.objective_config import ObjectiveConfig
from dist_logreg.optimize.one_hot import OneHotSets
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.penalties.columnwise import ColumnwisePenalty
from dist_logreg.optimize.vectors import compute_max_change

_MAX_GATHERED_SIZE = 1 << 21  # coefficients in one round, which the scheduler may have to hold


@dataclass(frozen=True)
class Point:
    """The objective evaluated at `theta`. `gradient` excludes the L1 term."""

    theta: DistributedValue
    logits: DistributedValue
    gradient: DistributedValue
    reduced_value: DistributedValue

    @property
    def value(self) -> float:
        """The objective's value. The first access runs the queued calls that compute it."""
        return self.reduced_value.get()


@dataclass(frozen=True)
class Objective:
    """Σ weight · loss + penalty, on the blocks of X.

    Methods that return a `DistributedValue` or a `Point` only queue calls on the coordinator.
    Where blocks hold full rows, `matvec`, the loss and `rmatvec` are fused into one pass over X.

    Attributes
    ----------
    layout : Layout
        The coordinator's layout, or that of a subset of its rows or columns.
    config : ObjectiveConfig
        For all the columns. A call on slices of θ takes `slice_config` instead.
    class_weight_sums : ndarray of shape (n_classes,)
        The total weight of each class.
    scale : float
        The factor that converts values to the objective that users see: C, or 1 with no penalty.
    warm_start_cache : WarmStartCache or None
        Set if a later fit or the standard errors will reuse this fit's last passes.
    get_one_hot_sets : callable
        Detects the one-hot sets on first use. It returns only sets whose penalty is pure L2, and
        None if there is no intercept.
    scaling : tuple of two ndarrays of shape (d,), or None
        The centers and scales, if X holds (x − centers) / scales for the user's columns x.
    known_shift : DistributedValue or None
        Replaces the computation of `shift`, which takes a round. Copies of rows inherit it.
    may_round : bool
        Whether the products may exchange their vectors in float32. They then prove nothing.
    is_sample_representative : bool
        Whether a sample of rows gives each column's curvature, with no pass for `compute_moments`.
    """

    coordinator: Coordinator
    layout: Layout
    X: DistributedValue
    targets: DistributedValue
    config: ObjectiveConfig
    class_weight_sums: np.ndarray
    scale: float = 1.0
    cache: DataCache = field(default_factory=DataCache)
    warm_start_cache: WarmStartCache | None = None
    get_one_hot_sets: Callable[[], OneHotSets | None] = lambda: None
    scaling: tuple[np.ndarray, np.ndarray] | None = None
    known_shift: DistributedValue | None = None
    may_round: bool = False
    is_sample_representative: bool = False

    @cached_property
    def slice_config(self) -> ObjectiveConfig | DistributedValue:
        """`config` as an argument of a call on slices, with each slice's part of the penalty."""
        if not isinstance(self.config.penalty, ColumnwisePenalty):
            return self.config
        indices = self.layout.split_columns(np.arange(self.layout.column_count))
        return self.scatter_slices(list(map(self.config.select_columns, indices)))

    def matvec(self, theta: DistributedValue) -> DistributedValue:
        """z = Σⱼ Xⱼθⱼ: each block's partial logits, summed along its grid row."""
        return self._apply_to_theta(BlockMatrix.matvec, theta, into=PartitionAxis.SAMPLES)

    def rmatvec(self, residuals: DistributedValue) -> DistributedValue:
        """Σ (h − y)x: each block's sum over its rows, summed along its grid column."""
        return self.coordinator.apply(
            BlockMatrix.rmatvec,
            self.X,
            residuals,
            into=PartitionAxis.FEATURES,
            compression=Compression(self.may_round),
        )

    def _apply_to_theta(
        self, function: Callable[..., Any], theta: DistributedValue, *arguments: Any, into: Any
    ) -> Any:
        """Queue `function(block, theta, *arguments)`, which reads θ only to multiply the block."""
        layout, required_columns = self.layout, None
        # Under L1, θ is mostly zeros, which are not sent in any case.
        is_worthwhile = layout.storage.has_rare_columns and not self.config.penalty.l1
        if is_worthwhile and layout.has_sliced_theta_blocks:
            required_columns = self.get_or_compute(_find_required_columns)
        compression = Compression(self.may_round, required_columns)
        return self.coordinator.apply(
            function, self.X, theta, *arguments, into=into, compression=compression
        )

    def evaluate_point(
        self, theta: DistributedValue, logits: DistributedValue | None = None
    ) -> Point:
        """Queue the value and the gradient at `theta`, or at its projection onto the bounds.

        If that point's `logits` are known, with the offsets, X is read only for the gradient.
        """
        coordinator, config = self.coordinator, self.slice_config
        if PenaltyTerm.BOUNDS in self.config.penalty.terms and not self.get_cached_loss(theta):
            theta = coordinator.apply(ObjectiveConfig.project_theta, config, theta)
        loss = self.get_cached_loss(theta) or self._compute_loss(theta, logits)
        if self.warm_start_cache and not (self.may_round or logits):
            self.warm_start_cache.loss = loss
        penalty = coordinator.reduce_sum(ObjectiveConfig.compute_penalty, config, theta)
        z = self._project_on_prior(theta)
        value = coordinator.apply(self.config.add_values, loss.value, penalty, z)
        gradient = coordinator.apply(
            ObjectiveConfig.add_penalty_gradient, config, loss.gradient, theta, z
        )
        return Point(theta, loss.logits, gradient, value)

    def _project_on_prior(self, theta: DistributedValue) -> DistributedValue | None:
        """Queue the z of `PriorBlock`, if there is a prior."""
        if not self.config.prior_block:
            return None
        return self.coordinator.reduce_sum(
            ObjectiveConfig.project_on_prior, self.slice_config, theta
        )

    def _compute_loss(
        self, theta: DistributedValue, logits: DistributedValue | None
    ) -> LossEvaluation:
        """Queue the logits z = Xθ, the loss and its residuals h − y, and the sum Σ (h − y)x."""
        coordinator, loss = self.coordinator, self.config.loss
        if self.layout.has_full_rows and not logits:
            axes = PartitionAxis.SAMPLES, PartitionAxis.REDUCED, PartitionAxis.FEATURES
            logits, value, gradient = self._apply_to_theta(
                run_fused_loss, theta, self.targets, loss, into=axes
            )
        else:
            axes = PartitionAxis.SAMPLES, PartitionAxis.REDUCED, PartitionAxis.SAMPLES
            logits, value, residuals = coordinator.apply(
                evaluate_loss,
                logits or self.matvec(theta),
                bool(logits),
                self.targets,
                loss,
                into=axes,
            )
            gradient = self.rmatvec(residuals)
        return LossEvaluation(theta, logits, value, gradient)

    def evaluate_between(self, start: Point, end: Point, fractions: np.ndarray) -> np.ndarray:
        """Return the values at `fractions` of the step from `start` to `end`, without reading X."""
        coordinator, config = self.coordinator, self.config
        losses = coordinator.reduce_sum(
            evaluate_losses_between, start.logits, end.logits, fractions, self.targets, config.loss
        )
        penalties = coordinator.reduce_sum(
            ObjectiveConfig.evaluate_between, self.slice_config, start.theta, end.theta, fractions
        )
        if block := config.prior_block:
            ends = map(self._project_on_prior, (start.theta, end.theta))
            priors = coordinator.apply(block.evaluate_between, *ends, fractions)
            penalties = coordinator.apply(operator.add, penalties, priors)
        return losses.get() + penalties.get()

    def compute_penalty_product(
        self, loss_product: DistributedValue, step: DistributedValue
    ) -> DistributedValue:
        """Return `loss_product` plus the product of the penalty's Hessian with `step`."""
        arguments = self.slice_config, loss_product, step, self._project_on_prior(step)
        return self.coordinator.apply(ObjectiveConfig.add_penalty_curvature, *arguments)

    def compute_curvature(self, logits: DistributedValue) -> DistributedValue:
        return self.coordinator.apply(self.config.loss.compute_curvature, logits, self.targets)

    def hessian_matvec(
        self, curvature: DistributedValue, step: DistributedValue
    ) -> DistributedValue:
        """Return H · `step`, where H is the Hessian for the result of `compute_curvature`."""
        coordinator, loss, axis = self.coordinator, self.config.loss, PartitionAxis.FEATURES
        if self.layout.has_full_rows:
            product = self._apply_to_theta(
                run_fused_hessian_product, step, curvature, loss, into=axis
            )
        else:
            product = self.rmatvec(
                coordinator.apply(loss.hessian_matvec, curvature, self.matvec(step))
            )
        return self.compute_penalty_product(product, step)

    def compute_moments(self, weights: DistributedValue) -> DistributedValue:
        """Queue `BlockMatrix.compute_moments` about `shift`, for the rows' `weights`."""
        return sum_about_shift(BlockMatrix.compute_moments, self.X, self.shift, weights)

    def compute_max_logit_change(
        self, logits: DistributedValue, previous: DistributedValue
    ) -> DistributedValue:
        return self.coordinator.apply(
            compute_max_change, logits, previous, into=PartitionAxis.REDUCED, combine=max
        )

    def build_constant_theta(self, intercept: np.ndarray | float = 0.0) -> DistributedValue:
        """Return the θ that has `intercept` and zero coefficients."""
        column_counts = self.scatter_slices(self.layout.column_counts)
        return self.coordinator.apply(
            _build_constant_theta, column_counts, intercept, self.slice_config
        )

    def center_coefficients(self, theta: DistributedValue) -> DistributedValue:
        return self.coordinator.apply(ObjectiveConfig.center_coefficients, self.slice_config, theta)

    def center_step(self, theta: DistributedValue, step: DistributedValue) -> DistributedValue:
        return self.coordinator.apply(ObjectiveConfig.center_step, self.slice_config, theta, step)

    def center_one_hot_sets(self, theta: DistributedValue) -> DistributedValue:
        return sets.center_coefficients(theta) if (sets := self.get_one_hot_sets()) else theta

    def scatter_slices(self, slices: Sequence[Any]) -> DistributedValue:
        """Wrap one value for each slice of θ."""
        return self.coordinator.scatter(PartitionAxis.FEATURES, slices, self.layout)

    def scatter_columns(self, array: np.ndarray) -> DistributedValue:
        """Partition `array`, whose first axis has length d, like the columns of X."""
        return self.scatter_slices(self.layout.split_columns(array))

    def gather_columns(self, value: DistributedValue) -> np.ndarray:
        """The inverse of `scatter_columns`."""
        return self.layout.join_columns(self.coordinator.gather(value))

    def scatter_theta(self, coef: np.ndarray, intercept: np.ndarray) -> DistributedValue:
        """Build a centered θ from `coef` of shape (d, K) and `intercept` of shape (K,)."""
        slices = self.layout.split_theta(coef, intercept * self.config.fit_intercept)
        return self.center_coefficients(self.scatter_slices(slices))

    def scatter_shifted(self, step: np.ndarray, shift: np.ndarray) -> DistributedValue:
        """Build an uncentered change of θ from (d + 1, K) coefficients of (x − shift, 1)."""
        return self.scatter_slices(self.layout.split_theta(step[:-1], step[-1] - shift @ step[:-1]))

    def gather_theta(self, theta: DistributedValue) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `scatter_theta`. A long θ arrives in several rounds, to bound memory."""
        coordinator, layout, output_count = (
            self.coordinator,
            self.layout,
            self.config.loss.output_count,
        )
        # Centering each batch saves a copy of θ, but a columnwise penalty needs whole slices.
        config = None if isinstance(self.config.penalty, ColumnwisePenalty) else self.config
        theta = theta if config else self.center_coefficients(theta)
        coef = np.empty((layout.column_count, output_count), order="F")  # `coef_` is its transpose
        batch_length = max(1, _MAX_GATHERED_SIZE // (output_count * self.config.slice_count))
        for start in range(0, max(layout.column_counts), batch_length):
            span = slice(start, start + batch_length)
            batches = coordinator.gather(coordinator.apply(_take_batch, theta, span, config))
            for ranges, (rows, _) in zip(layout.column_ranges, batches, strict=True):
                fill_ranges(coef, select_ranges(ranges, span), rows)
        return coef, np.add.reduce([intercept for _, intercept in batches])

    def with_targets(self, targets: DistributedValue) -> "Objective":
        return replace(self, targets=targets, warm_start_cache=None)

    def with_data(self, X: DistributedValue, targets: DistributedValue) -> "Objective":
        """Return the objective on a temporary copy of some data. Its cache is freed with it."""
        config = replace(self.config, slice_count=len(X.layout.column_ranges))
        objective = self.with_targets(targets)
        return replace(objective, X=X, layout=X.layout, config=config, cache=DataCache())

    def copy_rows(self, row_indices: DistributedValue, row_counts: list[int]) -> DistributedValue:
        """Copy the rows of X at each slice's sorted `row_indices`, which number `row_counts`."""
        indices = self.coordinator.convert_to_block_indices(row_indices)
        layout = self.layout.with_row_counts(row_counts)
        return self.coordinator.apply(BlockMatrix.select_rows, self.X, indices, layout=layout)

    def get_cached_loss(self, theta: DistributedValue) -> LossEvaluation | None:
        loss = self.warm_start_cache.loss if self.warm_start_cache else None
        return loss if loss and loss.theta is theta else None

    def get_or_compute[Result](self, compute: Callable[["Objective"], Result]) -> Result:
        """Return `compute(self)`, cached for all folds and penalties. It may depend only on X."""
        return self.cache.get_or_compute(compute, self, self.X)

    @property
    def shift(self) -> DistributedValue:
        """A value of each column, or zeros. Second moments are summed about it.

        This avoids cancellation in a column with a large mean and a small spread, such as dates.
        """
        return self.known_shift or self.get_or_compute(_compute_shift)

    @property
    def magnitudes(self) -> ColumnMagnitudes:
        return self.get_or_compute(_compute_magnitudes)


def _find_required_columns(objective: Objective) -> DistributedValue:
    return objective.coordinator.apply(
        BlockMatrix.find_nonempty_columns, objective.X, into=PartitionAxis.FEATURES, combine=None
    )


def _compute_shift(objective: Objective) -> DistributedValue:
    return compute_shift(objective.X, objective.config.fit_intercept)


def _compute_magnitudes(objective: Objective) -> ColumnMagnitudes:
    return compute_magnitudes(objective.X, objective.shift)


def _take_batch(
    theta: np.ndarray, span: slice, config: ObjectiveConfig | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients in `span` and the intercept, centered if `config` is given."""
    if config and config.loss.couples_classes:
        batch = config.center_coefficients(np.concatenate([theta[:-1][span], theta[-1:]]))
        return batch[:-1], batch[-1]
    return theta[:-1][span], theta[-1]


def _build_constant_theta(
    column_count: int, intercept: np.ndarray | float, config: ObjectiveConfig
) -> np.ndarray:
    theta = np.zeros((column_count + 1, config.loss.output_count))
    theta[-1] = intercept * config.fit_intercept / config.slice_count
    return theta
