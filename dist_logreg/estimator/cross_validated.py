"""`LogisticRegressionCV`: chooses the penalty by cross-validation, then refits on all rows."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from sklearn.callback import with_callbacks
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping
from sklearn.utils.validation import check_is_fitted

from dist_logreg._utils.options import document_options, get_option_fields
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.estimator.base import LinearClassifier
from dist_logreg.estimator.inputs import route_metadata, validate_fit_inputs
from dist_logreg.estimator.scorers import FoldScorer, resolve_scorer, validate_scorer_inputs
from dist_logreg.evaluation.arrays import build_batches_from_logits
from dist_logreg.evaluation.scores import get_score, is_worker_score
from dist_logreg.fitting.config import SearchConfig, build_search_config
from dist_logreg.fitting.options import SearchOptions, SearchParameters
from dist_logreg.fitting.result import FitResult
from dist_logreg.fitting.search import CachedSplitter, find_best_by_fold, find_best_penalty
from dist_logreg.fitting.strength import get_fitted_alphas, invert_strength, is_default_count
from dist_logreg.report.coefficient_table import build_path_table, extract_leading_path


@document_options(get_option_fields(SearchOptions))
class LogisticRegressionCV(SearchParameters, LinearClassifier):
    """`LogisticRegression` with `C` and `l1_ratio` chosen by cross-validation.

    The data is scattered once for all folds and penalties. Besides the attributes below, it has
    those of `LogisticRegression`, which describe the refit.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    C_, alpha_, l1_ratio_ : float
        The penalty with the best mean score. With `refit=False`, the mean of each fold's best.
    Cs_, alphas_ : ndarray of shape (n_Cs,)
        The strengths that were tried.
    l1_ratios_ : ndarray of shape (n_l1_ratios,)
    scores_, n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, n_outputs, n_features + 1)
        The last column is the intercept. It is absent if `fit_intercept=False`.
    converged_ : bool
        False if any fit, of a fold or of all rows, did not converge.
    """

    _defaults = vars(SearchParameters())
    # The splitter and the scorer request these, so a meta-estimator passes them when they do.
    __metadata_request__fit: ClassVar = {"groups": False}
    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        *,
        trials: Any = None,
        **params: Any,
    ) -> Self:
        """Choose the penalty and fit the model. The rows of the inputs are paired by position.

        Parameters
        ----------
        X : array-like, sparse matrix or Dask collection of shape (n_samples, n_features)
        y : array-like or Dask collection of shape (n_samples,)
            The class labels.
        sample_weight : float, array-like or Dask collection of shape (n_samples,), optional
            Non-negative row weights.
        offset : array-like of shape (n_samples,) or (n_samples, n_classes), optional
            Added to the logits. It has one dimension for two classes.
        groups : array-like of shape (n_samples,), optional
            The groups for a splitter such as `GroupKFold`.
        trials : float, array-like or Dask collection of shape (n_samples,), optional
            Each row's number of trials. `y` then counts the successes, or is their proportion.
        **params
            With metadata routing enabled, passed to the splitter, the scorer and the callbacks.

        Returns
        -------
        self
        """
        config = build_search_config(self._get_options())
        if trials is not None:
            config.validate_trials()
        metadata = route_metadata(self, "fit", params, sample_weight=sample_weight, groups=groups)
        search = cast(SearchConfig, config.penalty)
        split_params = metadata["splitter"]["split"] if hasattr(search.cv, "split") else {}
        score_params = metadata["scorer"]["score"]
        if groups is not None and "groups" not in {*split_params, *score_params}:
            raise ValueError("`groups` needs a splitter that uses it, such as `cv=GroupKFold()`")
        data = validate_fit_inputs(self, X, y, sample_weight, offset, trials)
        search = replace(search, path_scorer=self._build_fold_scorer(data.inputs, score_params))
        if not isinstance(search.cv, Integral):
            search = replace(search, cv=CachedSplitter(search.cv, data.inputs["X"], split_params))
        return self._fit_data(data, replace(config, penalty=search), X, y, metadata)

    def _build_fold_scorer(
        self, inputs: dict[str, Any], score_params: dict[str, Any]
    ) -> FoldScorer | None:
        """Return None if the workers compute the scores."""
        if is_worker_score(self.scoring or "accuracy"):
            return None
        scorer = resolve_scorer(self.scoring)
        validate_scorer_inputs(
            self.scoring, inputs["X"], inputs.get("offset"), inputs.get("trials")
        )
        is_weighted = "sample_weight" in inputs or bool(self.class_weight)
        return FoldScorer(scorer, inputs["X"], score_params, is_weighted)

    def _store_result(self, result: FitResult) -> None:
        super()._store_result(result)
        assert result.search
        path, (self.C_, self.l1_ratio_) = result.search.path, result.penalty
        self.Cs_, self.l1_ratios_ = result.search.Cs, np.array(result.search.l1_ratios)
        self.scores_, self.n_iter_ = path.scores, path.iteration_counts
        self.coefs_paths_ = path.coefficients if self.fit_intercept else path.coefficients[..., :-1]
        if not self.refit:
            self._penalty = self.C_, self.l1_ratio_ = self._average_best_penalties()
        self.alpha_, self.alphas_ = get_fitted_alphas(self.C_, self.Cs_, self._get_options())

    def _average_best_penalties(self) -> tuple[float, float]:
        """Return the means of each fold's best C and l1_ratio, which `refit=False` reports."""
        ratio_indices, C_indices = find_best_by_fold(self.scores_)
        Cs = self.Cs_[C_indices]
        # scikit-learn averages the strengths in the spelling that the caller used.
        C = invert_strength(invert_strength(Cs).mean()) if is_default_count(self.Cs) else Cs.mean()
        return float(C), float(self.l1_ratios_[ratio_indices].mean())

    @retry_on_worker_loss
    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        *,
        trials: Any = None,
        **params: Any,
    ) -> float:
        """Compute the metric that `scoring` names.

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
        **params
            With metadata routing enabled, passed to the scorer.

        Returns
        -------
        float
            Higher is better.
        """
        metadata = route_metadata(self, "score", params, sample_weight=sample_weight)
        check_is_fitted(self)
        scoring = self.scoring or "accuracy"
        if scoring == "accuracy":
            return super().score(X, y, sample_weight, offset, trials=trials)
        if not is_worker_score(scoring):
            validate_scorer_inputs(scoring, X, offset, trials)
            return resolve_scorer(scoring)(self, X, y, **metadata["scorer"]["score"])
        classes, one_vs_rest = self.classes_, self.multi_class == "ovr"
        score = get_score(str(scoring), len(classes), is_for_folds=False)
        with self._open_logits(X, y, sample_weight, offset, trials) as (logits, sample_arrays):
            # scikit-learn's scorers take the label 1 as positive, even if it is the first class.
            if len(classes) == 2 and classes[0] == 1:
                classes, logits = classes[::-1], logits.coordinator.apply(np.negative, logits)
            batches = logits.coordinator.apply(
                build_batches_from_logits,
                logits,
                sample_arrays,
                classes,
                one_vs_rest,
                score.predict,
            )
            return score.compute_value(batches, len(classes))

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how metadata reaches the splitter, the scorer and the callbacks.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
        """
        to_splitter = MethodMapping().add(caller="fit", callee="split")
        to_scorer = MethodMapping().add(caller="fit", callee="score")
        to_scorer.add(caller="score", callee="score")
        router = super().get_metadata_routing().add(splitter=self.cv, method_mapping=to_splitter)
        return router.add(scorer=resolve_scorer(self.scoring), method_mapping=to_scorer)

    def leading_path(self) -> pd.DataFrame:
        """Tabulate the ten largest coefficients along `Cs_`, at the best `l1_ratio`.

        Returns
        -------
        DataFrame
            Means over the folds, with a row for each C and a column for each (class, term).
        """
        check_is_fitted(self)
        best_indices = find_best_penalty(self.scores_.sum(axis=0))
        path = extract_leading_path(self.coefs_paths_[..., : self.n_features_in_], *best_indices)
        return build_path_table(self, self._get_term_names, path)
