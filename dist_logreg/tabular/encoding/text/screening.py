"""Decide on a sample of documents whether bigrams predict the label better than words alone.

Bigrams triple the time of a fit, and lower its accuracy if the order of the words is irrelevant.
Ridge regression on the class indicators stands in for the fit, because it takes milliseconds.
"""

import numpy as np
import pyarrow as pa

from dist_logreg.tabular.encoding.columns import DeclaredType, TextColumn
from dist_logreg.tabular.encoding.text.vocabulary import fit_local_column

_MIN_DOCUMENT_COUNT = 40
_MAX_CLASS_COUNT = 8  # the most frequent ones
_RIDGE_STRENGTH, _MAX_ITERATIONS = 1.0, 15
# Bigrams must lower the held-out squared error by this fraction, and by these standard errors.
_MIN_GAIN, _MIN_STANDARD_ERRORS = 0.02, 2


def do_bigrams_help(documents: pa.Array, labels: np.ndarray) -> bool:
    """`documents` are distinct and in random order. The first third of them is held out."""
    if len(documents) < _MIN_DOCUMENT_COUNT:
        return False
    classes = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_CLASS_COUNT]
    targets = labels[:, None] == classes[: 1 if len(classes) == 2 else None]
    word_errors, bigram_errors = (_compute_errors(documents, targets, length) for length in (1, 2))
    gains = word_errors - bigram_errors
    standard_error = gains.std() / np.sqrt(len(gains))
    required_gain = max(_MIN_GAIN * word_errors.mean(), _MIN_STANDARD_ERRORS * standard_error)
    return bool(gains.mean() > required_gain)


def _compute_errors(documents: pa.Array, targets: np.ndarray, ngram_length: int) -> np.ndarray:
    """Return the squared error of each held-out document."""
    from scipy.sparse.linalg import lsqr

    test_count, codes = len(documents) // 3, np.arange(len(documents))
    test_column, training_column = (
        TextColumn(part, documents, DeclaredType.TEXT) for part in np.split(codes, [test_count])
    )
    feature = fit_local_column(training_column, ngram_length)
    X_test, X = feature.encode_column(test_column), feature.encode_column(training_column)
    errors = np.zeros(test_count)
    for target in (targets - targets[test_count:].mean(axis=0)).T:
        coef = lsqr(X, target[test_count:], np.sqrt(_RIDGE_STRENGTH), iter_lim=_MAX_ITERATIONS)[0]
        errors += (X_test @ coef - target[:test_count]) ** 2
    return errors
