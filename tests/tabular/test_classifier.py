import inspect
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from dist_logreg import LogisticRegression, LogisticRegressionCV, TableClassifier, train
from tests.support import ROOT
from tests.table_support import fit_reference_pipeline, make_customers

CUSTOMERS = make_customers()
X, y = CUSTOMERS.drop(columns="left"), CUSTOMERS.left


def test_parameters_are_those_of_train():
    parameters = dict(inspect.signature(train).parameters)
    del parameters["data"]
    expected = {name: parameter.default for name, parameter in parameters.items()}
    assert TableClassifier().get_params() == expected


def test_estimator_checks_pass():
    failures = {"check_sample_weight_equivalence_on_dense_data": "it sets `cv` to a splitter"}
    check_estimator(TableClassifier(), expected_failed_checks=failures, on_skip=None)


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
def test_weighted_fit_equals_train(convert_frame):
    shuffled = CUSTOMERS.sample(frac=1, random_state=0)
    weights, frame = np.arange(len(y)) % 3, convert_frame(shuffled[X.columns])
    model = TableClassifier(C=0.1, drop=-1).fit(frame, shuffled.left, pd.Series(weights))
    expected = train(shuffled.assign(w=weights), "left", weight="w", C=0.1, drop="town")
    assert_allclose(model.predict_proba(frame), expected.predict_proba(shuffled), atol=1e-12)
    assert list(frame.columns) == model.feature_names_in_.tolist() == list(X)


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
def test_works_in_scikit_learn_tools(convert_frame):
    frame = convert_frame(X)
    grid = {"formula": ["~ member", "left ~ 0 + . + bs(age)"]}
    search = GridSearchCV(TableClassifier(), grid, cv=2, scoring="roc_auc", error_score="raise")
    assert search.fit(frame, y).best_index_ == 1
    importances = permutation_importance(search.best_estimator_, frame, y, n_repeats=1)
    assert importances.importances_mean.shape == (5,)
    calibrated = CalibratedClassifierCV(TableClassifier(), cv=2)
    assert calibrated.fit(frame, y, sample_weight=np.ones(len(y))).score(frame, y) > 0.65
    assert cross_val_score(TableClassifier(), frame, y, cv=2).min() > 0.6


def test_probabilities_match_a_scikit_learn_pipeline():
    model = TableClassifier(tol=1e-6).fit(X, y)
    expected = fit_reference_pipeline(CUSTOMERS).predict_proba(CUSTOMERS)
    assert_allclose(model.predict_proba(CUSTOMERS.iloc[:, ::-1]), expected, atol=1e-6)
    assert_array_equal(model.predict(X.to_numpy()), model.predict(X))
    pipeline = make_pipeline(StandardScaler(), TableClassifier(formula="~ bs(x0)"))
    expected = train(CUSTOMERS, formula="left ~ bs(age)").predict_proba(X)
    assert_allclose(pipeline.fit(X[["age"]], y).predict_proba(X[["age"]]), expected, atol=1e-6)


_TEXTS = st.sampled_from(["a", "B", "b", "b.", "NA", "", " a", "1", "1.0", "01", "True", "10", "2"])


@settings(max_examples=20)
@given(
    st.one_of(
        st.lists(values, min_size=2, max_size=3, unique=True)
        for values in (_TEXTS, st.text(max_size=2), st.integers(-(2**63), 2**63 - 1), st.booleans())
    ),
    st.booleans(),
)
def test_labels_keep_their_type_and_order(classes, has_positive):
    dtype, codes = object if isinstance(classes[0], str) else None, np.arange(30) % len(classes)
    labels, frame = np.array(classes, dtype)[codes], pd.DataFrame({"code": codes})
    positive = classes[0] if has_positive and len(classes) == 2 else None
    model = TableClassifier(categorical="code", positive=positive, class_weight={classes[0]: 2})
    predictions = model.fit(frame, labels).predict(frame)
    assert_array_equal(predictions, labels, strict=True)
    assert_array_equal(model.classes_, np.unique(labels), strict=True)
    probabilities = model.predict_proba(frame)
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], labels)
    if len(classes) == 2:
        assert_allclose(model.decision_function(frame), logit(probabilities[:, 1]))


def test_second_sorted_class_is_positive():
    labels = np.where(y == "yes", "left", "Stayed")
    model = TableClassifier(monotone={"age": "increasing"}).fit(X, labels)
    assert model.model_.classes_.tolist() == model.classes_.tolist() == ["Stayed", "left"]


def test_named_label_is_no_feature():
    model = TableClassifier(formula="LEFT ~ .").fit(CUSTOMERS, y)
    assert_array_equal(model.predict_proba(X), TableClassifier().fit(X, y).predict_proba(X))


def test_update_equals_that_of_train():
    prior = train(CUSTOMERS[:200], "left")
    model = TableClassifier(prior=prior).fit(X[200:], y[200:].to_numpy())
    assert_array_equal(model.model_.coef_, train(CUSTOMERS[200:], prior=prior).coef_)


def test_copies_tell_defaults_from_explicit_values():
    for options, count in ({"Cs": 3}, 3), ({"C": 1.0}, 1):
        model = pickle.loads(pickle.dumps(clone(TableClassifier(cv=2, **options))))
        assert len(clone(model).fit(X, y).model_.Cs_) == count
    restored = pickle.loads(pickle.dumps(model.fit(X, y)))
    assert_array_equal(restored.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (X, y[1:]), "X has 400 rows, but y has 399"),
        ({}, (X, y.mask(y.index == 3)), "y has a missing value (None or NaN) in row 3"),
        ({}, ("a.csv", y), "needs X in memory, not a str"),
        ({}, (X, y, [1, 2]), "sample_weight has shape (2,)"),
        ({"weight": "age"}, (X, y, 1), "`weight='age'` and sample_weight are mutually exclusive"),
        ({"trials": "age"}, (X, y), "`trials='age'` needs counts"),
    ],
)
def test_invalid_input_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TableClassifier(**options).fit(*arguments)


def test_model_score_is_the_accuracy():
    model = train(CUSTOMERS, "left")
    is_correct = model.predict(X) == y
    assert model.score(CUSTOMERS) == model.score(X, y) == pytest.approx(is_correct.mean())
    expected = pytest.approx(np.average(is_correct, weights=X.age))
    assert model.score(X, y, X.age) == expected
    assert model.score(CUSTOMERS, weight="age") == expected


@pytest.mark.parametrize(
    "model", [TableClassifier(), LogisticRegression(), LogisticRegressionCV(Cs=2, cv=2)]
)
def test_documented_mlflow_call_saves_and_loads(model, working_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # Inferring the requirements would load the model in another process.
    monkeypatch.setattr("mlflow.models.infer_pip_requirements", lambda *_, fallback: fallback)
    features = X if isinstance(model, TableClassifier) else X[["age", "member"]]
    page = (ROOT / "docs" / "scikit-learn.md").read_text("utf-8")
    namespace = {"best": clone(model).fit(features, y)}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], namespace)
    expected = namespace["best"].predict_proba(features)
    assert_array_equal(namespace["restored"].predict_proba(features), expected)


def test_attribute_error_names_the_attribute_of_the_model():
    classifier = TableClassifier().fit(X, y)
    for name in "summary", "coef_":
        with pytest.raises(AttributeError, match=rf"Use `model_\.{name}`$"):
            getattr(classifier, name)
    with pytest.raises(AttributeError, match=r"no attribute 'transform'$"):
        classifier.transform(X)
