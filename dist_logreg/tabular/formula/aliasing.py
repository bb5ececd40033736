"""Leave out the terms that earlier terms imply, so that an unpenalized X has full rank.

As in R, the test is numerical, so it also covers combinations that never occur, and a column that
is both linear and a spline. Plain columns are never left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.linalg import solve_triangular

from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.backend import Backend
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.encoding import combinations
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, Feature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.encoding.quantiles import group_by_worker
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.table import DistributedTable, LabeledBatch

MAX_CHECKED_TERMS = 5_000

# A term is aliased if earlier terms leave at most this fraction of its sum of squares.
_MAX_RESIDUAL_FRACTION = 1e-10
_BLOCK_SIZE = 128
_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_TERM = 20_000, 10
# A row lies in the span of the sample if its product with a unit null vector is at most this.
_MAX_NULL_PRODUCT = 1e-8
_NULL_VECTOR_ROUNDING = 1e-12  # a smaller entry of a unit null vector is treated as zero


def remove_aliased_terms(
    backend: Backend,
    table: DistributedTable,
    features: list[Feature],
    weight: str | None,
    fit_intercept: bool,
) -> list[Feature]:
    """Return `features` with `aliased` set in each product. Earlier products have precedence."""
    schema = TableSchema(features, "", [], True, None, [], "impute")
    if schema.term_count > MAX_CHECKED_TERMS:
        log_warning(
            f"the formula has more than {MAX_CHECKED_TERMS:,} terms, so those that other terms "
            "imply are kept, and their coefficients are not unique"
        )
        return features
    gram = _compute_spanning_gram(backend, table, schema, weight)
    slices = build_slices(feature.term_count for feature in features)
    pairs = list(zip(features, slices, strict=True))
    orders = [np.array([schema.term_count] * fit_intercept, np.int64)]
    for feature, span in sorted(pairs, key=lambda pair: isinstance(pair[0], ProductFeature)):
        orders.append(span.start + _order_terms(feature))
    order, is_aliased = np.concatenate(orders), np.zeros(len(gram), bool)
    is_aliased[order] = ~find_independent_columns(gram[np.ix_(order, order)])
    return [
        replace(feature, aliased=np.flatnonzero(is_aliased[span]))
        if isinstance(feature, ProductFeature)
        else feature
        for feature, span in pairs
    ]


def find_independent_columns(gram: np.ndarray) -> np.ndarray:
    """Return the mask of the columns that the earlier ones do not span, by a Cholesky factor.

    LAPACK's pivoted factorization would choose by size, and not by order.
    """
    thresholds = _MAX_RESIDUAL_FRACTION * gram.diagonal()
    is_kept, remainder = np.zeros(len(gram), bool), gram.copy()
    for start in range(0, len(gram), _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, len(gram) - start)
        factor = np.zeros((size, size))
        for index in range(size):
            column = remainder[index:size, index] - factor[index:, :index] @ factor[index, :index]
            if column[0] > thresholds[start + index]:
                factor[index:, index], is_kept[start + index] = column / np.sqrt(column[0]), True
        kept = np.flatnonzero(is_kept[start : start + size])
        panel = solve_triangular(factor[np.ix_(kept, kept)], remainder[kept, size:], lower=True)
        remainder = remainder[size:, size:] - panel.T @ panel
    return is_kept


def _order_terms(feature: Feature) -> np.ndarray:
    """Return the terms with those of reference levels last, as those are the ones to leave out."""
    if not (isinstance(feature, ProductFeature) and feature.level_counts and len(feature.keys)):
        return np.arange(feature.term_count)
    digits = combinations.split_keys(feature.keys, feature.level_counts)
    reference_counts = np.append(np.equal(digits, 0).sum(axis=0), [0] * feature.has_other)
    return np.argsort(np.tile(reference_counts, feature.column_count), kind="stable")


@dataclass(frozen=True)
class _NullVector:
    """A combination of terms that is zero on the sample. `schema` has only the features in it."""

    schema: TableSchema
    theta: np.ndarray  # (terms + 1, 1), with the intercept last

    @staticmethod
    def from_gram(schema: TableSchema, gram: np.ndarray, is_kept: np.ndarray) -> "_NullVector":
        norms = np.sqrt(np.where(gram.diagonal(), gram.diagonal() / max(gram[-1, -1], 1), 1))
        scaled = gram / norms / norms[:, None]
        vector = np.where(is_kept, 0, np.random.default_rng(0).uniform(1, 2, len(gram)))
        right_side = scaled[is_kept] @ vector
        vector[is_kept] = -np.linalg.solve(scaled[np.ix_(is_kept, is_kept)], right_side)
        vector /= np.linalg.norm(vector)
        counts = [feature.term_count for feature in schema.features]
        is_nonzero = ~is_kept | (np.abs(vector) > _NULL_VECTOR_ROUNDING)
        is_used = [is_nonzero[span].any() for span in build_slices(counts)]
        is_used = is_used if any(is_used) else [True] * len(counts)  # the sample has no rows
        theta = (vector / norms)[np.append(np.repeat(is_used, counts), True), None]
        return _NullVector(replace(schema, features=[*compress(schema.features, is_used)]), theta)

    def flag_nonzero_rows(self, batch: ParsedBatch) -> np.ndarray:
        products = _encode_batch(self.schema, batch).matvec(self.theta)
        return np.abs(products[:, 0]) > _MAX_NULL_PRODUCT


def _encode_batch(schema: TableSchema, batch: ParsedBatch) -> BlockMatrix:
    return BlockMatrix([[schema.encode_batch(batch, DataWarningCounts())]])


def _compute_spanning_gram(
    backend: Backend, table: DistributedTable, schema: TableSchema, weight: str | None
) -> np.ndarray:
    """Return (X, 1)ᵀ(X, 1) for rows that span all those of positive weight.

    They are a sample, and then each row that is not orthogonal to a random null vector of it.
    """
    groups = group_by_worker(table.column_groups[0].batches)

    def sum_gram(stride: int, null_vector: _NullVector | None) -> np.ndarray:
        arguments = schema, weight, stride, null_vector
        inputs = [(worker, (batches, *arguments)) for worker, batches in groups]
        lower = np.tril(sum(backend.run_tasks(_sum_gram, inputs)))
        return lower + np.tril(lower, -1).T

    sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_TERM * schema.term_count)
    stride = max(1, int(table.class_counts.sum()) // sample_size)
    gram = sum_gram(stride, None)
    if stride == 1 or (is_kept := find_independent_columns(gram)).all():
        return gram
    return gram + sum_gram(1, _NullVector.from_gram(schema, gram, is_kept))


def _sum_gram(
    batches: Sequence[LabeledBatch],
    schema: TableSchema,
    weight: str | None,
    stride: int,
    null_vector: _NullVector | None,
) -> np.ndarray:
    """Return the lower triangle of the Gram matrix of the rows that the last three select."""
    gram = np.zeros((schema.term_count + 1,) * 2)
    for batch in batches:
        is_selected = np.zeros(len(batch.labels), bool)
        is_selected[::stride] = batch.parsed.get_values(weight)[::stride] > 0 if weight else True
        parsed = batch.parsed.filter_rows(is_selected)
        if null_vector and len(parsed):
            parsed = parsed.filter_rows(null_vector.flag_nonzero_rows(parsed))
        if row_count := len(parsed):
            arguments = np.arange(row_count), np.ones(row_count), np.zeros(schema.term_count)
            _encode_batch(schema, parsed).add_gram(*arguments, gram)
    return gram
