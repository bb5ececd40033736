"""Validate and encode labels, sample weights and offsets, one row partition at a time."""

from dataclasses import dataclass, replace
from functools import reduce
from numbers import Real

import numpy as np

from dist_logreg._utils.thread_pool import map_row_slices

MAX_CLASSES = 10_000


@dataclass(frozen=True)
class SampleArrays:
    """The caller's per-row arrays other than X, for one row partition, before validation."""

    y: np.ndarray
    sample_weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    fold: np.ndarray | None = None
    trials: np.ndarray | None = None
    # Successes / trials. The caller's successes are in `y` until `convert_successes` has run.
    proportions: np.ndarray | None = None
    clusters: np.ndarray | None = None  # int64 keys, equal for the rows of one cluster


@dataclass(frozen=True)
class ClassTotals:
    """The sorted classes and their total weights. Adding two merges their partitions."""

    classes: np.ndarray
    totals: np.ndarray  # each class's summed sample weight

    def __add__(self, other: "ClassTotals") -> "ClassTotals":
        classes, codes = factorize_labels(np.concatenate([self.classes, other.classes]))
        return ClassTotals(classes, np.bincount(codes, np.concatenate([self.totals, other.totals])))


@dataclass(frozen=True)
class Targets:
    """The per-row inputs of the loss, for n rows and K outputs."""

    labels: np.ndarray  # (n,) int32, indices into the sorted classes
    weights: np.ndarray  # (n,) sample weight × class weight
    offset: np.ndarray | None = None  # (n, K)
    counts: np.ndarray | None = None  # (n, K), for `FoldedLogisticLoss`
    # (n,) With trials, the fraction of each row's weight that is of the second class. `weights`
    # then includes the trials, and `labels` only stratifies: it is 1 where this is above 0.
    proportions: np.ndarray | None = None

    def add_offset(self, products: np.ndarray) -> np.ndarray:
        return products if self.offset is None else products + self.offset

    def scale_classes(self, class_weights: np.ndarray) -> "Targets":
        """Return the targets with the weight of each class multiplied by its factor."""
        if self.proportions is None:
            return replace(self, weights=self.weights * class_weights[self.labels])
        positive = class_weights[1] * self.proportions
        factors = class_weights[0] * (1 - self.proportions) + positive
        proportions = np.divide(positive, factors, np.zeros_like(positive), where=factors > 0)
        return replace(self, weights=self.weights * factors, proportions=proportions)

    def sum_by_class(self, class_count: int, row_factors: np.ndarray | float = 1.0) -> np.ndarray:
        """Return each class's sum of `weights` × `row_factors`."""
        weights = self.weights * row_factors
        if self.proportions is None:
            return np.bincount(self.labels, weights, class_count)
        return np.array([weights @ (1 - self.proportions), weights @ self.proportions])

    def take_rows(self, row_indices: np.ndarray) -> "Targets":
        return Targets(
            **{name: array[row_indices] for name, array in vars(self).items() if array is not None}
        )


def get_output_count(class_count: int) -> int:
    """Return K, the number of logits per row: one for two classes, else one per class."""
    return class_count if class_count > 2 else 1


def factorize_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each label's int32 index among them."""
    if y.dtype.kind == "O":
        classes, codes = _factorize_objects(y)
    elif y.dtype.kind in "biuf":
        classes, codes = _factorize_numbers(y)
    elif y.dtype.kind in "SUT":
        classes, codes = np.unique(y, return_inverse=True)
    else:
        raise ValueError(f"Unknown label type: y has dtype {y.dtype}; expected numbers or strings")
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has more than {MAX_CLASSES:,} classes, the limit. "
            "Check that it is not an identifier or a continuous value"
        )
    return classes, codes.astype(np.int32, copy=False)


def _factorize_numbers(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ranges = map_row_slices(_find_integer_range, y)
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if high - low > MAX_CLASSES or max(-low, high) >= 2**30:
        return np.unique(y, return_inverse=True)
    # For a small range of integers, counting is faster than sorting.
    shifted = np.empty(len(y), np.int32)

    def shift_labels(shifted: np.ndarray, y: np.ndarray) -> None:
        np.subtract(y, low, shifted, dtype=np.int32, casting="unsafe")

    map_row_slices(shift_labels, shifted, y)
    is_present = _sum_by_code(shifted, high - low + 1) > 0
    classes = (is_present.nonzero()[0] + low).astype(y.dtype)
    if len(classes) == len(is_present):
        return classes, shifted
    return classes, (np.cumsum(is_present) - 1)[shifted]


def _find_integer_range(y: np.ndarray) -> tuple[int, int]:
    if y.dtype.kind == "f":
        validate_finite(y, "y")
        if (non_integers := y[y != np.rint(y)]).size:
            raise ValueError(
                f"Unknown label type: continuous. y contains {non_integers[0]}, but a classifier "
                "needs classes: integers, strings or booleans"
            )
    return int(y.min()), int(y.max())


def _sum_by_code(codes: np.ndarray, size: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `np.bincount(codes, weights, size)`, computed on the thread pool."""

    def sum_slice(codes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        if size == 2 and weights is None:
            positive_count = np.count_nonzero(codes)
            return np.array([len(codes) - positive_count, positive_count])
        return np.bincount(codes, weights, size)

    arrays = [codes] if weights is None else [codes, weights]
    return reduce(np.add, map_row_slices(sum_slice, *arrays))


def _factorize_objects(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct = set(y)
    if any(label is None or (isinstance(label, Real) and label != label) for label in distinct):
        raise ValueError("Input y contains NaN or another missing value")
    if not all(isinstance(label, str) for label in distinct):
        type_names = ", ".join(sorted({type(label).__name__ for label in distinct}))
        raise ValueError(
            f"Unknown label type: y is an object array of {type_names}. "
            "Convert it to one numeric or string dtype"
        )
    codes = {label: code for code, label in enumerate(sorted(distinct))}
    return np.array(list(codes), object), np.fromiter(map(codes.__getitem__, y), np.int32, len(y))


def validate_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(values).any() else 'infinity'}")


def validate_sample_weight(sample_arrays: SampleArrays) -> np.ndarray | None:
    """Return the sample weights as finite, non-negative float64 values, or None."""
    if sample_arrays.sample_weight is None:
        return None
    weights = sample_arrays.sample_weight.astype(np.float64, copy=False)
    validate_finite(weights, "sample_weight")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but contains {weights.min():g}")
    return weights


def get_row_weights(sample_arrays: SampleArrays) -> np.ndarray:
    """Return the sample weights, or ones if there are none, times any trials."""
    weights = validate_sample_weight(sample_arrays)
    weights = np.ones(len(sample_arrays.y)) if weights is None else weights
    return weights if sample_arrays.trials is None else weights * sample_arrays.trials


def _build_trial_targets(sample_arrays: SampleArrays) -> Targets:
    return Targets(
        sample_arrays.y.astype(np.int32),
        get_row_weights(sample_arrays),
        validate_offset(sample_arrays.offset, 1),
        proportions=sample_arrays.proportions,
    )


def compute_balanced_weights(class_totals: np.ndarray) -> np.ndarray:
    """Return the weights of class_weight="balanced"; 0 for a class whose total is 0."""
    return class_totals.sum() / len(class_totals) / np.where(class_totals > 0, class_totals, np.inf)


def validate_offset(offset: np.ndarray | None, output_count: int) -> np.ndarray | None:
    """Return `offset` as a finite float64 array of shape (n, output_count), or None."""
    if offset is None:
        return None
    columns = offset[:, None] if offset.ndim == 1 else offset
    if columns.shape[1:] != (output_count,):
        expected = (
            "(n,) for two classes"
            if output_count == 1
            else f"(n, {output_count}), one column per class"
        )
        raise ValueError(f"offset must have shape {expected}, not {offset.shape}")
    columns = np.ascontiguousarray(columns, np.float64)
    validate_finite(columns, "offset")
    return columns


def compute_class_totals(
    sample_arrays: SampleArrays,
) -> tuple[tuple[np.ndarray, np.ndarray], ClassTotals]:
    """Return the partition's factorization, for `encode_targets`, and its class totals."""
    if sample_arrays.trials is not None:
        targets, classes = _build_trial_targets(sample_arrays), np.arange(2)
        return (classes, targets.labels), ClassTotals(classes, targets.sum_by_class(2))
    classes, codes = factorize_labels(sample_arrays.y)
    totals = _sum_by_code(codes, len(classes), validate_sample_weight(sample_arrays))
    return (classes, codes), ClassTotals(classes, totals.astype(np.float64))


def encode_targets(
    sample_arrays: SampleArrays,
    factorization: tuple[np.ndarray, np.ndarray],
    classes: np.ndarray,
    class_weights: np.ndarray,
    output_count: int,
) -> Targets:
    """Build a partition's targets, mapping its `factorization` to the global `classes`."""
    if sample_arrays.trials is not None:
        return _build_trial_targets(sample_arrays).scale_classes(class_weights)
    local_classes, labels = factorization
    if len(local_classes) < len(classes):
        labels = np.searchsorted(classes, local_classes).astype(np.int32)[labels]
    weights, is_uniform = np.empty(len(labels)), (class_weights == class_weights[0]).all()

    def fill_weights(weights: np.ndarray, labels: np.ndarray, *factors: np.ndarray) -> None:
        weights[:] = class_weights[0] if is_uniform else class_weights.take(labels)
        for factor in factors:
            weights *= factor.astype(np.float64, copy=False)

    factors = [] if sample_arrays.sample_weight is None else [sample_arrays.sample_weight]
    map_row_slices(fill_weights, weights, labels, *factors)
    return Targets(labels, weights, validate_offset(sample_arrays.offset, output_count))
