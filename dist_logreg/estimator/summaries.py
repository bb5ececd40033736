"""The methods of the estimators that describe a fit: tables of coefficients, tests and a report."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from dist_logreg.estimator.inputs import collect_inputs, validate_features
from dist_logreg.evaluation.inference import Inference, require_covariance
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting import marginal_effects
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.report import inference_tables
from dist_logreg.report.coefficient_table import (
    build_coefficient_table,
    build_largest_table,
    validate_confidence,
)


class SummaryMixin:
    classes_: np.ndarray
    coef_: Any
    intercept_: np.ndarray
    n_features_in_: int
    fit_intercept: bool
    scheduler: str | None
    n_jobs: int | None
    _inference: Inference | None
    _penalty: tuple[Any, ...]
    _build_predictor: Callable[..., LinearPredictor]
    _get_dense_coef: Callable[..., np.ndarray]
    _get_options: Callable[..., dict[str, Any]]
    # The estimators that callbacks receive lack these two.
    _active_bounds: np.ndarray | None = None
    _warnings: Sequence[str] = ()

    def summary(self, confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the coefficients, with their standard errors if the fit computed them.

        Parameters
        ----------
        confidence : float, default=0.95
            The level of the confidence intervals.

        Returns
        -------
        DataFrame
            One row for each coefficient, with the columns `class`, `term`, `coef` and `odds_ratio`.
            `standard_errors` adds `std_error`, `z`, `p_value`, `ci_low` and `ci_high`, and the rows
            of a multinomial model are then contrasts against the first class. `attrs` names the
            kinds of errors and of weights, and sampling weights also add the column `weight_type`.
            Bounds add `bound`, which is "lower" or "upper" for a coefficient that is at one.
        """
        check_is_fitted(self)
        terms = self._get_term_names(np.arange(self.n_features_in_))
        intercept = self.intercept_ if self.fit_intercept else None
        return build_coefficient_table(
            self.classes_,
            terms,
            self._get_dense_coef(),
            intercept,
            self._inference,
            confidence,
            self._active_bounds,
        )

    def largest_coefficients(self, count: int = 15) -> pd.DataFrame:
        """Select the rows of `summary` with the largest absolute coefficients.

        Parameters
        ----------
        count : int, default=15
            The number of rows.

        Returns
        -------
        DataFrame
            The columns of `summary`, and `effect`. That equals `coef`, because the estimator does
            not know the scales of the features.
        """
        model = copy.copy(self)
        model.coef_ = self._get_dense_coef()
        return build_largest_table(
            model,
            self._get_term_names,
            np.ones(self.n_features_in_),
            self._inference,
            count,
            self._active_bounds,
        )

    def _get_term_names(self, column_indices: np.ndarray) -> list[str]:
        names = getattr(self, "feature_names_in_", None)
        return [f"x{j}" for j in column_indices] if names is None else list(names[column_indices])

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the coefficients. It needs `standard_errors`.

        Returns
        -------
        DataFrame
            Its rows and columns are those of `summary`, labeled by term, or by class and term for
            more than two classes. Those of a coefficient with no standard error are NaN.
        """
        check_is_fitted(self)
        count = self.n_features_in_
        return inference_tables.build_covariance_table(
            self._inference,
            self.classes_,
            self._get_term_names(np.arange(count)),
            np.arange(-bool(self.fit_intercept), count),
            (np.zeros(count), np.ones(count)),
        )

    def wald_tests(self) -> pd.DataFrame:
        """Test, for each column, that it has no effect on any class. It needs `standard_errors`.

        Returns
        -------
        DataFrame
            One row for each `column`, with the chi-squared `statistic`, its degrees of freedom `df`
            and its `p_value`.
        """
        check_is_fitted(self)
        indices = np.arange(self.n_features_in_)
        return inference_tables.build_wald_table(
            self._inference, self._get_dense_coef(), self._get_term_names(indices), indices[:, None]
        )

    def marginal_effects(
        self, X: Any, sample_weight: Any = None, offset: Any = None, confidence: float = 0.95
    ) -> pd.DataFrame:
        """Average the derivative of the probability by each column. It needs `standard_errors`.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
            The rows to average over. Dask input is averaged on the workers.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), optional
            Non-negative weights of the average, such as the rows' trials.
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.
        confidence : float, default=0.95
            The level of the confidence intervals.

        Returns
        -------
        DataFrame
            One row for each `column` and `class`; of two classes, only the second. It has the
            `effect`, and by the delta method `std_error`, `z`, `p_value`, `ci_low` and `ci_high`.
            `term` repeats `column` and `reference` is empty, as for the numbers of a `Model`.
        """
        check_is_fitted(self)
        covariance = require_covariance(self._inference, "marginal_effects")
        validate_confidence(confidence)
        X, predictor = validate_features(self, X, reset=False), self._build_predictor()
        labels = marginal_effects.build_placeholder_labels(X)
        inputs = collect_inputs(X, labels, sample_weight, offset)
        sums = marginal_effects.sum_matrix_effects(predictor, inputs, self.scheduler, self.n_jobs)
        names = self._get_term_names(np.arange(self.n_features_in_))
        effects = marginal_effects.average_matrix_effects(sums, predictor, covariance, names)
        return inference_tables.build_effect_table(self.classes_, effects, confidence)

    def report(
        self,
        path: str | os.PathLike[str],
        evaluation: Evaluation | None = None,
        rows: str | None = None,
        *,
        marginal_effects: pd.DataFrame | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a self-contained HTML report on the fit and an evaluation.

        Parameters
        ----------
        path : str or path-like
            The output file or URL.
        evaluation : Evaluation, optional
            A result of `evaluate`. Without it, the report has no scores.
        rows : str, optional
            A description of the evaluated rows, for a heading, such as "the 2026 customers".
        marginal_effects : DataFrame, optional
            A result of `marginal_effects`, to include. The estimator keeps no rows to average over.
        storage_options : dict, optional
            Options of the fsspec file system of a URL, such as credentials.
        """
        from dist_logreg.report import page  # matplotlib is slow to import

        check_is_fitted(self)
        if not isinstance(marginal_effects, pd.DataFrame | None):
            raise ValueError(
                "`marginal_effects` must be a result of the method marginal_effects, "
                f"not {type(marginal_effects).__name__}"
            )
        C, l1_ratio = self._penalty
        metadata = {"C": C, "l1_ratio": l1_ratio, "warnings": self._warnings}
        details = page.ReportDetails(
            self._get_options(), metadata, self._inference, marginal_effects, has_path=True
        )
        page.write_report(self, details, path, evaluation, rows, storage_options)
