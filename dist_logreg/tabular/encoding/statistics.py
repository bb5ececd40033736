"""Column statistics that merge across batches, and the features that are built from them.

A builder returns a string in place of a feature if the column is excluded. That reason is stored
in the model file.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_value
from dist_logreg.io import parsers
from dist_logreg.io.labels import MAX_CLASSES
from dist_logreg.io.string_index import encode_strings
from dist_logreg.tabular.encoding.columns import TEXT_TYPE, Column, TextColumn
from dist_logreg.tabular.encoding.features import base, category, number
from dist_logreg.tabular.encoding.kinds import NumericParser, infer_century_start
from dist_logreg.tabular.options import MAX_LEVELS
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import LabeledBatch

# A column is an identifier if it has this many levels, this fraction of its rows are distinct,
# and no level has more than this many rows.
_MIN_ID_COUNT, _MIN_ID_FRACTION, _MAX_ID_REPEATS = 100, 0.8, 9

# Distinct levels, and an array of shape (levels, sums) whose first column is the row count.
LevelSums = tuple[pa.Array, np.ndarray]
# The distinct (level, label) pairs of one batch: their levels, their labels, and each level's index
# in a declared category, else 0.
LevelLabelPairs = tuple[pa.Array, np.ndarray, np.ndarray]


def summarize_values(values: np.ndarray) -> list[float]:
    """Return the count, mean, sum of squared deviations, minimum, maximum and non-binary count.

    NaN is ignored. A non-binary value is neither 0 nor 1.
    """
    is_missing = np.isnan(values)
    values = values[~is_missing] if is_missing.any() else values
    if not len(values):
        return [0, 0, 0, np.inf, -np.inf, 0]
    deviations = values - (mean := values.mean())
    squared_deviation = np.square(deviations, out=deviations).sum()
    non_binary_count = int(np.count_nonzero((values != 0) & (values != 1)))
    return [len(values), mean, squared_deviation, values.min(), values.max(), non_binary_count]


def build_number_feature(
    name: str,
    summaries: np.ndarray,
    row_count: int,
    parser: NumericParser,
    scaling: str,
    allow_centering: bool,
) -> base.Feature | str:
    """Build a number or date feature from each batch's result of `summarize_values`.

    The standard deviation is that of the column after imputation. A 0/1 column is not scaled.
    """
    counts, means, squared_deviations, minima, maxima, non_binary_counts = summaries.T
    if not (count := counts.sum()):
        return "it is empty"
    low, high = float(minima.min()), float(maxima.max())
    mean = low if low == high else float(counts @ means / count)
    center, scale = 0.0, 1.0
    if non_binary_counts.any() and scaling == "standard":
        variance = (squared_deviations.sum() + counts @ (means - mean) ** 2) / row_count
        center, scale = mean, float(np.sqrt(variance))
    elif non_binary_counts.any() and scaling == "minmax":
        center, scale = low, high - low
    if not np.isfinite(mean + scale):
        raise ValueError(
            f"column {format_value(name)} holds numbers too large to scale, "
            f"up to {max(high, -low):g}"
        )
    scale = scale if scale and low < high else 1.0
    if parser.is_date and not parser.has_two_digit_years:
        parser = replace(parser, century_start=infer_century_start(low, high))
    return (number.DateFeature if parser.is_date else number.NumberFeature)(
        name, mean, center * allow_centering, scale, bool(count < row_count), parser
    )


def sum_by_level(column: TextColumn, *weights: np.ndarray) -> LevelSums:
    """Return the levels that occur, with their row counts and their sums of each of `weights`."""
    sums = np.column_stack([column.count_codes(), *map(column.count_codes, weights)])
    if (is_used := sums[:, 0] > 0).all():
        return column.levels, sums
    return column.levels.filter(is_used), sums[is_used]


def merge_level_sums(level_sums: Sequence[LevelSums]) -> LevelSums:
    codes, levels = encode_strings(pa.concat_arrays([levels for levels, _ in level_sums]))
    sums = np.concatenate([sums for _, sums in level_sums])
    return levels, np.column_stack([np.bincount(codes, column, len(levels)) for column in sums.T])


def count_dates(column: Column) -> LevelSums:
    """Return the distinct values of a date column, with no time of day, and their row counts."""
    if isinstance(column, TextColumn):
        text, counts = sum_by_level(column)
        return merge_level_sums([(parsers.strip_time(text), counts)])
    # Another file of the table can have typed dates. Numbers are invalid, and raise later.
    days = column.values[np.isfinite(column.values) & column.is_date]
    days, counts = np.unique(np.floor(days), return_counts=True)
    return pa.array(days.astype("datetime64[D]").astype(str), TEXT_TYPE), counts[:, None]


def build_category_feature(
    name: str,
    level_sums: Sequence[LevelSums],
    roles: ColumnRoles,
    min_count: int,
    bucket_count: int | None,
) -> base.Feature | str:
    """Build a one-hot or hashed feature from each batch's result of `sum_by_level`.

    A column that the option `categorical` names is kept even if it is an identifier. With `trials`,
    the last of the sums counts them: a level that has one row of many trials is no identifier.
    """
    levels, sums = merge_level_sums(level_sums)
    counts, reference = sums[:, 0], roles.references.get(name)
    non_blank_counts = sums[parsers.to_numpy(pc.not_equal(levels, "")) & (sums[:, -1] > 0), -1]
    if name not in roles.categorical and _is_identifier(non_blank_counts, sums[:, -1].sum()):
        return f"it is different in {'nearly ' * int(non_blank_counts.max() > 1)}every row"
    is_common = counts >= min_count
    if bucket_count and np.count_nonzero(is_common) > bucket_count:
        if reference is not None:
            raise ValueError(
                f"column {format_value(name)} is hashed by `hash_buckets`, "
                f"so `reference` cannot name its level {format_value(reference)}"
            )
        return category.HashedFeature(name, int(bucket_count))
    if np.count_nonzero(is_common) > MAX_LEVELS:
        raise ValueError(
            f"column {format_value(name)} has more than {MAX_LEVELS:,} levels, the limit. "
            "Use `hash_buckets`, `min_count` or `drop`"
        )
    feature = category.CategoryFeature(
        name, sort_levels(levels.filter(is_common)), has_other=not is_common.all()
    )
    return feature if reference is None else feature.with_reference(reference)


def _is_identifier(level_counts: np.ndarray, row_count: float) -> bool:
    """Return whether most rows have a level of their own. Real tables duplicate a few rows."""
    if (non_blank_count := level_counts.sum()) <= max(1, row_count / 2):
        return False
    return len(level_counts) == non_blank_count or (
        len(level_counts) >= max(_MIN_ID_COUNT, _MIN_ID_FRACTION * non_blank_count)
        and level_counts.max() <= _MAX_ID_REPEATS
    )


def sort_levels(levels: pa.Array) -> pa.Array:
    """Sort by value if all levels are numbers, so that 2 precedes 10; else by code point."""
    levels = levels.take(pc.sort_indices(levels))
    if (numbers := parsers.parse_plain_numbers(levels, ".")) is None:
        return levels
    return levels.take(np.argsort(np.nan_to_num(numbers, nan=-np.inf), kind="stable"))


def find_level_label_pairs(batch: LabeledBatch, name: str, weight: str | None) -> LevelLabelPairs:
    """Return the (level, label) pairs of column `name`, ignoring the rows of zero weight."""
    column = batch.parsed.get_text_column(name)
    weighted_rows = batch.parsed.get_values(weight) > 0 if weight else slice(None)
    codes, labels = column.codes[weighted_rows], batch.labels[weighted_rows]
    if batch.proportions is not None:  # a row with successes can also have failures
        codes, labels = np.tile(codes, 2), np.append(labels, batch.proportions[weighted_rows] == 1)
    codes, labels = _find_distinct_pairs(codes, labels)
    indices = column.category_indices
    return (
        column.levels.take(codes),
        labels,
        np.zeros_like(codes) if indices is None else indices[codes],
    )


def choose_reference(
    feature: category.CategoryFeature, batch_pairs: Sequence[LevelLabelPairs]
) -> category.CategoryFeature:
    """Make the first of the non-blank levels with the most classes the reference.

    Against a level that lacks a class, every other level's coefficient would diverge.
    """
    levels, labels, category_indices = zip(*batch_pairs, strict=True)
    level_count = len(feature.levels)
    # The rare levels, which have no term of their own, get the index after the last.
    codes = pc.index_in(pa.concat_arrays(levels), feature.levels).fill_null(level_count).to_numpy()
    pair_codes, _ = _find_distinct_pairs(codes, np.concatenate(labels))
    class_counts = np.bincount(pair_codes, minlength=level_count + 1)
    # A partition can declare only its own levels, so the highest index is the most accurate.
    order = np.zeros(level_count + 1, np.int64)
    np.maximum.at(order, codes, np.concatenate(category_indices))
    is_blank = parsers.to_numpy(pc.equal(feature.levels, ""))
    # The sort is stable, and `feature.levels` is already sorted.
    reference_index = np.lexsort((order[:-1], -class_counts[:-1], is_blank))[0]
    return feature.with_reference(feature.levels[reference_index].as_py())


def _find_distinct_pairs(codes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys = pc.unique(pa.array(codes.astype(np.int64) * MAX_CLASSES + labels))  # faster than NumPy's
    return np.divmod(np.sort(keys.to_numpy()), MAX_CLASSES)
