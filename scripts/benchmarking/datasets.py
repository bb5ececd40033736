"""Load public data sets as the matrices that a scikit-learn user would fit."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from benchmarking.workloads import Workload
from sklearn.datasets import load_svmlight_file
from sklearn.feature_extraction.text import TfidfTransformer


def load_mnist(data_directory: Path) -> Workload:
    def read_array(name: str, header_size: int) -> np.ndarray:
        compressed = (data_directory / "mnist" / name).read_bytes()
        return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_size)

    pixels = read_array("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return _make_workload(pixels / 255, read_array("train-labels-idx1-ubyte.gz", 8))


def load_libsvm(name: str, data_directory: Path, use_tfidf: bool = False) -> Workload:
    X, y = load_svmlight_file(data_directory / "libsvm" / name)
    X = scipy.sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape)  # with 32-bit indices
    return _make_workload(TfidfTransformer().fit_transform(X) if use_tfidf else X, y)


def load_table(
    name: str, data_directory: Path, label: str | None = None, **read_options: Any
) -> Workload:
    """One-hot encode text and leave numbers unscaled. `label` defaults to the last column."""
    frame = pd.read_csv(data_directory / name, **read_options).dropna()
    y = frame.pop(label or frame.columns[-1])
    return _make_workload(np.ascontiguousarray(pd.get_dummies(frame).to_numpy(float)), y)


def _make_workload(X: Any, labels: Any) -> Workload:
    return Workload(X, np.unique(labels, return_inverse=True)[1], C=1.0)
