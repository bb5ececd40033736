"""Scores folds with a scikit-learn scorer or a callable, in the caller's process."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask import is_dask_collection
from sklearn.metrics import get_scorer, get_scorer_names

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.estimator.classifier import LogisticRegression
from dist_logreg.estimator.inputs import consumes_sample_weight
from dist_logreg.evaluation.scores import SCORES
from dist_logreg.model_selection.folds import Folds, gather_labels, gather_rows
from dist_logreg.optimize.problem import Problem


def resolve_scorer(scoring: Any) -> Any:
    """Return the scorer for `scoring`. None means accuracy, as in scikit-learn."""
    if isinstance(scoring, str) and scoring not in get_scorer_names():
        raise ValueError(
            f"`scoring` must be one of sklearn.metrics.get_scorer_names(), not {scoring!r}"
        )
    return get_scorer(scoring or "accuracy")


def validate_scorer_inputs(scoring: Any, X: Any, offset: Any, trials: Any) -> None:
    """A scorer calls `predict(X)` on rows in this process, and passes no offset or trials."""
    causes = {"`offset`": offset is not None, "`trials`": trials is not None}
    causes["a Dask collection as X"] = is_dask_collection(X)
    if cause := next(filter(causes.get, causes), None):
        names = ", ".join(map(repr, SCORES))
        raise ValueError(f"with {cause}, `scoring` must be one of {names}, not {scoring!r}")


@dataclass(frozen=True)
class FoldScorer:
    """The `SearchConfig.path_scorer` that calls `scorer` on each fold's test rows of `X`."""

    scorer: Any
    X: Any
    params: dict[str, Any]  # the metadata that was routed to `scorer`
    is_weighted: bool  # by `sample_weight` or `class_weight`

    def __call__(
        self, problem: Problem, folds: Folds, weights: DistributedValue, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return the scores of `coefficients`, which is `PathResult.coefficients`."""
        scorer, classes = _bind_labels(self.scorer, problem.classes)
        y, params = classes[gather_labels(problem)], dict(self.params)
        if self.is_weighted and consumes_sample_weight(self.scorer):
            params["sample_weight"] = gather_rows(weights)
        model = LogisticRegression(multi_class="ovr" if problem.is_one_vs_rest else "multinomial")
        model.classes_, model.n_features_in_ = classes, self.X.shape[1]
        scores = np.empty(coefficients.shape[:3])
        for fold in range(folds.fold_count):
            indices = folds.get_test_indices(fold)
            X_test, y_test = self.X[indices], y[indices]
            test_params = {name: _take_rows(v, indices, len(y)) for name, v in params.items()}
            for index in np.ndindex(scores.shape[1:]):
                theta = coefficients[fold, *index]
                model.coef_, model.intercept_ = theta[:, :-1], theta[:, -1]
                scores[fold, *index] = scorer(model, X_test, y_test, **test_params)
        return scores


def _bind_labels(scorer: Any, classes: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return `scorer` with every class as its `labels`, and the classes that it should see.

    Those are 0, 1, ... as in scikit-learn's folds, unless the scorer names labels itself.
    """
    keywords = getattr(scorer, "_kwargs", {})
    if keywords.get("pos_label") is None and keywords.get("labels") is None:
        classes = np.arange(len(classes))
    metric = getattr(scorer, "_score_func", None)
    if metric and "labels" in inspect.signature(metric).parameters:
        scorer = copy.copy(scorer)
        scorer._kwargs = {"labels": classes} | keywords
    return scorer, classes


def _take_rows(value: Any, indices: np.ndarray, row_count: int) -> Any:
    """Index `value` if it has one entry for each row; otherwise return it unchanged."""
    is_per_row = not isinstance(value, str) and np.shape(value)[:1] == (row_count,)
    return np.asarray(value)[indices] if is_per_row else value
