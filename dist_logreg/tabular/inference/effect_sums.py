"""The worker tasks of a table's marginal effects: sums over rows of effects and their Jacobians."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np

from dist_logreg.evaluation import marginal_effects
from dist_logreg.evaluation.marginal_effects import EffectSums
from dist_logreg.fitting.marginal_effects import sum_block_effects
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.batches import InputSplit
from dist_logreg.io.labels import SampleArrays
from dist_logreg.io.missing_values import mask_na_values
from dist_logreg.linalg.block_matrix import BlockMatrix
from dist_logreg.linalg.coded_matrix import CodedMatrix
from dist_logreg.tabular.effects.sampling import SampleLayout
from dist_logreg.tabular.encoding.columns import Column, NumericColumn, ParsedBatch
from dist_logreg.tabular.encoding.features.base import DataWarningCounts
from dist_logreg.tabular.encoding.kinds import NumericParser, parse_row_weights
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.inference.variables import VARIED_COLUMN, Variable, iterate_variables
from dist_logreg.tabular.predictor import (
    PassResult,
    TablePredictor,
    count_footer_lines,
    read_slices,
)

_PRODUCT_WIDTH = 32  # this many vectors share one read of X
_MAX_BATCH_SIZE = 1 << 21  # entries of those vectors
_MAX_SAMPLE_ROWS = 60


class _Item(NamedTuple):
    """One item's sums, apart from the product of X with `factors`."""

    values: np.ndarray
    factors: np.ndarray  # (n, reported classes · (classes − 1)): weighted derivatives by the logits
    term_indices: np.ndarray
    correction: np.ndarray  # what the Jacobian at `term_indices` adds to that product


class EffectAccumulator:
    """Sums over batches the items of `variables`: p at each level, or else its derivative."""

    def __init__(
        self, schema: TableSchema, linear: LinearPredictor, variables: Sequence[Variable]
    ) -> None:
        self._schema, self._linear, self._variables = schema, linear, variables
        shape = sum(len(variable.levels) or 1 for variable in variables), len(linear.coef)
        parameter_shape = len(linear.classes) - 1, schema.term_count + 1
        self.sums = EffectSums(0.0, np.zeros(shape), np.zeros(shape + parameter_shape))
        self.factor_count = len(linear.coef) * parameter_shape[0]

    def add_batch(
        self, batch: ParsedBatch, weights: np.ndarray, warning_counts: DataWarningCounts
    ) -> None:
        X = _convert_matrix(self._schema.encode_batch(batch, warning_counts))
        logits = self._linear.compute_logits(X, self._schema.parse_offsets(batch))
        self.sums = sums = replace(self.sums, weight=self.sums.weight + weights.sum())
        items = enumerate(self._iterate_items(batch, weights, logits))
        for group in batched(items, max(1, _PRODUCT_WIDTH // self.factor_count)):
            factors = np.vstack([item.factors.T for _, item in group])
            products = np.column_stack([factors @ X, factors.sum(axis=1)])
            for (index, item), product in zip(group, np.split(products, len(group)), strict=True):
                product[:, item.term_indices] += item.correction.T
                sums.values[index] += item.values
                sums.jacobian[index] += product.reshape(sums.jacobian.shape[1:])

    def _iterate_items(
        self, batch: ParsedBatch, weights: np.ndarray, logits: np.ndarray
    ) -> Iterator[_Item]:
        probabilities = self._linear.compute_probabilities(logits)
        slopes = _weight_rows(marginal_effects.compute_slopes(probabilities), weights)
        for variable in self._variables:
            indices = variable.term_indices
            coef = self._linear.coef[:, indices]
            if not variable.levels:
                terms = self._differentiate_terms(variable, batch)
                direction = terms @ marginal_effects.subtract_first_class(coef).T
                values, factors = marginal_effects.differentiate_along(probabilities, direction)
                yield _Item(
                    weights @ values, _weight_rows(factors, weights), indices, terms.T @ slopes
                )
                continue
            observed = self._encode_terms(variable, batch, batch.columns[variable.column])
            for value in variable.levels.values():
                column = variable.build_constant_column(value, len(batch))
                change = self._encode_terms(variable, batch, column) - observed
                changed = self._linear.compute_probabilities(logits + change @ coef.T)
                factors = _weight_rows(marginal_effects.compute_slopes(changed), weights)
                values = weights @ marginal_effects.select_reported_classes(changed)
                yield _Item(values, factors, indices, change.T @ factors)

    def _differentiate_terms(self, variable: Variable, batch: ParsedBatch) -> Any:
        """Return the central differences of the variable's terms; zero where it is missing."""
        parser = variable.source.parser
        low, high = variable.bracket_values(parser.parse_column(batch, variable.column))
        low_terms, high_terms = (
            self._encode_terms(variable, batch, NumericColumn(values, parser.is_date))
            for values in (low, high)
        )
        return (high_terms - low_terms) * np.where(high > low, 1 / (high - low), 0)[:, None]

    def _encode_terms(self, variable: Variable, batch: ParsedBatch, column: Column) -> Any:
        schema = replace(self._schema, features=variable.features, missing_policy="impute")
        varied = replace(batch, columns=batch.columns | {VARIED_COLUMN: column})
        return _convert_matrix(schema.encode_batch(varied, DataWarningCounts()))


def _convert_matrix(matrix: Any) -> Any:
    return matrix.to_csr() if isinstance(matrix, CodedMatrix) else matrix


def _weight_rows(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values.reshape(len(weights), -1) * weights[:, None]


def sum_split_effects(
    predictor: TablePredictor,
    splits: Iterable[InputSplit],
    linear: LinearPredictor,
    weight_columns: list[str],
) -> PassResult[None, EffectSums]:
    """Sum with the product of `weight_columns`. `predictor` gives only the schema."""
    schema, warning_counts, row_count = predictor.schema, DataWarningCounts(), 0
    assert not schema.is_libsvm
    accumulator = EffectAccumulator(schema, linear, list(iterate_variables(schema.features)))
    max_rows = max(1, _MAX_BATCH_SIZE // max(_PRODUCT_WIDTH, accumulator.factor_count))
    for input_batch in read_slices(splits, min(predictor.max_rows, max_rows)):
        count_footer_lines(input_batch, warning_counts)
        masked = mask_na_values(input_batch, schema.na_values)
        batch = ParsedBatch.from_batch(masked, schema.text_columns)
        if schema.missing_policy == "drop":
            batch = _drop_incomplete_rows(batch, schema, weight_columns, warning_counts)
        if not len(batch):
            continue
        factors: list[Any] = [parse_row_weights(batch, name) for name in weight_columns]
        weights = np.prod([np.ones(len(batch)), *factors], axis=0)
        accumulator.add_batch(batch, weights, warning_counts)
        row_count += len(batch)
    return None, (accumulator.sums, row_count, warning_counts)


def _drop_incomplete_rows(
    batch: ParsedBatch,
    schema: TableSchema,
    weight_columns: list[str],
    warning_counts: DataWarningCounts,
) -> ParsedBatch:
    parsers = dict.fromkeys([*schema.offset_columns, *weight_columns], NumericParser())
    is_incomplete = np.zeros(len(batch), bool)
    for name, parser in (parsers | schema.numeric_parsers).items():
        is_incomplete |= np.isnan(parser.parse_column(batch, name))
    for name in schema.text_columns:
        is_incomplete |= batch.get_text_column(name).is_blank
    if count := int(is_incomplete.sum()):
        warning_counts["", "rows with a missing value were excluded"] += count
    return batch.filter_rows(~is_incomplete)


def sum_libsvm_effects(
    predictor: TablePredictor, splits: Iterable[InputSplit]
) -> PassResult[None, EffectSums]:
    """As `sum_block_effects`, for LIBSVM rows."""
    sums, warning_counts = EffectSums(0.0, np.zeros(()), np.zeros(())), DataWarningCounts()
    for _, batch in predictor.iterate_parsed(splits, warning_counts):
        if len(batch):
            block = BlockMatrix([[predictor.schema.encode_batch(batch, warning_counts)]])
            sums += sum_block_effects(block, SampleArrays(np.zeros(len(batch))), predictor.linear)
    return None, (sums, round(sums.weight), warning_counts)


def select_sample_variables(predictor: TablePredictor) -> list[Variable]:
    """Return the first variables and levels, up to the rows that a table of the report has."""
    schema, variables = predictor.schema, []
    assert not schema.is_libsvm
    free_count = _MAX_SAMPLE_ROWS // len(predictor.linear.coef)
    for variable in iterate_variables(schema.features):
        if free_count <= 0:
            break
        levels = dict(islice(variable.levels.items(), free_count + 1))
        variables.append(replace(variable, levels=levels))
        free_count -= len(variables[-1].list_effects())
    return variables


def sum_sample_effects(
    predictor: TablePredictor, layout: SampleLayout, group_parts: list[list[Any]]
) -> EffectSums:
    """Sum over the result of `draw_row_sample`."""
    schema, linear, sample = predictor.schema, predictor.linear, layout.assemble_sample(group_parts)
    assert not schema.is_libsvm
    variables = select_sample_variables(predictor)
    accumulator = EffectAccumulator(schema, linear, variables)
    indices = np.arange(len(sample.batch)) // max(1, _MAX_BATCH_SIZE // accumulator.factor_count)
    for mask in (indices == index for index in range(indices[-1] + 1)):
        batch = sample.batch.filter_rows(mask)
        accumulator.add_batch(batch, sample.weights[mask], DataWarningCounts())
    return accumulator.sums
