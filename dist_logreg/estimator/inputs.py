"""The arguments of an estimator's methods: validation of the arrays, and metadata routing."""

import copy
from numbers import Real
from typing import Any

import numpy as np
from dask import is_dask_collection
from sklearn import get_config
from sklearn.utils import check_array
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing
from sklearn.utils.validation import column_or_1d, validate_data

from dist_logreg.fitting.data import ArrayData
from dist_logreg.linalg.conversion import (
    as_column,
    as_matrix,
    has_standard_storage,
    is_array_wrapper,
    validate_numeric_columns,
)


def validate_fit_inputs(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    trials: Any = None,
    cluster_by: Any = None,
) -> ArrayData:
    """Validate the arguments of `fit`, without modifying `estimator`."""
    feature_names = None
    if not (_is_plain_array(X, 2, "fd") and X.size):
        # Column names are recorded on a copy, so that a failed fit leaves the previous one intact.
        validator = copy.copy(estimator)
        vars(validator).pop("feature_names_in_", None)
        X = validate_features(validator, X, reset=True)
        feature_names = getattr(validator, "feature_names_in_", None)
    return ArrayData(collect_inputs(X, y, sample_weight, offset, trials, cluster_by), feature_names)


def _is_plain_array(value: Any, ndim: int, type_codes: str) -> bool:
    """Whether scikit-learn's checks, which take a tenth of a small fit, would return `value`."""
    return (
        type(value) is np.ndarray
        and value.ndim == ndim
        and value.dtype.char in type_codes
        and value.dtype.isnative
    )


def validate_features(estimator: Any, X: Any, reset: bool) -> Any:
    """Return `X` as an ndarray or a CSR matrix, or a Dask collection unchanged.

    With `reset`, its feature count and names are stored on `estimator`; without, they are checked.
    """
    if is_dask_collection(X):
        if getattr(X, "ndim", None) != 2:
            raise ValueError("X must be a two-dimensional Dask array or a Dask DataFrame")
        if hasattr(X, "columns"):
            validate_numeric_columns(X._meta)
            validate_data(estimator, X._meta, reset=reset, skip_check_array=True)
        elif not np.isnan(X.shape[1]):
            validate_data(estimator, np.empty((0, X.shape[1])), reset=reset, skip_check_array=True)
        return X
    if hasattr(X, "iloc") and X.ndim == 2:
        if X.size and set(X.dtypes) == {np.dtype(np.float64)}:  # then there is nothing to convert
            return np.asarray(validate_data(estimator, X, reset=reset, skip_check_array=True))
        validate_numeric_columns(X)
    elif is_array_wrapper(X):
        X = as_matrix(X)
    return validate_data(
        estimator,
        X,
        reset=reset,
        skip_check_array=not has_standard_storage(X),
        accept_sparse="csr",
        dtype=[np.float64, np.float32],
        ensure_all_finite=False,
        ensure_min_samples=int(reset),
    )


def collect_inputs(
    X: Any, y: Any, sample_weight: Any, offset: Any, trials: Any = None, cluster_by: Any = None
) -> dict[str, Any]:
    """Return the inputs that are not None, by name. `X` is from `validate_features`."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    columns = {"y": y, "sample_weight": sample_weight, "offset": offset, "trials": trials}
    for name in "sample_weight", "trials":
        if isinstance(columns[name], Real):
            if is_dask_collection(X):
                raise ValueError(f"with Dask input, `{name}` needs one value for each row of X")
            columns[name] = np.full(X.shape[0], float(columns[name]))
    inputs = {"X": X} | {
        name: validate_column(value, name) for name, value in columns.items() if value is not None
    }
    if cluster_by is not None:
        inputs["clusters"] = validate_column(cluster_by, "cluster_by")
    return inputs


def validate_column(value: Any, name: str) -> Any:
    """Validate the shape of the per-row input `name`, such as "y" or "offset"."""
    if _is_plain_array(value, 1, "?fd" + np.typecodes["AllInteger"]) and value.flags.c_contiguous:
        return value
    if not is_dask_collection(value):
        value = as_column(value, name)
        if name == "y":
            return column_or_1d(value, warn=True)
        if name != "cluster_by":  # which need not hold numbers
            value = check_array(
                value,
                ensure_2d=False,
                ensure_all_finite=False,
                ensure_min_samples=0,
                input_name=name,
            )
    if value.ndim == 2 and name == "offset":
        return value.rechunk({1: -1}) if hasattr(value, "rechunk") else value
    if value.ndim != 1 and (value.ndim != 2 or value.shape[1] != 1):
        raise ValueError(
            f"`{name}` must be 1D, with one value for each row of X, but has shape {value.shape}"
        )
    return value


def route_metadata(estimator: Any, method: str, params: dict[str, Any], **named: Any) -> Any:
    """Return the arguments of `method` by consumer and then by the consumer's method.

    `named` holds the metadata in the signature of `method`, and `params` its other keywords.
    Without routing, `groups` goes to the splitter and `sample_weight` to the other consumers.
    """
    named = {name: value for name, value in named.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        return process_routing(estimator, method, **named, **params)
    if params:
        raise ValueError(
            f"Passing {sorted(params)} to {type(estimator).__name__}.{method} is only supported "
            "if enable_metadata_routing=True. See sklearn.set_config"
        )
    groups = {"groups": named.pop("groups")} if "groups" in named else {}
    return {
        "splitter": {"split": groups},
        "scorer": {"score": named},
        "callback": estimator._get_manual_callback_params(named.get("sample_weight")),
    }


def consumes_sample_weight(scorer: Any) -> bool:
    """Whether the `sample_weight` of `fit` goes to `scorer`."""
    if not get_config()["enable_metadata_routing"]:
        return True
    return bool(get_routing_for_object(scorer).consumes("score", ["sample_weight"]))
