"""The DataFrames of `cov_params`, `wald_tests` and `marginal_effects`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import chdtrc

from dist_logreg.evaluation.inference import Inference, MarginalEffects, require_covariance
from dist_logreg.evaluation.marginal_effects import subtract_first_class
from dist_logreg.report.coefficient_table import compute_wald_columns

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd

_MIN_EIGENVALUE = 1e-12  # of a correlation matrix that counts as regular


def build_covariance_table(
    inference: Inference | None,
    classes: np.ndarray,
    terms: list[str],
    order: np.ndarray,
    scaling: tuple[np.ndarray, np.ndarray],
) -> pd.DataFrame:
    """Return the covariance of the unscaled coefficients at `order`, where −1 is the intercept."""
    import pandas as pd

    covariance, (centers, scales) = require_covariance(inference, "cov_params"), scaling
    assert inference
    shape = inference.standard_errors.shape
    matrix: np.ndarray = covariance.matrix.reshape(shape * 2).copy()
    contrast = np.append(-centers / scales - covariance.shift, 1)
    matrix[..., -1] = matrix @ contrast
    matrix[:, -1] = np.einsum("kilj,i->klj", matrix, contrast)
    divisors = np.where(np.isnan(inference.standard_errors), np.nan, np.append(scales, 1))
    matrix /= divisors
    matrix /= divisors[..., None, None]
    matrix = matrix.reshape(divisors.size, -1)
    is_withheld = covariance.is_withheld.reshape(shape)
    is_withheld[:, -1] = is_withheld @ ~np.isclose(contrast, 0)  # the intercept depends on them
    withheld = np.flatnonzero(is_withheld)
    matrix[withheld] = matrix[:, withheld] = np.nan
    matrix[withheld, withheld] = inference.standard_errors.flat[withheld] ** 2
    indices = np.arange(divisors.size).reshape(shape)[:, order].ravel()
    labels = pd.Index([*terms, "Intercept"], name="term")[order]
    if len(classes) > 2:
        labels = pd.MultiIndex.from_product([classes[1:], labels], names=["class", "term"])
    values = matrix[np.ix_(indices, indices)]
    return pd.DataFrame(values, labels, labels, copy=False)


def build_wald_table(
    inference: Inference | None, coef: np.ndarray, names: list[str], groups: Iterable[np.ndarray]
) -> pd.DataFrame:
    """Test that `coef`, for the columns as fitted, is zero at the indices of each of `groups`."""
    import pandas as pd

    covariance, coef = require_covariance(inference, "wald_tests"), subtract_first_class(coef)
    assert inference
    is_fixed, statistics, degrees = covariance.is_fixed, [], []
    is_withheld = covariance.is_withheld
    parameter_indices = np.arange(is_fixed.size).reshape(is_fixed.shape)
    for group in groups:
        is_tested = ~is_fixed[:, group]
        indices = parameter_indices[:, group][is_tested]
        is_defined = len(indices) and np.isfinite(inference.standard_errors.flat[indices]).all()
        # The scores of G clusters sum to zero, so their covariance has a rank below G.
        is_defined = is_defined and len(indices) < (inference.cluster_count or np.inf)
        is_defined = is_defined and (len(indices) == 1 or not is_withheld[indices].any())
        matrix = covariance.matrix[np.ix_(indices, indices)]
        degrees.append(len(indices))
        statistics.append(
            _compute_statistic(coef[:, group][is_tested], matrix) if is_defined else np.nan
        )
    columns = {"column": names, "statistic": statistics, "df": degrees}
    return pd.DataFrame(columns | {"p_value": chdtrc(degrees, statistics)})


def _compute_statistic(values: np.ndarray, covariance: np.ndarray) -> float:
    """Return valuesᵀ · covariance⁻¹ · values, or NaN if `covariance` is singular."""
    errors = np.sqrt(np.abs(covariance.diagonal()))
    eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    if not eigenvalues[0] > _MIN_EIGENVALUE:
        return np.nan
    return float(np.sum(((values / errors) @ vectors) ** 2 / eigenvalues))


def build_effect_table(
    classes: np.ndarray, effects: MarginalEffects, confidence: float = 0.95
) -> pd.DataFrame:
    """Return one row for each reported class and effect."""
    import pandas as pd

    effect_count, class_count = effects.values.shape
    values = effects.values.T.ravel()
    columns = {
        "class": np.repeat(classes[-class_count:], effect_count),
        "column": effects.columns * class_count,
        "term": effects.terms * class_count,
        "reference": effects.references * class_count,
        "effect": values,
    }
    errors = effects.standard_errors.T.ravel()
    return pd.DataFrame(columns | compute_wald_columns(values, errors, confidence))
