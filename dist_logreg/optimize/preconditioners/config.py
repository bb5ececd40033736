"""The available approximations of the Hessian, and the cost of building each.

Costs are computed from sizes, never timed, so that a fit is exactly reproducible. Their unit is
the time to process one dense entry in a pass over X.
"""

from dataclasses import dataclass, replace
from enum import Enum

from dist_logreg.distributed.layout import MAX_FACTOR_SIZE, Layout
from dist_logreg.linalg.block import Storage
from dist_logreg.optimize.objective import Objective

INITIAL_PASS_BUDGET = 15  # a matrix that costs at most this many passes is built immediately
MIN_BUDGET = 3e8  # the cost always allowed for a certificate or a check: about 0.1 s
MAX_CORE_SIZE = 128  # the frequent columns of sparse data that get a matrix, in each slice of θ
RANK = 24  # of the low-rank term, for each class
STEP_OVERHEAD = 4e6  # the Python overhead of a solver's iteration

_CALL_COST = 3e5  # the Python overhead of a pass, or of building one factor
_GATHERED_ENTRY_COST = 20.0  # of an entry that is sent to the coordinator
_FLOP_COST = 1 / 22  # in a large float64 matrix product; half that in float32
_MAX_LINE_CURVATURE_PASSES = 0.15
_MIN_ROWS_PER_COLUMN = 5  # for a useful sampled Hessian
_MAX_ROWS_PER_COLUMN = 5000  # each step then already divides the gap by about this


class Structure(Enum):
    DIAGONAL = "diagonal"
    PER_CLASS = "one matrix per class"
    JOINT = "one matrix for all classes"


@dataclass(frozen=True)
class PreconditionerConfig:
    """How to approximate the Hessian, and what that costs."""

    structure: Structure
    passes: float  # the cost of building it, in passes over X
    size: float = 0  # the number of entries that it stores
    row_fraction: float = 1.0  # of the rows, which are sampled for the matrices
    single_precision: bool = False
    damping: float = 0.0  # proximal only: the relative reduction of off-diagonal entries
    is_low_rank: bool = False  # a low-rank term is added to the diagonal
    is_damped: bool = False  # extra ridge is added to the diagonal
    has_core_matrix: bool = False  # a matrix replaces the core columns' diagonal
    extra_newton_steps: int = 0  # proximal only: for each `LassoSubproblem`


DIAGONAL = PreconditionerConfig(Structure.DIAGONAL, passes=1.5)


@dataclass(frozen=True)
class OperationCosts:
    """The costs of operations on X, summed over all shards."""

    row_count: float
    block_width: float  # the columns of the widest block, including the intercept
    nnz_per_row: float  # the mean, over all column blocks
    slice_count: int
    output_count: int
    storage: Storage
    has_full_rows: bool

    @staticmethod
    def from_objective(objective: Objective) -> "OperationCosts":
        return OperationCosts.from_layout(objective.layout, objective.config.loss.output_count)

    @staticmethod
    def from_layout(
        layout: Layout, output_count: int, row_fraction: float = 1.0
    ) -> "OperationCosts":
        return OperationCosts(
            row_count=layout.row_count * row_fraction,
            block_width=max(layout.column_counts) + 1,
            nnz_per_row=layout.nnz / layout.row_count,
            slice_count=len(layout.column_ranges),
            output_count=output_count,
            storage=layout.storage,
            has_full_rows=layout.has_full_rows,
        )

    @property
    def product_cost(self) -> float:
        return (
            self.row_count
            * self.nnz_per_row
            * self.storage.entry_cost
            * max(1, self.output_count / 3)
        )

    @property
    def pass_cost(self) -> float:
        return (
            self.product_cost
            + 10 * self.output_count * (self.row_count + self.block_width * self.slice_count)
            + _CALL_COST
        )

    @property
    def is_line_curvature_cheap(self) -> bool:
        """Whether the second derivative along a step costs a small part of a pass."""
        reads_once = (
            self.has_full_rows and self.storage.has_blas_gram
        )  # but twice with that derivative
        cost = 20 * self.output_count * self.row_count + _CALL_COST
        return not reads_once and cost <= _MAX_LINE_CURVATURE_PASSES * self.pass_cost

    @property
    def row_gram_cost(self) -> float:
        """The cost of XXᵀ in float32."""
        return self.row_count**2 * self.nnz_per_row * _FLOP_COST / 2

    @property
    def row_gram_passes(self) -> float:
        return (self.row_gram_cost + self.get_cholesky_cost(self.row_count)) / self.pass_cost

    @property
    def is_tiny(self) -> bool:
        """Whether the arithmetic of a pass costs less than its Python overhead."""
        return self.pass_cost < 2 * _CALL_COST

    def get_gram_update_cost(self, flop_cost: float) -> float:
        """Return the cost of adding one row to one Gram matrix in each column block."""
        pair_cost = flop_cost if self.storage.has_blas_gram else self.storage.pair_cost
        return self.nnz_per_row**2 / self.slice_count * pair_cost + 5 * self.nnz_per_row + 20

    def get_newton_cost(self, couples_classes: bool, use_qr: bool = False) -> float:
        """Return the cost of summing the full Hessian and factoring it with pivoting."""
        group_size = self.output_count if couples_classes else 1
        size = group_size * self.block_width * self.slice_count
        if use_qr:
            sum_cost = 8 * _FLOP_COST * self.row_count * group_size * size**2
        else:
            gram_cost = (
                self.row_count * replace(self, slice_count=1).get_gram_update_cost(_FLOP_COST)
                + _CALL_COST
            )
            sum_cost = group_size * (group_size + 1) / 2 * gram_cost
        gather_cost = (
            _GATHERED_ENTRY_COST * self.row_count * self.nnz_per_row * (not self.has_full_rows)
        )
        return (
            self.output_count
            / group_size
            * (sum_cost + gather_cost + 3 * self.get_cholesky_cost(size) + _CALL_COST)
        )

    def get_factorization_cost(self, size: float) -> float:
        """Return the cost of factoring a `size` × `size` matrix in each slice of θ."""
        return self.slice_count * self.get_cholesky_cost(size) + _CALL_COST

    @staticmethod
    def get_cholesky_cost(size: float) -> float:
        return size**3 / 3 * 2 * _FLOP_COST + 15 * size**2


def configure_exact(objective: Objective) -> PreconditionerConfig:
    """Configure the Hessian from every row, which is exact if no row is partitioned."""
    if not objective.config.loss.couples_classes:
        return configure_per_class(objective)
    costs = OperationCosts.from_objective(objective)
    class_count, size = costs.output_count, costs.output_count * costs.block_width
    gram_cost = costs.row_count * costs.get_gram_update_cost(_FLOP_COST) + _CALL_COST
    cost = class_count * (class_count - 1) / 2 * gram_cost + costs.get_factorization_cost(size)
    return PreconditionerConfig(Structure.JOINT, cost / costs.pass_cost, size**2)


def configure_per_class(objective: Objective) -> PreconditionerConfig:
    """Configure one matrix per class, from every row."""
    costs = OperationCosts.from_objective(objective)
    cost = costs.output_count * (
        costs.row_count * costs.get_gram_update_cost(_FLOP_COST)
        + costs.get_factorization_cost(costs.block_width)
    )
    return PreconditionerConfig(
        Structure.PER_CLASS, cost / costs.pass_cost, costs.output_count * costs.block_width**2
    )


def configure_sampled(
    costs: OperationCosts, single_precision: bool = True, sample_multiplier: float = 1
) -> PreconditionerConfig:
    """Configure one matrix per class, from a sample that costs `sample_multiplier` passes."""
    single_precision = single_precision and costs.storage.has_blas_gram and costs.block_width > 128
    row_cost = costs.output_count * costs.get_gram_update_cost(
        _FLOP_COST / 2 if single_precision else _FLOP_COST
    )
    affordable_size = min(costs.pass_cost / row_cost, _MAX_ROWS_PER_COLUMN * costs.block_width)
    sample_size = sample_multiplier * max(
        affordable_size, _MIN_ROWS_PER_COLUMN * costs.block_width, 1000
    )
    row_fraction = sample_size / costs.row_count if sample_size < costs.row_count / 2 else 1.0
    cost = (
        row_fraction * costs.row_count * row_cost
        + costs.output_count * costs.get_factorization_cost(costs.block_width)
    )
    return PreconditionerConfig(
        Structure.PER_CLASS,
        passes=cost / costs.pass_cost + DIAGONAL.passes,
        size=costs.output_count * costs.block_width**2,
        row_fraction=row_fraction,
        single_precision=single_precision,
    )


def configure_core(costs: OperationCosts, column_count: int) -> PreconditionerConfig:
    """Configure a diagonal with a sampled matrix on `column_count` columns, for each class."""
    nnz_per_row = min(column_count, costs.nnz_per_row)
    core_costs = replace(costs, block_width=column_count + 1, nnz_per_row=nnz_per_row)
    config = configure_sampled(core_costs, single_precision=False)
    passes = (config.passes - DIAGONAL.passes) * core_costs.pass_cost / costs.pass_cost
    return replace(
        config, structure=Structure.DIAGONAL, passes=passes + DIAGONAL.passes, has_core_matrix=True
    )


def configure_low_rank(costs: OperationCosts) -> PreconditionerConfig:
    """Configure a diagonal with a term of rank `RANK` for each class."""
    # BLAS multiplies by many vectors at a higher rate than the kernels multiply by a few.
    product_cost = (
        replace(costs, output_count=RANK).product_cost / 1.5
        + 40 * RANK * costs.block_width * costs.slice_count
    )
    return PreconditionerConfig(
        Structure.DIAGONAL,
        passes=costs.output_count * (product_cost + 3 * _CALL_COST) / costs.pass_cost
        + DIAGONAL.passes,
        size=2 * costs.output_count * RANK * costs.block_width,
        is_low_rank=True,
    )


def configure_within_budget(objective: Objective, passes: float) -> PreconditionerConfig:
    """Return the most accurate float64 configuration that costs at most `passes` passes."""
    if objective.layout.has_sliced_theta_blocks:
        return DIAGONAL
    for config in (
        configure_exact(objective),
        configure_sampled(OperationCosts.from_objective(objective), single_precision=False),
    ):
        is_possible = objective.layout.has_full_rows or config.structure is not Structure.JOINT
        if is_possible and config.passes <= passes and config.size <= MAX_FACTOR_SIZE:
            return config
    return DIAGONAL
