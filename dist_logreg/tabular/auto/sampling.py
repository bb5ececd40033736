"""Draw a bounded sample of the training rows, and assemble it on one worker.

The sample and its folds depend only on the seed and the row order, so the search gives the same
result in every layout.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dist_logreg._utils.sampling import (
    assign_buckets,
    compute_class_ranks,
    hash_integers,
    select_ranks,
)
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.fitting.data import choose_loss
from dist_logreg.io.labels import ClassTotals, Targets
from dist_logreg.tabular.auto.sample import FactorCells, NumberSample, Sample, compact_codes
from dist_logreg.tabular.encoding.columns import hash_strings
from dist_logreg.tabular.encoding.factors.categorical import DATE_PART_LEVELS, DatePart, TextLevels
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.number import DateFeature, NumberFeature
from dist_logreg.tabular.encoding.features.text import TextFeature
from dist_logreg.tabular.encoding.kinds import parse_required_column
from dist_logreg.tabular.formula.terms import Factor
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import DistributedTable, LabeledBatch
from dist_logreg.tabular.time_split import parse_times

_MIN_ROW_LIMIT, _MAX_ROW_LIMIT = 5000, 100_000
_MAX_VALUE_COUNT = 5_000_000  # rows × columns × outputs
_PART_COUNT = 5  # a fold holds out one part of the rows
_MIN_HELD_OUT_ROWS = 2000  # more folds are used until they hold out this many
_MAX_TIME_FOLDS = 3


@dataclass(frozen=True, repr=False)
class Sampler:
    """The tasks that build a `Sample`. Dask would search a list argument for futures."""

    features: dict[str, Feature]  # of the plain columns
    roles: ColumnRoles
    class_sizes: np.ndarray
    draw_counts: np.ndarray  # by class
    seed: int

    def encode_rows(self, batch: LabeledBatch, preceding_counts: np.ndarray) -> dict[Any, Any]:
        """Return the arrays of the drawn rows by role or factor."""
        roles, labels = self.roles, batch.labels
        ranks = compute_class_ranks(labels, preceding_counts)
        batch = batch.filter_rows(
            select_ranks(ranks, self.class_sizes[labels], self.draw_counts[labels], self.seed)
        )
        parsed = batch.parsed
        weights = parsed.get_values(roles.weight) if roles.weight else np.ones(len(parsed))
        arrays: dict[Any, Any] = {"labels": batch.labels, "weights": batch.multiply_trials(weights)}
        if roles.trials:
            arrays |= {"trials": batch.trials, "proportions": batch.proportions}
        if roles.offset:
            offsets = [parse_required_column(parsed, name) for name in roles.offset]
            arrays["offset"] = np.column_stack(offsets)
        if roles.group:
            column = parsed.get_text_column(roles.group)
            arrays["groups"] = hash_integers(hash_strings(column.levels), self.seed)[column.codes]
        if roles.time:
            [arrays["times"]] = parse_times(roles.time, batch)
        for name, feature in self.features.items():
            if isinstance(feature, TextFeature):
                arrays[Factor(name)] = feature.encode_column(parsed.get_text_column(name))
            elif isinstance(feature, NumberFeature):
                # Rounding removes the last bits of the scale, which depend on the batches.
                arrays[Factor(name)] = parsed.get_values(name) / float(f"{feature.scale:.4g}")
            else:
                arrays[Factor(name)] = TextLevels(name, feature).compute_levels(parsed, True)
            for part in DATE_PART_LEVELS if isinstance(feature, DateFeature) else ():
                encoding = DatePart(name, feature, part, has_zones=False)
                arrays[Factor(name, part)] = encoding.compute_levels(parsed, True)
        return arrays

    def assemble_sample(
        self, parts: list[dict[Any, Any]], class_weight: Any, one_vs_rest: bool
    ) -> tuple[Sample, tuple[int, float]]:
        """Return the sample, with its number of folds and the factor on its weights."""
        arrays, texts = {}, {}
        for key in parts[0]:
            if isinstance(key, Factor) and isinstance(self.features[key.column], TextFeature):
                texts[key.column] = _drop_empty_columns(
                    sparse.vstack([part[key] for part in parts])
                )
            else:
                arrays[key] = np.concatenate([part[key] for part in parts])
        labels, proportions = arrays["labels"].astype(np.int32), arrays.get("proportions")
        targets = Targets(labels, arrays["weights"], arrays.get("offset"), proportions=proportions)
        classes = np.arange(len(self.class_sizes))
        totals = ClassTotals(classes, targets.sum_by_class(len(classes)))
        loss, class_weights = choose_loss(totals, class_weight, one_vs_rest)
        targets = targets.scale_classes(class_weights)
        weights, trials = targets.weights, arrays.get("trials", 1)
        # The weights then sum to the effective number of trials, whatever their unit is.
        square_sum = weights @ (weights / np.maximum(trials, 1))
        weight_scale = float(weights.sum() / square_sum) if weights.any() else 1.0
        numbers, categories = {}, {}
        for key, values in arrays.items():
            if isinstance(key, Factor) and values.dtype.kind == "f":
                numbers[key.column] = NumberSample.from_values(values)
            elif isinstance(key, Factor):
                categories[key] = FactorCells(*compact_codes(values.astype(np.int64)))
        targets = replace(targets, weights=weights * weight_scale)
        folds = self._build_folds(arrays)
        sample = Sample(numbers, categories, texts, targets, loss, folds)
        return sample, (len(folds), weight_scale)

    def _build_folds(self, arrays: dict[Any, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
        labels = arrays["labels"]
        if "times" in arrays:
            # Equal times share a part. A fold fits the rows before those that it holds out.
            parts = (
                np.sort(arrays["times"]).searchsorted(arrays["times"]) * _PART_COUNT // len(labels)
            )
            indices = np.unique(parts)[:0:-1][:_MAX_TIME_FOLDS]
            folds = [(parts < index, parts == index) for index in indices]
        else:
            if "groups" in arrays:
                parts = np.unique_inverse(arrays["groups"]).inverse_indices % _PART_COUNT
            else:
                positions = compute_class_ranks(
                    labels, self.draw_counts.cumsum() - self.draw_counts
                )
                parts = assign_buckets(positions, _PART_COUNT, self.seed)
            folds = [(parts != index, parts == index) for index in np.unique(parts)]
        if not (folds and folds[0][0].any()):
            option = "time" if "times" in arrays else "group"
            raise ValueError(
                f"`features='auto'` holds out rows by `{option}`, "
                "which has too few distinct values in the training rows"
            )
        held_out_counts = np.cumsum([is_held_out.sum() for _, is_held_out in folds])
        return folds[: held_out_counts.searchsorted(_MIN_HELD_OUT_ROWS) + 1]


def _drop_empty_columns(matrix: sparse.csr_array) -> sparse.csr_array:
    indices, column_count = compact_codes(matrix.indices) if matrix.nnz else (matrix.indices, 1)
    return sparse.csr_array((matrix.data, indices, matrix.indptr), (matrix.shape[0], column_count))


def choose_draw_counts(
    class_sizes: np.ndarray, values_per_row: int, can_balance: bool
) -> np.ndarray:
    """Return the number of rows to draw from each class.

    With `can_balance` the small classes keep all their rows, which shifts only the intercept.
    """
    limit = np.clip(_MAX_VALUE_COUNT // values_per_row, _MIN_ROW_LIMIT, _MAX_ROW_LIMIT)
    if class_sizes.sum() <= limit:
        return class_sizes
    if not can_balance:
        return np.ceil(class_sizes * (limit / class_sizes.sum())).astype(np.int64)
    ascending = np.sort(class_sizes)
    caps = (limit - ascending.cumsum() + ascending) // np.arange(len(ascending), 0, -1)
    return np.minimum(class_sizes, max(caps.max(), _PART_COUNT))


def draw_sample(
    backend: Backend,
    table: DistributedTable,
    sampler: Sampler,
    class_weight: Any,
    one_vs_rest: bool,
) -> tuple[WorkerFuture, int, float]:
    """Return the future of the `Sample`, its number of folds, and the factor on its weights."""
    counts, batches = table.class_counts, table.column_groups[0].batches
    samplers = backend.broadcast_value(sampler)  # it holds the categories' levels
    inputs = [
        (batch.worker, (samplers[batch.worker], batch, preceding_counts))
        for batch, preceding_counts in zip(batches, counts.cumsum(axis=0) - counts, strict=True)
    ]
    parts, worker = backend.map_tasks(Sampler.encode_rows, inputs), batches[0].worker
    [sample], [(fold_count, weight_scale)] = backend.map_pairs(
        Sampler.assemble_sample, [samplers[worker].build_input(parts, class_weight, one_vs_rest)]
    )
    return sample, fold_count, weight_scale
