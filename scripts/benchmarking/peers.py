"""Single-host peer libraries, each configured to minimise the same objective as dist-logreg."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import scipy.sparse
from benchmarking.workloads import SearchWorkload, Workload
from dask import is_dask_collection
from sklearn import linear_model

MAX_ITER = 100_000
# scikit-learn's liblinear penalises the intercept; scaling makes that penalty negligible.
_INTERCEPT_SCALING = 30


def _wrap_input(workload: Workload) -> Workload:
    """Apply `workload.wrap`, unless it gives a Dask collection: peers then get the array."""
    return (
        workload if is_dask_collection(X := workload.wrap(workload.X)) else replace(workload, X=X)
    )


def _with_storage(convert: Callable[[Any], Any]) -> Callable[[Workload], Workload]:
    return lambda workload: replace(workload, X=convert(workload.X))


@dataclass(frozen=True)
class Peer:
    """A solver of another library."""

    fit: Callable[[Workload, float], Any]  # (workload, tol) -> model with coef_ and intercept_
    initial_tol: float = 1e-2  # the loosest tolerance, which is tried first
    prepare: Callable[[Workload], Workload] = _wrap_input  # converts X; not timed


def get_sklearn_parameters(solver: str, workload: Workload, tol: float) -> dict[str, Any]:
    scaling = _INTERCEPT_SCALING if solver == "liblinear" else 1
    parameters = {
        "alpha": 1 / workload.C,
        "l1_ratio": workload.l1_ratio,
        "intercept_scaling": scaling,
    }
    return parameters | {"solver": solver, "tol": tol, "max_iter": MAX_ITER, "random_state": 0}


def fit_sklearn(solver: str, workload: Workload, tol: float) -> Any:
    parameters = get_sklearn_parameters(solver, workload, tol)
    return linear_model.LogisticRegression(**parameters).fit(workload.X, workload.y)


def fit_sklearn_search(solver: str, job_count: int, workload: Workload, tol: float) -> Any:
    shared_parameters = {
        "l1_ratios": (0,),
        "scoring": "neg_log_loss",
        "use_legacy_attributes": False,
    }
    model = linear_model.LogisticRegressionCV(
        solver=solver,
        n_jobs=job_count,
        tol=tol,
        max_iter=MAX_ITER,
        **shared_parameters,
        **SearchWorkload.PARAMETERS,
    )
    return model.fit(workload.X, workload.y)


def fit_intelex(workload: Workload, tol: float) -> Any:
    """Call the routine behind intelex's estimator, whose constructor fails on scikit-learn 1.10."""
    from daal4py.sklearn.linear_model import logistic_path

    # Its tolerance applies to the gradient of the summed loss, and not to that of the mean.
    options = {"Cs": [workload.C], "tol": tol * len(workload.y), "max_iter": MAX_ITER}
    # The signature of this validator has changed too.
    with mock.patch.object(logistic_path, "_check_solver", return_value="lbfgs"):
        [theta], *_ = logistic_path.logistic_regression_path_d4p(workload.X, workload.y, **options)
    return SimpleNamespace(coef_=theta[..., :-1], intercept_=theta[..., -1])


def fit_glum(workload: Workload, tol: float) -> Any:
    from glum import GeneralizedLinearRegressor

    penalty = {"alpha": 1 / (workload.C * len(workload.y)), "l1_ratio": workload.l1_ratio}
    model = GeneralizedLinearRegressor(family="binomial", gradient_tol=tol, **penalty)
    return model.fit(workload.X, workload.y)


def fit_skglm(workload: Workload, tol: float) -> Any:
    from skglm import SparseLogisticRegression

    model = SparseLogisticRegression(
        1 / (workload.C * len(workload.y)), workload.l1_ratio, tol, max_iter=MAX_ITER
    )
    return model.fit(workload.X, workload.y)


def fit_liblinear(workload: Workload, tol: float) -> Any:
    from liblinear.liblinearutil import train

    method = 6 if workload.l1_ratio else 0
    model = train(
        workload.y,
        workload.X,
        f"-s {method} -B 1 -R -m {os.cpu_count()} -c {workload.C} -e {tol} -q",
    )
    # LIBLINEAR's positive class is the first label in the data.
    sign = 1 if model.get_labels()[0] == 1 else -1
    weights = sign * np.ctypeslib.as_array(model.w, (model.nr_feature + 1,))
    return SimpleNamespace(coef_=weights[:-1], intercept_=weights[-1])


def _to_float64_csr(X: Any) -> Any:
    return scipy.sparse.csr_matrix(X, dtype=float)


def get_local_peers(workload: Workload) -> dict[str, Peer]:
    """Return the peers that support `workload`, with the probably fastest first."""
    column_count = workload.X.shape[1]
    is_binary, is_sparse = int(workload.y.max()) == 1, scipy.sparse.issparse(workload.X)
    coefficient_count = column_count * (1 if is_binary else int(workload.y.max()) + 1)
    has_hessian, is_narrow = coefficient_count <= 5000, coefficient_count <= 300
    solvers = ["newton-cg", "lbfgs"]
    if has_hessian:
        solvers.insert(0 if is_narrow else 2, "newton-cholesky")
    if workload.l1_ratio:
        solvers = ["newton-cd-gram"] * has_hessian + ["newton-cd"]
        solvers += ["liblinear"] * (is_binary and workload.l1_ratio == 1) + ["saga"]
    solvers = solvers if workload.solver == "auto" else [workload.solver]
    if isinstance(workload, SearchWorkload):
        variants = [(name, job_count) for name in solvers for job_count in (os.cpu_count() or 1, 1)]
        return {
            f"scikit-learn {name}, n_jobs={job_count}": Peer(
                partial(fit_sklearn_search, name, job_count)
            )
            for name, job_count in variants
        }
    sklearn_peers = {
        f"scikit-learn {name}": Peer(partial(fit_sklearn, name), 1e-1) for name in solvers
    }
    # It accelerates only L-BFGS on dense data, and passes other fits on to scikit-learn.
    if "lbfgs" in solvers and not (is_sparse or workload.l1_ratio) and find_spec("daal4py"):
        sklearn_peers["intelex lbfgs"] = Peer(fit_intelex, 1e-1)
    if workload.solver != "auto" or not is_binary:
        return sklearn_peers
    other_peers = {}
    if workload.l1_ratio:
        to_column_major = scipy.sparse.csc_matrix if is_sparse else np.asfortranarray
        other_peers["skglm"] = Peer(fit_skglm, 1e-3, _with_storage(to_column_major))
    if workload.l1_ratio in (0, 1):
        other_peers["multicore LIBLINEAR"] = Peer(
            fit_liblinear, 1e-2, _with_storage(_to_float64_csr)
        )
    hessian_peers = (
        {"glum": Peer(fit_glum, 1e-1)}
        if has_hessian or (workload.l1_ratio and not is_sparse)
        else {}
    )
    if is_narrow and not is_sparse:
        return hessian_peers | sklearn_peers | other_peers
    return (
        other_peers | sklearn_peers
        if is_sparse or workload.l1_ratio
        else sklearn_peers | other_peers
    ) | hessian_peers
