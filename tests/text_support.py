"""Generated documents whose words, or whose word order, predict a label."""

import numpy as np
import pandas as pd

SYLLABLES = ["ka", "lo", "mi", "ren", "tu", "sha", "vé", "dor"]
WORDS = np.array([first + second for first in SYLLABLES for second in SYLLABLES])


def make_reviews(row_count=300, seed=0, class_count=2, words=WORDS, separator=" "):
    """Each class uses some of `words` more often than the others do."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    weights = 1 + 2 * (np.arange(len(words)) % class_count == np.arange(class_count)[:, None])
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    reviews = [
        separator.join(rng.choice(words, rng.integers(5, 15), p=probabilities[label])).capitalize()
        for label in labels
    ]
    return pd.DataFrame({"review": reviews, "label": labels})


def make_negated_reviews(row_count=600, seed=0):
    """Every review has the same sentiment words, so only their order predicts the label."""
    frame = make_reviews(row_count, seed).assign(label=np.arange(row_count) % 2)
    endings = np.where(frame.label, ", good and not bad", ", bad and not good")
    return frame.assign(review=frame.review + endings)
