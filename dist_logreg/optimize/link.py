"""The inverse link functions: from logits to probabilities and predicted labels."""

import numpy as np
from scipy.special import expit, log_expit, log_softmax


def compute_log_probabilities(logits: np.ndarray, one_vs_rest: bool) -> np.ndarray:
    """Return shape (n, n_classes). One-vs-rest is normalized in log space to avoid underflow."""
    if logits.shape[1] == 1:
        return log_expit(np.hstack([-logits, logits]))
    return log_softmax(log_expit(logits) if one_vs_rest else logits, axis=1)


def compute_probabilities(logits: np.ndarray, one_vs_rest: bool) -> np.ndarray:
    if logits.shape[1] == 1:
        return expit(np.hstack([-logits, logits]))
    return np.exp(compute_log_probabilities(logits, one_vs_rest))


def predict_labels(logits: np.ndarray) -> np.ndarray:
    if logits.shape[1] == 1:
        return (logits[:, 0] > 0).astype(np.intp)
    return logits.argmax(axis=1)
