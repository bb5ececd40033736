"""Distributed peer libraries (Spark MLlib, dask-ml), timed with the data already on the workers."""

import os
import tempfile
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import scipy.sparse
from benchmarking.peers import MAX_ITER, Peer
from benchmarking.trainer_timing import persist_workload
from benchmarking.workloads import Workload

import dist_logreg

_CORE_COUNT = os.cpu_count() or 1


@cache
def _get_spark_session() -> Any:
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {"spark.driver.memory": "10g", "spark.driver.host": "127.0.0.1"}
    settings |= {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    settings |= {"spark.driver.maxResultSize": "0", "spark.log.level": "OFF"}
    return SparkSession.builder.master(f"local[{_CORE_COUNT}]").config(map=settings).getOrCreate()


def _to_spark_vectors(X: Any) -> pa.StructArray:
    """Convert the rows of `X` to the Arrow representation of Spark's `VectorUDT`."""
    row_count, column_count = X.shape
    if is_sparse := scipy.sparse.issparse(X):
        indices, values = (pa.ListArray.from_arrays(X.indptr, a) for a in (X.indices, X.data))
    else:
        indices = pa.nulls(row_count, pa.list_(pa.int32()))
        values = pa.ListArray.from_arrays(
            np.arange(row_count + 1) * column_count, X.astype(float).ravel()
        )
    vector_types = np.full(row_count, not is_sparse, np.int8)
    sizes = np.full(row_count, column_count, np.int32)
    names = ["type", "size", "indices", "values"]
    return pa.StructArray.from_arrays([vector_types, sizes, indices, values], names)


def _cache_in_spark(workload: Workload) -> Workload:
    from pyspark.ml.linalg import VectorUDT
    from pyspark.sql.types import StructType

    table = pa.table({"label": workload.y.astype(float), "features": _to_spark_vectors(workload.X)})
    schema = StructType().add("label", "double").add("features", VectorUDT())
    with tempfile.TemporaryDirectory() as directory:
        pyarrow.parquet.write_table(table, f"{directory}/X.parquet", row_group_size=10_000)
        frame = (
            _get_spark_session()
            .read.schema(schema)
            .parquet(directory)
            .repartition(_CORE_COUNT)
            .cache()
        )
        frame.count()
    return replace(workload, X=frame)


def fit_spark(workload: Workload, tol: float) -> Any:
    from pyspark.ml.classification import LogisticRegression

    penalty = {"regParam": 1 / (workload.C * len(workload.y)), "elasticNetParam": workload.l1_ratio}
    model = LogisticRegression(standardization=False, tol=tol, maxIter=MAX_ITER, **penalty).fit(
        workload.X
    )
    coef, intercept = model.coefficientMatrix.toArray(), model.interceptVector.toArray()
    return SimpleNamespace(coef_=coef, intercept_=intercept)


@cache
def _get_client() -> Any:
    # Peers run in a forked process, which lacks Dask's thread for serializing large messages.
    distributed.comm.utils.OFFLOAD_THRESHOLD = False
    return dist_logreg.local_cluster(_CORE_COUNT)


def _persist_on_workers(workload: Workload) -> Workload:
    X, y = persist_workload(_get_client(), workload, (_CORE_COUNT, 1))
    return replace(workload, X=X, y=y)


def fit_dask_ml(solver: str, workload: Workload, tol: float) -> Any:
    from dask_ml.linear_model import LogisticRegression

    options = {"tol": tol, "max_iter": MAX_ITER, "solver_kwargs": {"normalize": False}}
    return LogisticRegression(C=workload.C, solver=solver, **options).fit(workload.X, workload.y)


def get_cluster_peers(workload: Workload) -> dict[str, dict[str, Peer]]:
    """Return {library: {name: peer}} for the installed libraries that support `workload`."""
    peers = {}
    if find_spec("pyspark"):
        peers["Spark MLlib"] = {"Spark MLlib": Peer(fit_spark, 1e-4, _cache_in_spark)}
    is_dense_binary_l2 = workload.y.max() == 1 and not (
        workload.l1_ratio or scipy.sparse.issparse(workload.X)
    )
    if find_spec("dask_ml") and is_dense_binary_l2:
        solvers = ["newton"] * (workload.X.shape[1] <= 5000) + ["lbfgs", "admm"]
        peers["dask-ml"] = {
            f"dask-ml {name}": Peer(partial(fit_dask_ml, name), 1.0, _persist_on_workers)
            for name in solvers
        }
    return peers
