"""Generate a click-log table: 9 numeric and 22 categorical columns, and a rare positive label."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.special import expit

NUMERIC_COLUMNS, CATEGORICAL_COLUMNS = [f"n{k}" for k in range(9)], [f"c{k}" for k in range(22)]
LABEL = "clicked"

_LEVEL_COUNTS = np.geomspace(3, 250_000, len(CATEGORICAL_COLUMNS)).astype(int)
_BATCH_ROWS, _INCOMPLETE_COLUMN_COUNT = 250_000, 4


def generate_batches(row_count: int, seed: int, is_held_out: bool = False) -> Iterator[pa.Table]:
    """Yield rows with long-tailed levels, and labels from the logistic model of `seed`."""
    rng = np.random.default_rng(seed)
    level_names = [_generate_levels(rng, level_count) for level_count in _LEVEL_COUNTS]
    effects = [rng.normal(0, 0.5, level_count) for level_count in _LEVEL_COUNTS]
    coefficients = rng.normal(0, 0.4, len(NUMERIC_COLUMNS))
    rng = rng.spawn(1)[0] if is_held_out else rng
    for start in range(0, row_count, _BATCH_ROWS):
        batch_row_count, columns = min(_BATCH_ROWS, row_count - start), {}
        logits = np.full(batch_row_count, -2.0)
        for index, name in enumerate(NUMERIC_COLUMNS):
            normal = rng.standard_normal(batch_row_count)
            values = (
                np.exp(normal + 2).astype(int)
                if index % 2
                else np.round(10 ** (index % 3) * normal, 3)
            )
            is_missing = (rng.random(batch_row_count) < 0.1) & (index < _INCOMPLETE_COLUMN_COUNT)
            columns[name] = pa.array(values, mask=is_missing)
            logits += coefficients[index] * normal
        for name, levels, effect in zip(CATEGORICAL_COLUMNS, level_names, effects, strict=True):
            codes = (len(levels) * rng.random(batch_row_count) ** 3).astype(int)
            columns[name] = levels.take(codes)
            logits += effect[codes]
        yield pa.table({LABEL: draw_labels(rng, logits), **columns})


def draw_labels(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return (rng.random(len(logits)) < expit(logits)).astype(np.int8)


def _generate_levels(rng: np.random.Generator, level_count: int) -> pa.Array:
    """Return hexadecimal names that start with a letter."""
    codes = rng.choice(1 << 28, level_count, replace=False)
    return pa.array([f"{rng.integers(10, 16):x}{code:07x}" for code in codes])
