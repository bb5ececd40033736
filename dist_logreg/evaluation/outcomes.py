"""Score a row with trials as two weighted entries: its successes and its failures."""

from collections.abc import Sequence

import numpy as np

from dist_logreg.evaluation.scored import ScoredBatch


class _FailureBatch(ScoredBatch):
    """The failures of rows whose successes are in another batch."""


def split_batch_by_outcome(batch: ScoredBatch, proportions: np.ndarray | None) -> list[ScoredBatch]:
    """Return `batch` alone or, with trials, its successes and its failures, which share scores."""
    if proportions is None:
        return [batch]
    assert batch.weights is not None
    outputs, ones = (batch.scores, batch.predictions), np.ones(len(proportions), np.int16)
    return [
        ScoredBatch(ones, batch.weights * proportions, *outputs),
        _FailureBatch(ones - 1, batch.weights * (1 - proportions), *outputs),
    ]


def count_rows(batches: Sequence[ScoredBatch]) -> int:
    return sum(len(batch.labels) for batch in batches if not isinstance(batch, _FailureBatch))
