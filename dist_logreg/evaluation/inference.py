"""The stored result of `standard_errors=True`, and the limits of that option.

Pickles refer to these classes by this module's path. See `standard_errors.py` for the computation.
"""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import numpy as np

MAX_PARAMETERS = 8_000
# A change along a null direction that is smaller, relative to its terms, is rounding error.
NULL_SPACE_TOLERANCE = 1e-5


@dataclass(frozen=True, repr=False)
class Covariance:
    """The covariance of the parameters of (x − shift, 1), for the columns x as they were fitted.

    The parameters are flattened from the shape (classes − 1, d + 1), and are relative to the first
    class. Without the shift, the variance of a logit would cancel for a column such as a date.
    """

    matrix: np.ndarray  # NaN if the fit did not converge
    shift: np.ndarray
    null_space: np.ndarray  # (directions, parameters): what the data does not identify
    # The columns that so few rows set that their covariances would disclose those rows.
    rare_columns: tuple[int, ...] = ()
    is_redacted: bool = False  # whether those covariances have been replaced by zeros

    @property
    def is_rare(self) -> np.ndarray:
        """The flat mask of the parameters of `rare_columns`."""
        return np.isin(np.arange(len(self.matrix)) % (len(self.shift) + 1), self.rare_columns)

    @property
    def is_withheld(self) -> np.ndarray:
        """The flat mask of the parameters of which only the variance is known."""
        return self.is_rare & self.is_redacted

    def redact_rare_columns(self) -> "Covariance":
        """Return a copy from which no row of a rare column can be recovered by inversion."""
        if not self.rare_columns:
            return self
        is_rare, matrix = self.is_rare, self.matrix.copy()
        matrix[is_rare] = matrix[:, is_rare] = 0
        np.fill_diagonal(matrix, self.matrix.diagonal())
        # Among rare columns, a null direction holds ratios of a row's values.
        null_space = np.where(is_rare, self.null_space != 0, self.null_space)
        return replace(self, matrix=matrix, null_space=null_space, is_redacted=True)

    @property
    def is_fixed(self) -> np.ndarray:
        """The mask of the parameters that were not estimated, such as those at a bound."""
        is_fixed = (self.matrix.diagonal() == 0) & ~self.null_space.any(axis=0)
        return is_fixed.reshape(-1, len(self.shift) + 1)

    def compute_delta_errors(self, jacobian: np.ndarray) -> np.ndarray:
        """Return the standard errors of functions of the parameters, or NaN if unidentified.

        `jacobian` has the shape (..., classes − 1, d + 1), and is for (x, 1).
        """
        corrections = jacobian[..., -1:] * np.append(self.shift, 0)
        gradients = (jacobian - corrections).reshape(-1, len(self.matrix))
        magnitudes = (np.abs(jacobian) + np.abs(corrections)).reshape(gradients.shape)
        variances = np.einsum("ip,ip->i", gradients @ self.matrix, gradients)
        limits = NULL_SPACE_TOLERANCE * magnitudes @ np.abs(self.null_space).T
        is_unidentified = (np.abs(gradients @ self.null_space.T) > limits).any(axis=1)
        is_unidentified |= gradients[:, self.is_withheld].any(axis=1)
        errors = np.where(is_unidentified, np.nan, np.sqrt(np.abs(variances)))
        return errors.reshape(jacobian.shape[:-2])


@dataclass(frozen=True, repr=False)
class MarginalEffects:
    """Average effects on the probability of the positive class of two, or else of every class."""

    columns: list[str]
    terms: list[str]  # the column itself for a derivative, and "column=level" for a change
    references: list[str]  # the level from which the change is measured, or ""
    values: np.ndarray  # (effects, reported classes)
    standard_errors: np.ndarray


@dataclass(frozen=True)
class Inference:
    """The standard errors and likelihood statistics of an unpenalized fit."""

    # (classes − 1, d + 1), relative to the first class, with the intercept last. NaN if undefined.
    standard_errors: np.ndarray
    is_robust: bool
    deviance: float
    null_deviance: float
    aic: float
    covariance: Covariance | None = None  # None in older pickles and model files
    weight_type: str | None = None  # None if the rows had no weights
    cluster_count: int | None = None
    sample_effects: MarginalEffects | None = None  # a table's, over a sample of its training rows

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Release 0.1.0 stored `standard_errors` as `errors`."""
        vars(self).update({f.name: f.default for f in fields(self) if f.default is not MISSING})
        for name, value in state.items():
            vars(self)["standard_errors" if name == "errors" else name] = value

    def describe_errors(self) -> str:
        if self.cluster_count:
            return f"cluster-robust, from {self.cluster_count:,} clusters"
        return "robust" if self.is_robust else "classical"


def require_covariance(inference: Inference | None, method: str) -> Covariance:
    """Return the covariance, or raise a `ValueError` that says why `method` lacks it."""
    if not inference:
        raise ValueError(f"{method} needs a model that was fitted with `standard_errors=True`")
    if not inference.covariance:
        raise ValueError(
            f"{method} needs the covariance of the coefficients, which the release that saved "
            "this model did not store. Retrain the model with `standard_errors=True`"
        )
    return inference.covariance


def flag_active_bounds(coef: np.ndarray, bounds: tuple[Any, Any]) -> np.ndarray:
    """Return −1 where `coef` is at its lower bound, 1 at its upper bound, else 0."""
    return np.where(coef <= bounds[0], -1, coef >= bounds[1]).astype(np.int8)


def get_fit_statistics(inference: Inference | None) -> tuple[Any, ...]:
    """Return the attributes `deviance_`, `null_deviance_`, `aic_` and `robust_errors_`."""
    if not inference:
        return (None,) * 4
    return inference.deviance, inference.null_deviance, inference.aic, inference.is_robust


def validate_inference(column_count: int, class_count: int, one_vs_rest: bool) -> None:
    """Raise `ValueError` if standard errors cannot be computed for a model of this shape."""
    if one_vs_rest and class_count > 2:
        raise ValueError(
            f"`standard_errors` with {class_count} classes requires `multi_class='multinomial'`; "
            "got 'ovr', which has no joint likelihood"
        )
    if (parameter_count := (column_count + 1) * (class_count - 1)) > MAX_PARAMETERS:
        raise ValueError(
            f"`standard_errors` would invert a matrix of {parameter_count:,} coefficients; "
            f"the limit is {MAX_PARAMETERS:,}. Use fewer columns or levels"
        )
