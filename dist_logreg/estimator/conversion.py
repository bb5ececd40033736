"""Converts a fitted estimator to scikit-learn's own, which predicts without this package."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer

from dist_logreg.fitting.strength import get_fitted_alphas

_SHARED_PARAMETERS = "fit_intercept", "class_weight", "max_iter"


def convert_to_sklearn(
    model: Any, C: float, l1_ratio: float
) -> LogisticRegression | OneVsRestClassifier:
    alpha, _ = get_fitted_alphas(C, getattr(model, "Cs_", None), vars(model))
    parameters: dict[str, Any] = {"alpha": alpha, "l1_ratio": l1_ratio}
    parameters |= {name: getattr(model, name) for name in _SHARED_PARAMETERS}

    def copy_feature_attributes(estimator: Any) -> Any:
        for name in "n_features_in_", "feature_names_in_":
            if hasattr(model, name):
                setattr(estimator, name, getattr(model, name))
        return estimator

    def build_estimator(classes: np.ndarray, output_slice: slice) -> LogisticRegression:
        estimator = copy_feature_attributes(LogisticRegression(**parameters))
        estimator.classes_ = classes.copy()
        estimator.n_iter_ = np.array([len(model.history_)], np.int32)
        estimator.coef_ = model.coef_[output_slice].copy()
        estimator.intercept_ = model.intercept_[output_slice].copy()
        return estimator

    if model.multi_class != "ovr" or len(model.classes_) == 2:
        return build_estimator(model.classes_, slice(None))
    if isinstance(model.class_weight, dict):
        # Each binary estimator sees the labels 0 and 1, to which the keys do not refer.
        parameters["class_weight"] = None
    one_vs_rest = copy_feature_attributes(OneVsRestClassifier(LogisticRegression(**parameters)))
    one_vs_rest.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(model.classes_)
    one_vs_rest.classes_ = one_vs_rest.label_binarizer_.classes_
    one_vs_rest.estimators_ = [
        build_estimator(np.arange(2), slice(k, k + 1)) for k in range(len(model.classes_))
    ]
    return one_vs_rest
