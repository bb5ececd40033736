"""The keys of `cluster_by`, which are equal for equal identifiers on every worker."""

from dataclasses import replace

import numpy as np

from dist_logreg.io.labels import SampleArrays


def encode_clusters(sample_arrays: SampleArrays) -> SampleArrays:
    """Return the caller's `sample_arrays` with int64 keys in place of the cluster identifiers."""
    assert sample_arrays.clusters is not None
    return replace(sample_arrays, clusters=compute_cluster_keys(sample_arrays.clusters))


def compute_cluster_keys(identifiers: np.ndarray) -> np.ndarray:
    """Return an int64 key for each identifier. Raise `ValueError` if one is missing."""
    import pandas as pd

    if pd.isna(identifiers).any():
        raise ValueError("`cluster_by` contains NaN or another missing value")
    if identifiers.dtype.kind in "biumM":
        return identifiers.astype(np.int64, copy=False)
    if identifiers.dtype.kind == "f":
        return (identifiers.astype(np.float64) + 0.0).view(np.int64)  # adding 0 maps -0.0 to 0.0
    return pd.util.hash_array(identifiers.astype(object)).view(np.int64)
