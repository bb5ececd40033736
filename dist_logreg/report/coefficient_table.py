"""The DataFrames of `summary`, `largest_coefficients` and `leading_path`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtr, ndtri

from dist_logreg.evaluation.inference import Inference
from dist_logreg.evaluation.marginal_effects import subtract_first_class

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd

_LEADING_PATH_COUNT = 10
_BOUND_NAMES = np.array(["", "upper", "lower"], object)  # indexed by `FitResult.active_bounds`
TermLookup = Callable[[np.ndarray], list[str]]  # column indices -> term names


def build_coefficient_table(
    classes: np.ndarray,
    terms: list[str],
    coef: np.ndarray,
    intercept: np.ndarray | None,
    inference: Inference | None,
    confidence: float,
    active_bounds: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return one row per class and term, with Wald statistics if `inference` is supplied.

    With `inference`, multiclass coefficients are reported relative to the first class.
    `active_bounds` is as in `FitResult`.
    """
    import pandas as pd

    validate_confidence(confidence)
    if intercept is not None:
        terms, coef = ["Intercept", *terms], np.column_stack([intercept, coef])
    coef = _subtract_reference_class(coef, inference)
    values = coef.ravel()
    with np.errstate(over="ignore"):
        columns: dict[str, Any] = {
            "class": np.repeat(classes[-len(coef) :], len(terms)),
            "term": terms * len(coef),
            "coef": values,
            "odds_ratio": np.exp(values),
        }
    if inference:
        # `Inference` stores the intercept last, and the table lists it first.
        std_errors = np.roll(inference.standard_errors, 1, axis=1)[:, -len(terms) :].ravel()
        columns |= compute_wald_columns(values, std_errors, confidence)
        if inference.weight_type == "sampling":
            columns["weight_type"] = inference.weight_type
    if active_bounds is not None:
        signs = np.pad(active_bounds, [(0, 0), (int(intercept is not None), 0)])
        columns["bound"] = _BOUND_NAMES[signs.ravel()]
    table = pd.DataFrame(columns)
    if inference:
        table.attrs = {
            "standard_errors": inference.describe_errors(),
            "weight_type": inference.weight_type,
        }
    return table


def validate_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be between 0 and 1; got {confidence!r}")


def compute_wald_columns(
    values: np.ndarray, std_errors: np.ndarray, confidence: float
) -> dict[str, Any]:
    """Return the columns of a table that follow from normally distributed `values`."""
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        z, radius = values / std_errors, std_errors * ndtri((1 + confidence) / 2)
    columns = {"std_error": std_errors, "z": z, "p_value": 2 * ndtr(-np.abs(z))}
    return columns | {"ci_low": values - radius, "ci_high": values + radius}


def build_largest_table(
    model: Any,
    get_terms: TermLookup,
    scales: np.ndarray,
    inference: Inference | None,
    count: int,
    active_bounds: np.ndarray | None,
) -> pd.DataFrame:
    """Return the `count` summary rows with the largest absolute `effect`: coefficient × scale."""
    magnitudes = np.abs(_subtract_reference_class(model.coef_, inference)).max(axis=0) * scales
    indices = _find_largest(magnitudes, count)
    inference = inference and replace(
        inference, standard_errors=inference.standard_errors[:, [*indices, -1]]
    )
    bounds = None if active_bounds is None else active_bounds[:, indices]
    table = build_coefficient_table(
        model.classes_, get_terms(indices), model.coef_[:, indices], None, inference, 0.95, bounds
    )
    table.insert(2, "effect", table["coef"] * np.resize(scales[indices], len(table)))
    return table.iloc[_find_largest(table["effect"].abs().to_numpy(), count)].reset_index(drop=True)


def extract_leading_path(coef: np.ndarray, l1_ratio_index: int, C_index: int) -> dict[str, Any]:
    """Return the mean path over the folds of the coefficients that are largest at one penalty.

    `coef` has the shape (folds, l1_ratios, Cs, K, d). The keys are part of the model file format.
    """
    magnitudes = np.abs(coef[:, l1_ratio_index, C_index].mean(axis=0))
    flat_indices = _find_largest(magnitudes.ravel(), _LEADING_PATH_COUNT)
    class_indices, term_indices = np.unravel_index(flat_indices, magnitudes.shape)
    mean_path = coef[:, l1_ratio_index][:, :, class_indices, term_indices].mean(axis=0)
    return {"classes": class_indices, "terms": term_indices, "slopes": mean_path}


def build_path_table(
    model: Any, get_terms: TermLookup, path: dict[str, Sequence[Any]]
) -> pd.DataFrame:
    """Return the result of `extract_leading_path`, indexed by C and by (class, term)."""
    import pandas as pd

    names = model.classes_[-len(model.coef_) :][path["classes"]], get_terms(np.array(path["terms"]))
    columns = pd.MultiIndex.from_arrays(names, names=["class", "term"])
    return pd.DataFrame(path["slopes"], pd.Index(model.Cs_, name="C"), columns)


def _subtract_reference_class(coef: np.ndarray, inference: Inference | None) -> np.ndarray:
    return subtract_first_class(coef) if inference else coef


def _find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `values`, in descending order."""
    return np.argsort(-values, kind="stable")[:count]
