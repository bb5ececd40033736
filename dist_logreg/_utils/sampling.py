"""Seeded row sampling. Every shard draws from its own rows, so sorted input is covered."""

import numpy as np

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.thread_pool import parallel_map, split_evenly

# Rows in one task. It is fixed, so that rounding cannot make a sample depend on the thread count.
_SLICE_LENGTH = 1 << 18


def draw_rows(importance: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw about `fraction` of the rows by `importance`; return sorted indices and weights.

    A weighted sum over the sample estimates the importance-weighted sum over all rows.
    """
    if fraction >= 1:
        return np.arange(len(importance)), importance
    importance = as_read_only(np.ascontiguousarray(importance, np.float64))
    draw_count = max(1, round(fraction * len(importance)))
    row_slices = split_evenly(len(importance), 1 + (len(importance) - 1) // _SLICE_LENGTH)
    sums = parallel_map(lambda row_slice: importance[row_slice].sum(), row_slices)
    boundaries = np.cumsum([0, *sums])
    spacing = boundaries[-1] / draw_count
    # Stratified: one draw per interval of equal importance has less variance than i.i.d. draws.
    targets = (np.arange(draw_count) + np.random.default_rng(seed).random(draw_count)) * spacing
    slice_targets = np.split(targets, np.searchsorted(targets, boundaries[1:-1]))

    def draw_slice(index: int) -> tuple[np.ndarray, np.ndarray]:
        row_slice, targets = row_slices[index], slice_targets[index]
        row_indices, counts = np.empty(len(targets), np.intp), np.zeros(len(targets))
        size = _locate_draws(importance[row_slice], boundaries[index], targets, row_indices, counts)
        return row_indices[:size] + row_slice.start, counts[:size] * spacing

    row_indices, weights = zip(*parallel_map(draw_slice, range(len(row_slices))), strict=True)
    return np.concatenate(row_indices), np.concatenate(weights)


@jit_kernel
def _locate_draws(
    importance: np.ndarray,
    start: float,
    targets: np.ndarray,
    row_indices: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Store the distinct rows at which `start` plus the cumulative importance exceeds `targets`.

    Return their number. `targets` is sorted, and `counts` holds zeros.
    """
    row, previous_row, size, cumulative = 0, -1, 0, start + importance[0]
    for target in targets:
        while cumulative <= target and row + 1 < len(importance):
            row += 1
            cumulative += importance[row]
        size += row != previous_row
        row_indices[size - 1] = previous_row = row
        counts[size - 1] += 1
    return size


def assign_buckets(positions: np.ndarray, bucket_count: int, seed: int) -> np.ndarray:
    """Return a seeded bucket for each position.

    Each aligned range of `bucket_count` positions covers every bucket once. The result depends
    only on the position and `seed`, so it is the same in every layout.

    """
    rotation = hash_integers(positions // bucket_count, seed) >> np.uint64(33)
    return (positions + rotation.astype(np.int64)) % bucket_count


def select_ranks(ranks: np.ndarray, sizes: np.ndarray, counts: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask that selects `counts` of `sizes` ranks, one from each stratum, by `seed`."""
    is_majority = 2 * counts > sizes  # strata of size 1 would make the seed irrelevant
    minority_counts = np.where(is_majority, sizes - counts, counts)
    stratum_counts = np.maximum(minority_counts, 1)
    stratum = ((ranks + 1) * stratum_counts - 1) // sizes
    start, stop = stratum * sizes // stratum_counts, (stratum + 1) * sizes // stratum_counts
    drawn = start + (hash_integers(stratum + sizes, seed) >> np.uint64(33)).astype(np.int64) % (
        stop - start
    )
    return ((ranks == drawn) & (minority_counts > 0)) != is_majority


def hash_integers(numbers: np.ndarray, seed: int) -> np.ndarray:
    """Hash `numbers` and `seed` with SplitMix64's mixing function."""
    bits = numbers.astype(np.uint64) + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def compute_class_ranks(labels: np.ndarray, preceding_counts: np.ndarray) -> np.ndarray:
    """Return each row's rank within its class, starting at that class's `preceding_counts`."""
    order = np.argsort(labels.astype(np.int16), kind="stable")  # NumPy radix-sorts int16
    sizes = np.bincount(labels, minlength=len(preceding_counts))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) + np.repeat(
        preceding_counts - (sizes.cumsum() - sizes), sizes
    )
    return ranks
