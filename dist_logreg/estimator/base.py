"""The scikit-learn protocol that both estimators share: fitted attributes and predictions."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from dask import is_dask_collection
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.estimator.callbacks import SklearnCallback
from dist_logreg.estimator.history import build_history_frame
from dist_logreg.estimator.inputs import collect_inputs, validate_column, validate_features
from dist_logreg.estimator.migration import migrate_state
from dist_logreg.estimator.summaries import SummaryMixin
from dist_logreg.evaluation import arrays
from dist_logreg.evaluation.inference import get_fit_statistics
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.evaluation.scored import make_reducer
from dist_logreg.fitting.config import FitConfig
from dist_logreg.fitting.data import ArrayData
from dist_logreg.fitting.fit import run_fit
from dist_logreg.fitting.prediction import LinearPredictor, count_correct, open_logits
from dist_logreg.fitting.result import FitResult


class LinearClassifier(
    SummaryMixin, CallbackSupportMixin, AutoRequestMixin, ClassifierMixin, BaseEstimator
):
    """The base class of the estimators. A subclass builds a `FitConfig` and calls `_fit_data`."""

    fit_intercept: bool
    multi_class: str
    scheduler: str | None
    n_jobs: int | None
    _has_proportions: bool | None = None
    _defaults: ClassVar[dict[str, Any]]

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """scikit-learn would inspect the signature of `__init__` in every `get_params`."""
        return super()._get_param_names()

    def _get_options(self) -> dict[str, Any]:
        """`get_params` alone would omit the parameters that a subclass's `__init__` hides."""
        return {name: getattr(self, name) for name in self._defaults} | self.get_params(deep=False)

    def _fit_data(self, data: ArrayData, config: FitConfig, X: Any, y: Any, metadata: Any) -> Self:
        """Run the fit and store its result. Callbacks receive `X`, `y` and `metadata` as passed."""
        has_callbacks = hasattr(self, "_skl_callbacks")
        callbacks = (
            [SklearnCallback(self, X, y, metadata, data.feature_names)] if has_callbacks else []
        )
        result = run_fit(data, config, callbacks)
        self.__dict__.pop("feature_names_in_", None)
        if data.feature_names is not None:
            self.feature_names_in_ = data.feature_names
        self._store_result(result)
        result.emit_warnings(stacklevel=4)
        for callback in callbacks:
            callback.end_fit()
        return self

    def _store_result(self, result: FitResult) -> None:
        self.classes_ = result.predictor.classes
        self.coef_: Any = result.predictor.coef
        self.intercept_ = result.predictor.intercept
        self.n_iter_ = np.array([len(result.history)], np.int32)
        self.n_features_in_ = self.coef_.shape[1]
        self.converged_, self.solver_ = result.converged, result.solver
        self.partition_, self.partition_reason_ = result.partition, result.partition_reason
        self.history_ = build_history_frame(result.history)
        setup_traffic = result.setup_traffic
        self.setup_rounds_, self.setup_bytes_ = setup_traffic.rounds, setup_traffic.bytes
        # Pickles store these two names. A plain tuple keeps a private class out of them.
        self._penalty, self._inference = tuple(result.penalty), result.inference
        self._active_bounds, self._warnings = result.active_bounds, result.list_warnings()
        self._has_proportions = result.has_proportions
        statistics = get_fit_statistics(result.inference)
        self.deviance_, self.null_deviance_, self.aic_, self.robust_errors_ = statistics

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(state, self._defaults))

    def sparsify(self) -> Self:
        """Store `coef_` as a CSR array, which makes the pickle of a sparse model smaller.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self.coef_ = scipy.sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self.coef_ = self._get_dense_coef()
        return self

    def _get_dense_coef(self) -> np.ndarray:
        return self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else np.asarray(self.coef_)

    def decision_function(self, X: Any, offset: Any = None) -> Any:
        """Compute the logits, X @ coef_.T + intercept_ + offset.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.

        Returns
        -------
        ndarray of shape (n_samples,) for two classes, or else (n_samples, n_classes)
            A lazy Dask array if `X` is a Dask collection.
        """
        return self._compute_predictions(X, offset, "decision_function")

    def predict(self, X: Any, offset: Any = None) -> Any:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.

        Returns
        -------
        ndarray of shape (n_samples,)
            Values of `classes_`. A lazy Dask array if `X` is a Dask collection.
        """
        return self._compute_predictions(X, offset, "predict")

    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Compute the probability of each class, in the order of `classes_`.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            A lazy Dask array if `X` is a Dask collection.
        """
        return self._compute_predictions(X, offset, "predict_proba")

    def predict_log_proba(self, X: Any, offset: Any = None) -> Any:
        """Compute the logarithm of `predict_proba`, which stays finite where that rounds to 0.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            A lazy Dask array if `X` is a Dask collection.
        """
        return self._compute_predictions(X, offset, "predict_log_proba")

    def _compute_predictions(self, X: Any, offset: Any, method: str) -> Any:
        check_is_fitted(self)
        X = validate_features(self, X, reset=False)
        offset = None if offset is None else validate_column(offset, "offset")
        return self._build_predictor().predict(X, method, offset)

    def _build_predictor(self) -> LinearPredictor:
        intercept, one_vs_rest = np.asarray(self.intercept_), self.multi_class == "ovr"
        return LinearPredictor(self.classes_, self._get_dense_coef(), intercept, one_vs_rest)

    @retry_on_worker_loss
    def score(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, trials: Any = None
    ) -> float:
        """Compute the weighted accuracy. Dask input is scored on the workers.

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

        Returns
        -------
        float
        """
        if trials is None and not any(map(is_dask_collection, (X, y, sample_weight, offset))):
            return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))
        with self._open_logits(X, y, sample_weight, offset, trials) as (logits, sample_arrays):
            correct_weight, total_weight = logits.coordinator.reduce_sum(
                count_correct, logits, sample_arrays, self.classes_
            ).get()
        return float(correct_weight / total_weight)

    @retry_on_worker_loss
    def evaluate(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, trials: Any = None
    ) -> Evaluation:
        """Compute all metrics and curves. Dask input is evaluated on the workers.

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

        Returns
        -------
        Evaluation
        """
        with self._open_logits(X, y, sample_weight, offset, trials) as (logits, sample_arrays):
            batches = logits.coordinator.apply(
                arrays.build_batches_from_logits,
                logits,
                sample_arrays,
                self.classes_,
                self.multi_class == "ovr",
            )
            return Evaluation(
                make_reducer(batches), self.classes_, 0.5 if len(self.classes_) == 2 else None
            )

    def _open_logits(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, trials: Any
    ) -> AbstractContextManager[tuple[DistributedValue, DistributedValue]]:
        check_is_fitted(self)
        if trials is not None and self.classes_.tolist() != [0, 1]:
            raise ValueError(f"`trials` needs the classes 0 and 1, not {self.classes_.tolist()}")
        inputs = collect_inputs(
            validate_features(self, X, reset=False), y, sample_weight, offset, trials
        )
        return open_logits(
            self._build_predictor(), inputs, self.scheduler, self.n_jobs, self._has_proportions
        )

    def to_sklearn(self) -> Any:
        """Convert the fit to an estimator that can be served without this package.

        Returns
        -------
        sklearn.linear_model.LogisticRegression or sklearn.multiclass.OneVsRestClassifier
            The second if `multi_class="ovr"` and there are more than two classes.
        """
        from dist_logreg.estimator.conversion import convert_to_sklearn

        check_is_fitted(self)
        return convert_to_sklearn(self, *self._penalty)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
