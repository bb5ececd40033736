"""`TableClassifier`: `train` as a scikit-learn estimator."""

from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from dist_logreg._utils.options import document_options
from dist_logreg.tabular import classifier_inputs as inputs
from dist_logreg.tabular.options import TRAIN_OPTIONS
from dist_logreg.tabular.training import train

_DEFAULTS = {name: option.default for name, option in TRAIN_OPTIONS.items()}


class _TrainParameters:
    """Has only a dataclass's constructor, for the reason that `FitParameters` gives."""

    if TYPE_CHECKING:

        def __init__(self, **options: Any) -> None: ...

    else:
        __init__ = make_dataclass(
            "TableClassifier",
            [
                (name, item.type, field(default=item.default))
                for name, item in TRAIN_OPTIONS.items()
            ],
            kw_only=True,
        ).__init__
        __init__.__qualname__ = "TableClassifier"  # for the TypeError of an unknown keyword


@document_options(TRAIN_OPTIONS)
class TableClassifier(_TrainParameters, AutoRequestMixin, ClassifierMixin, BaseEstimator):
    """`train` as a scikit-learn estimator, for raw pandas and Polars frames.

    Each fit learns its own imputation, scaling, levels and knots, so a search leaks none of them
    from its held-out rows. The parameters are those of `train`. `label` only names `y`, and
    `trials` is refused, because `y` must hold classes.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    model_ : Model
        The fitted model, with the coefficients, `summary`, `report`, `save` and the exports.
    classes_ : ndarray of shape (n_classes,)
        The sorted values of `y`, which order the columns of `predict_proba`.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Defined only if `X` has column names that are all strings.
    n_iter_ : ndarray of shape (1,)

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"age": [21, 35, 48, 62], "plan": ["basic", "basic", "pro", "pro"]})
    >>> TableClassifier(C=10).fit(X, [0, 0, 1, 1]).predict(X)
    array([0, 0, 1, 1])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. The rows of the inputs are paired by position.

        Parameters
        ----------
        X : pandas or Polars frame, Arrow table, or array-like of shape (n_samples, n_features)
            The raw columns, including any that options such as `offset` and `group` name. The
            columns of an array are named x0, x1 and so on.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : float or array-like of shape (n_samples,), optional
            Non-negative row weights, in place of the option `weight`.

        Returns
        -------
        self
        """
        parameters = {name: getattr(self, name) for name in _DEFAULTS}
        table = inputs.convert_table(X)
        labels = inputs.Labels.from_values(y, len(table))
        data, options = inputs.build_training_input(
            table, labels, sample_weight, _remove_defaults(parameters)
        )
        model = train(data, **options)
        self._class_indices = labels.find_class_indices(model.classes_)
        self.model_, self.classes_, self.n_iter_ = model, labels.classes, model.n_iter_
        self._column_names = names = inputs.get_column_names(table)
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if inputs.has_text_names(X, table):
            self.feature_names_in_ = np.array(names, object)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each row, by the option `threshold` if it is set.

        Parameters
        ----------
        X : frame, Arrow table or array-like of shape (n_samples, n_features)
            Named columns are matched by name, and others by position.

        Returns
        -------
        ndarray of shape (n_samples,)
            Values of `classes_`.
        """
        predictions = self._call_model("predict", X)
        model_labels = self.model_.classes_[self._class_indices]
        # Both lists of labels are sorted, since `Labels` preserves the order.
        return self.classes_[model_labels.searchsorted(predictions)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the probability of each class, in the order of `classes_`.

        Parameters
        ----------
        X : frame, Arrow table or array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return self._call_model("predict_proba", X)[:, self._class_indices]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Compute the logarithm of `predict_proba`, which stays finite where that rounds to 0.

        Parameters
        ----------
        X : frame, Arrow table or array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        return self._call_model("predict_log_proba", X)[:, self._class_indices]

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits. With two classes, they are the log-odds of `classes_[1]`.

        Parameters
        ----------
        X : frame, Arrow table or array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) for two classes, or else (n_samples, n_classes)
        """
        logits = self._call_model("decision_function", X)
        if logits.ndim == 2:
            return logits[:, self._class_indices]
        return logits if self._class_indices[1] else -logits

    def _call_model(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = inputs.convert_table(X)
        if not (hasattr(self, "feature_names_in_") and inputs.has_text_names(X, table)):
            table = inputs.rename_columns(table, self._column_names)
        return getattr(self.model_, method)(table)

    if not TYPE_CHECKING:  # a type checker would accept every attribute name

        def __getattr__(self, name: str) -> Any:
            """Always raise `AttributeError`, which names `model_` if that has the attribute."""
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and name in dir(self.__dict__.get("model_")):
                message += f". Use `model_.{name}`"
            raise AttributeError(message)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the defaults, which `train` recognizes by an identity that pickling would lose."""
        return _remove_defaults(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_DEFAULTS | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) != "error"
        tags.input_tags.string = tags.input_tags.categorical = True
        return tags


def _remove_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """An explicit `C=1.0` is no default: it keeps `cv` and `features="auto"` from choosing one."""

    def is_default(value: Any, default: Any) -> bool:
        is_tuple = isinstance(default, tuple) and isinstance(value, tuple)  # `clone` rebuilds it
        return value is default or (is_tuple and value == default)

    return {
        name: value
        for name, value in values.items()
        if not (name in _DEFAULTS and is_default(value, _DEFAULTS[name]))
    }
