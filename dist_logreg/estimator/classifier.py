"""`LogisticRegression`: scikit-learn's interface to the distributed trainer."""

from dataclasses import replace
from typing import Any, Self

from sklearn.callback import with_callbacks

from dist_logreg._utils.options import document_options, get_option_fields
from dist_logreg.estimator.base import LinearClassifier
from dist_logreg.estimator.inputs import route_metadata, validate_fit_inputs
from dist_logreg.fitting.config import build_fit_config
from dist_logreg.fitting.options import FitOptions, FitParameters


@document_options(get_option_fields(FitOptions))
class LogisticRegression(FitParameters, LinearClassifier):
    """Logistic regression, partitioned by row or by column over Dask workers or local threads.

    It minimizes scikit-learn's objective,
    C · Σ weight · loss + l1_ratio · ‖w‖₁ + (1 − l1_ratio) · ‖w‖² / 2.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    coef_ : ndarray of shape (n_outputs, n_features)
        `n_outputs` is 1 for two classes, and `n_classes` otherwise.
    intercept_ : ndarray of shape (n_outputs,)
    classes_ : ndarray of shape (n_classes,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if `X` has column names that are all strings.
    n_iter_ : ndarray of shape (1,)
    converged_ : bool
        False if the fit emitted a `ConvergenceWarning`, or if a callback ended it.
    solver_ : str
        The solver that ran.
    partition_ : tuple of (int, int)
        The numbers of row and column partitions.
    partition_reason_ : str or None
        Why `partition="auto"` chose `partition_`.
    history_ : DataFrame
        One row for each iteration: `iteration`, `objective` and `gradient_norm`, and the
        cumulative `seconds`, `rounds`, `bytes` and `coordinator_bytes`.
    setup_rounds_, setup_bytes_ : int
        The traffic outside the iterations, excluding the scattering of the data.
    deviance_, null_deviance_, aic_ : float or None
        None without `standard_errors`.
    robust_errors_ : bool or None
        Whether the standard errors are the sandwich estimator's. None without `standard_errors`.

    Examples
    --------
    >>> model = LogisticRegression(C=10).fit([[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1])
    >>> model.predict([[0.5], [2.5]])
    array([0, 1])
    """

    _defaults = vars(FitParameters())

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        *,
        trials: Any = None,
        cluster_by: Any = None,
        **params: Any,
    ) -> Self:
        """Fit the model. The rows of the inputs are paired by position.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        y : array-like or Dask collection of shape (n_samples,)
            The class labels.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), optional
            Non-negative row weights.
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.
        trials : float, array-like or Dask collection of shape (n_samples,), optional
            Each row's number of trials. `y` then counts the successes, or is their proportion.
        cluster_by : array-like or Dask collection of shape (n_samples,), optional
            Each row's cluster, for cluster-robust standard errors. It needs `C=inf`.
        **params
            With metadata routing enabled, passed to the callbacks that request them.

        Returns
        -------
        self
        """
        config = build_fit_config(self._get_options(), cluster_by is not None)
        if trials is not None:
            config.validate_trials()
        metadata = route_metadata(self, "fit", params, sample_weight=sample_weight)
        data = validate_fit_inputs(self, X, y, sample_weight, offset, trials, cluster_by)
        if self.warm_start and hasattr(self, "coef_"):
            data = replace(data, warm_start=self._build_predictor())
        return self._fit_data(data, config, X, y, metadata)
