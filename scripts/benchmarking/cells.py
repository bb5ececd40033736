"""The benchmark grid: each cell is a named workload factory.

Most cells vary one property of a medium-sized problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from benchmarking import datasets, workloads
from benchmarking.workloads import (
    SearchWorkload,
    Workload,
    draw_labels,
    make_dense,
    make_sparse_data,
)
from sklearn.preprocessing import OneHotEncoder


@dataclass(frozen=True)
class CellOptions:
    rng: np.random.Generator
    scale: float  # multiplier for generated row counts
    data_directory: Path


WorkloadFactory = Callable[[CellOptions], Workload]


def _define_dense(row_count: int, column_count: int, loading: float = 1.0) -> WorkloadFactory:
    return lambda options: make_dense(row_count, column_count, options.rng, options.scale, loading)


def _define_sparse(row_count: int, column_count: int) -> WorkloadFactory:
    return lambda options: Workload(
        *make_sparse_data(int(row_count * options.scale), column_count, 40, options.rng), 1
    )


def _define_headline(factory: Callable[..., Workload]) -> WorkloadFactory:
    return lambda options: factory(options.rng, options.scale)


def _define_public(
    load_data: Callable[..., Workload], *name: str, **load_options: Any
) -> WorkloadFactory:
    return lambda cell_options: load_data(*name, cell_options.data_directory, **load_options)


def _with_fields(factory: WorkloadFactory, **changes: Any) -> WorkloadFactory:
    return lambda options: replace(factory(options), **changes)


def _with_transform(
    factory: WorkloadFactory, transform: Callable[[Any, np.ndarray, Any], tuple[Any, Any]]
) -> WorkloadFactory:
    def make_workload(options: CellOptions) -> Workload:
        workload = factory(options)
        X, y = transform(workload.X, workload.y, options.rng)
        return replace(workload, X=X, y=y)

    return make_workload


def _with_classes(factory: WorkloadFactory, class_count: int) -> WorkloadFactory:
    def redraw_labels(X: Any, _: np.ndarray, rng: Any) -> tuple[Any, Any]:
        labels = draw_labels(X, rng.standard_normal((X.shape[1], class_count)), rng)
        return X, np.unique(labels, return_inverse=True)[1]

    return _with_transform(factory, redraw_labels)


def _unscale_columns(X: np.ndarray, y: np.ndarray, rng: Any) -> tuple[Any, Any]:
    return (X + rng.uniform(0, 5, X.shape[1])) * 10 ** rng.uniform(-2, 4, X.shape[1]), y


def _make_positives_rare(X: np.ndarray, _: np.ndarray, rng: Any) -> tuple[Any, Any]:
    logits = X @ rng.standard_normal(X.shape[1])
    noisy_logits = 3 * logits / logits.std() + rng.logistic(size=len(X))
    return X, (noisy_logits > np.quantile(noisy_logits, 0.999)).astype(np.int64)


def _sort_by_label(X: np.ndarray, y: np.ndarray, rng: Any) -> tuple[Any, Any]:
    return X[np.argsort(y, kind="stable")], np.sort(y)


def _embed_rows(X: np.ndarray, y: np.ndarray, rng: Any) -> tuple[Any, Any]:
    """Imitate the activations of a ReLU layer: correlated columns with no low-rank structure."""
    return np.maximum(X[:8000] @ rng.standard_normal((X.shape[1], 3000)) / 10, 0), y[:8000] // 5


def _hash_columns(X: Any, y: np.ndarray, rng: Any) -> tuple[Any, Any]:
    """Imitate `HashingVectorizer` with its default of 2²⁰ columns."""
    bucket_indices = rng.integers(bucket_count := 1 << 20, size=X.shape[1], dtype=X.indices.dtype)
    hashed = scipy.sparse.csr_matrix(
        (X.data, bucket_indices[X.indices], X.indptr), (len(y), bucket_count)
    )
    hashed.sum_duplicates()
    return hashed, y


def _make_one_hot_workload(options: CellOptions) -> Workload:
    """Generate 5 numeric and 12 categorical columns, with 3 to 30,000 long-tailed levels each."""
    rng, row_count = options.rng, int(300_000 * options.scale)
    codes = (np.geomspace(4, 30_000, 12) ** rng.random((row_count, 12))).astype(int)
    blocks = rng.standard_normal((row_count, 5)), OneHotEncoder().fit_transform(codes)
    X = scipy.sparse.hstack(list(map(scipy.sparse.csr_matrix, blocks)), "csr")
    return Workload(X, draw_labels(X, rng.standard_normal(X.shape[1]), rng), C=1.0)


def _format_count(count: int) -> str:
    if count >= 10**6:
        return f"{count // 10**6}m"
    return f"{count // 1000}k" if count >= 1000 else str(count)


_TALL, _SPARSE, _WIDE = map(
    _define_headline, (workloads.make_tall, workloads.make_sparse, workloads.make_wide)
)
_MEDIUM, _TEXT = _define_dense(300_000, 100), _define_sparse(50_000, 100_000)
_TFIDF = _define_public(datasets.load_libsvm, "newsgroups.train.gz", use_tfidf=True)
_DENSE_SHAPES = [(10**power, 10) for power in range(3, 8)]
_DENSE_SHAPES += [(1000, 100), (10_000, 100), (100_000, 100), (1000, 1000), (10_000, 1000)]
_DENSE_SHAPES += [(50_000, 1000), (4000, 4000), (1000, 10_000)]
_SPARSE_SHAPES = [(1000, 10_000), (50_000, 100_000), (1_000_000, 10_000)]

HEADLINE: dict[str, WorkloadFactory] = {
    "tall": _TALL,
    "softmax": _define_public(datasets.load_mnist),
    "sparse": _SPARSE,
    "sparse-l1": _with_fields(_SPARSE, C=1.0, l1_ratio=1.0),
    "wide": _WIDE,
}
GRID: dict[str, WorkloadFactory] = {
    **HEADLINE,
    **{f"{_format_count(n)}x{_format_count(d)}": _define_dense(n, d) for n, d in _DENSE_SHAPES},
    **{
        f"sparse-{_format_count(n)}x{_format_count(d)}": _define_sparse(n, d)
        for n, d in _SPARSE_SHAPES
    },
    "one-hot": _make_one_hot_workload,
    "float32": _with_transform(_MEDIUM, lambda X, y, _: (X.astype(np.float32), y)),
    "fortran": _with_transform(_MEDIUM, lambda X, y, _: (np.asfortranarray(X), y)),
    "pandas": _with_fields(_MEDIUM, wrap=pd.DataFrame),
    "dask": _with_fields(_MEDIUM, wrap=lambda X: da.from_array(X, (50_000, -1))),
    "unscaled": _with_transform(_MEDIUM, _unscale_columns),
    "correlated": _define_dense(300_000, 100, loading=10),
    "rare": _with_transform(_MEDIUM, _make_positives_rare),
    "sorted": _with_transform(_MEDIUM, _sort_by_label),
    "C-0.001": _with_fields(_MEDIUM, C=1e-3),
    "C-10000": _with_fields(_MEDIUM, C=1e4),
    "l1": _with_fields(_MEDIUM, C=0.01, l1_ratio=1.0),
    "elastic": _with_fields(_MEDIUM, l1_ratio=0.5),
    "sparse-C-0.001": _with_fields(_TEXT, C=1e-3),
    "sparse-C-10000": _with_fields(_TEXT, C=1e4),
    "sparse-hashed": _with_transform(_TEXT, _hash_columns),
    "3-classes": _with_classes(_define_dense(200_000, 50), 3),
    "20-classes": _with_classes(_define_dense(50_000, 50), 20),
    "100-classes": _with_classes(_define_dense(20_000, 50), 100),
    "embedded-mnist": _with_transform(HEADLINE["softmax"], _embed_rows),
    "heart": _define_public(datasets.load_table, "heart/heart_kaggle_1025.csv"),
    "cleveland": _define_public(
        datasets.load_table, "heart/processed.cleveland.data", header=None, na_values="?"
    ),
    "adult": _define_public(datasets.load_table, "tables/adult.data.gz", header=None),
    "bank": _define_public(datasets.load_table, "tables/bank-full.csv.gz", sep=";"),
    "mammography": _define_public(datasets.load_table, "tables/mammography.csv.gz", header=None),
    "golub": _define_public(datasets.load_table, "tables/golub_leukemia.csv.gz", label="label"),
    "saheart": _define_public(datasets.load_table, "published/saheart.csv", index_col=0),
    "admissions": _define_public(datasets.load_table, "published/ucla_binary.csv", label="admit"),
    "hsbdemo": _define_public(
        datasets.load_table, "published/hsbdemo.csv", label="prog", index_col=0
    ),
    "heart-scale": _define_public(datasets.load_libsvm, "heart_scale"),
    "a9a": _define_public(datasets.load_libsvm, "a9a.gz"),
    "newsgroups": _define_public(datasets.load_libsvm, "newsgroups.train.gz"),
    "newsgroups-tfidf": _TFIDF,
    "newsgroups-hashed": _with_transform(_TFIDF, _hash_columns),
}
# The additional cells belong to no group, and run only when they are named.
CELLS: dict[str, WorkloadFactory] = {
    **GRID,
    "tall-elastic": _with_fields(_TALL, l1_ratio=0.5),
    "wide-elastic": _with_fields(_WIDE, C=0.1, l1_ratio=0.5),
    "softmax-l1": _with_fields(GRID["softmax"], l1_ratio=1.0),
    "tall-cv": lambda options: SearchWorkload(**vars(_TALL(options))),
}
QUICK = ["1kx10", "100kx100", "1mx10", "1kx10k", "sparse-50kx100k", "unscaled", "l1", "3-classes"]
GROUPS = {"quick": QUICK, "headline": list(HEADLINE), "grid": list(GRID)}
