"""Extend a model's schema by the levels, combinations and LIBSVM indices of new rows.

Each function also returns the new index of every old term, level or cell. New levels are counted
and merged on the workers, so that those below `min_count` never reach the client.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_value
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.tabular.encoding import combinations
from dist_logreg.tabular.encoding.factors.base import CategoricalFactor, FactorEncoding
from dist_logreg.tabular.encoding.factors.categorical import DistinctValues
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.encoding.schema import LibsvmSchema, TableSchema
from dist_logreg.tabular.encoding.statistics import LevelSums, merge_level_sums, sort_levels
from dist_logreg.tabular.table import DistributedTable, LabeledBatch

# The new levels or keys that get a term, and whether there are rarer ones.
type _Additions = tuple[Any, bool]


def extend_table_schema(
    backend: Backend, table: DistributedTable, schema: TableSchema, min_count: int
) -> tuple[TableSchema, np.ndarray]:
    """Return `schema` with a term for each new level and cell that has `min_count` rows."""
    additions = _find_new_levels(backend, table, schema.features, min_count)
    # A product reads several columns, so its table has one column group.
    batches, products = table.column_groups[0].batches, _list_products(schema.features)
    values = {
        factor.name: factor
        for product in products
        for factor in product.factors
        if isinstance(factor, DistinctValues)
    }
    new_values = _aggregate_batches(backend, batches, values, _find_values, _merge_values, 1)
    recoded = {item.name: _extend_factors(item, additions, new_values) for item in products}
    counted = {name: product for name, (product, _) in recoded.items()}
    new_keys = _aggregate_batches(backend, batches, counted, _count_keys, _merge_keys, min_count)

    features, term_indices, start = list[Feature](), [], 0
    for feature in schema.features:
        indices = np.arange(feature.term_count)
        if isinstance(feature, CategoryFeature):
            feature, indices = _add_levels(feature, *additions[feature.name])
        elif feature.name in recoded:
            feature, indices = _add_cells(*recoded[feature.name], *new_keys[feature.name])
        features.append(feature)
        term_indices.append(start + indices)
        start += feature.term_count
    return replace(schema, features=features), np.concatenate(term_indices)


def extend_libsvm_schema(
    schema: LibsvmSchema, batch_schema: LibsvmSchema
) -> tuple[LibsvmSchema, np.ndarray]:
    """Return `schema` with the indices of `batch_schema`. Its index base does not change."""
    first, last = schema.first_index, max(schema.last_index, batch_schema.last_index)
    old_indices, new_indices = schema.used_indices, batch_schema.used_indices
    if old_indices is None and (new_indices is None or last == schema.last_index):
        return LibsvmSchema(first, last), np.arange(schema.term_count)
    old_indices, new_indices = (
        np.arange(first, item.last_index + 1) if item.used_indices is None else item.used_indices
        for item in (schema, batch_schema)
    )
    used_indices = np.union1d(old_indices, new_indices[new_indices >= first])
    return LibsvmSchema(first, last, used_indices), used_indices.searchsorted(old_indices)


@dataclass(frozen=True, repr=False)
class _Aggregator:
    """The tasks for some encodings. Dask would search a list argument for futures."""

    encodings: dict[str, Any]
    summarize: Callable[[Any, LabeledBatch], Any]
    merge: Callable[[Any, int], Any]
    min_count: int

    def summarize_batch(self, batch: LabeledBatch) -> list[Any]:
        return [self.summarize(encoding, batch) for encoding in self.encodings.values()]

    def merge_summaries(self, summaries: list[list[Any]]) -> dict[str, Any]:
        return {
            name: self.merge(parts, self.min_count)
            for name, *parts in zip(self.encodings, *summaries, strict=True)
        }


def _aggregate_batches(
    backend: Backend,
    batches: list[WorkerFuture],
    encodings: dict[str, Any],
    summarize: Callable[[Any, LabeledBatch], Any],
    merge: Callable[[Any, int], Any],
    min_count: int,
) -> dict[str, Any]:
    """Summarize every batch for each of `encodings`, and merge its summaries on one worker."""
    items, task_count, inputs = list(encodings.items()), backend.thread_count, []
    for worker, index in zip(cycle(backend.workers), range(min(len(items), task_count))):
        aggregator = _Aggregator(dict(items[index::task_count]), summarize, merge, min_count)
        copies = backend.broadcast_value(aggregator)
        summaries = backend.map_tasks(
            _Aggregator.summarize_batch,
            [(batch.worker, (copies[batch.worker], batch)) for batch in batches],
        )
        inputs.append((worker, (copies[worker], summaries)))
    results = backend.run_tasks(_Aggregator.merge_summaries, inputs) if inputs else []
    return {name: value for result in results for name, value in result.items()}


def _list_products(features: list[Feature]) -> list[ProductFeature]:
    """Return the products that can gain cells. A hashed one's buckets depend on its old levels."""
    return [
        item
        for item in features
        if isinstance(item, ProductFeature) and item.categorical_factors and not item.bucket_count
    ]


def _iterate_categories(features: list[Feature]) -> Iterator[CategoryFeature]:
    sources = (factor.source for item in _list_products(features) for factor in item.factors)
    return (item for item in (*features, *sources) if isinstance(item, CategoryFeature))


def _find_new_levels(
    backend: Backend, table: DistributedTable, features: list[Feature], min_count: int
) -> dict[str, _Additions]:
    """Return the additions by column. All encodings of one column know the same levels."""
    categories = {item.name: item for item in _iterate_categories(features)}
    additions: dict[str, _Additions] = {}
    for group in table.column_groups:
        known = {
            name: CategoryFeature(name, categories[name].known_levels[0])
            for name in group.features
            if name in categories
        }
        additions |= _aggregate_batches(
            backend, group.batches, known, _count_levels, _merge_levels, min_count
        )
    return additions


def _count_levels(feature: CategoryFeature, batch: LabeledBatch) -> LevelSums:
    """Return the unknown levels as a prediction finds them, which matches 7 to the level 007."""
    groups: list[Any] = feature.encode_batch(batch.parsed, DataWarningCounts(), True)
    column = batch.parsed.get_text_column(feature.name)
    counts = column.count_codes()
    is_new = (groups[0].code_terms < 0) & (counts > 0)
    return column.levels.filter(is_new), counts[is_new, None]


def _merge_levels(parts: list[LevelSums], min_count: int) -> _Additions:
    levels, sums = merge_level_sums(parts)
    is_common = sums[:, 0] >= min_count
    return levels.filter(is_common), not is_common.all()


def _add_levels(
    feature: CategoryFeature, new_levels: pa.Array, has_rare_levels: bool
) -> tuple[CategoryFeature, np.ndarray]:
    levels, indices = feature.levels, np.arange(len(feature.levels))
    if len(new_levels):
        levels = sort_levels(pa.concat_arrays([levels, new_levels]))
        indices = pc.index_in(feature.levels, levels).to_numpy().astype(np.int64)
    extended = replace(feature, levels=levels, has_other=feature.has_other or has_rare_levels)
    return extended, np.append(indices, len(levels))[: feature.term_count]


def _find_values(factor: DistinctValues, batch: LabeledBatch) -> np.ndarray:
    values = batch.parsed.get_values(factor.source.name)
    return np.setdiff1d(values[~np.isnan(values)] + 0.0, factor.values)  # −0.0 becomes 0.0


def _merge_values(parts: list[np.ndarray], min_count: int) -> np.ndarray:
    return np.unique(np.concatenate(parts))


def _extend_factors(
    product: ProductFeature, additions: dict[str, _Additions], new_values: dict[str, np.ndarray]
) -> tuple[ProductFeature, np.ndarray]:
    """Return `product` with more levels and the same cells, and the new index of each cell."""
    factors: list[FactorEncoding] = []
    digits = iter(combinations.split_keys(product.keys, product.level_counts))
    new_digits = []
    for factor in product.factors:
        if isinstance(factor, CategoricalFactor):
            indices = np.arange(factor.level_count)
            if isinstance(factor, DistinctValues):
                values = np.union1d(factor.values, new_values[factor.name])
                indices = np.append(values.searchsorted(factor.values), len(values))
                factor = replace(factor, values=values)
            elif isinstance(factor.source, CategoryFeature):
                new_levels, _ = additions[factor.source.name]
                source, indices = _add_levels(factor.source, new_levels, False)
                factor = replace(factor, source=source)
            new_digits.append(indices[next(digits)])
        factors.append(factor)
    product = replace(product, factors=factors)
    if combinations.count_keys(product.level_counts) > combinations.MAX_KEY_COUNT:
        raise ValueError(
            f"with the new levels, {format_value(product.name)} of `prior` has more than "
            f"{combinations.MAX_KEY_COUNT:.2g} possible combinations, the limit"
        )
    keys = np.ravel_multi_index(new_digits, [count + 1 for count in product.level_counts])
    sorted_keys = np.sort(keys)
    return replace(product, keys=sorted_keys), sorted_keys.searchsorted(keys)


def _count_keys(
    product: ProductFeature, batch: LabeledBatch
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the keys with no cell, their row counts, and whether a row has an unknown level."""
    counts = product.level_counts
    levels = [factor.compute_levels(batch.parsed, True) for factor in product.categorical_factors]
    is_known = np.all([digits < count for digits, count in zip(levels, counts, strict=True)], 0)
    keys = combinations.combine_levels(levels, counts)[is_known].astype(np.int64)
    new_keys, row_counts = np.unique(keys[~np.isin(keys, product.keys)], return_counts=True)
    return new_keys, row_counts, not is_known.all()


def _merge_keys(parts: list[tuple[np.ndarray, np.ndarray, bool]], min_count: int) -> _Additions:
    batch_keys, row_counts, has_unknown_levels = zip(*parts, strict=True)
    keys, codes = np.unique(np.concatenate(batch_keys), return_inverse=True)
    is_common = np.bincount(codes, np.concatenate(row_counts)) >= min_count
    return keys[is_common], any(has_unknown_levels) or not is_common.all()


def _add_cells(
    product: ProductFeature, cell_indices: np.ndarray, new_keys: np.ndarray, has_rare_keys: bool
) -> tuple[ProductFeature, np.ndarray]:
    """`product.aliased` still refers to the old order of the cells, which `cell_indices` maps."""
    keys = np.sort(np.append(product.keys, new_keys))
    extended = replace(product, keys=keys, has_other=product.has_other or has_rare_keys)
    cells = np.append(keys.searchsorted(product.keys)[cell_indices], len(keys))
    starts = np.arange(product.column_count)[:, None] * extended.cell_count
    positions = (starts + cells[: product.cell_count]).ravel()
    aliased, kept = np.sort(positions[product.aliased]), np.delete(positions, product.aliased)
    return replace(extended, aliased=aliased), kept - aliased.searchsorted(kept)
