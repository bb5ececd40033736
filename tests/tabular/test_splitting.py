import dask.dataframe as dd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import accuracy_score, log_loss

from dist_logreg import LogisticRegressionCV, train
from dist_logreg._utils.sampling import select_ranks
from tests.table_support import assert_same_model, make_customers

FRAME = make_customers(town_count=40)


def train_model(frame=FRAME, **options):
    return train(frame, "left", tol=1e-10, **options)


def get_training_mask(frame, **options):
    """Identify the training rows by their terms: only levels in training rows get one."""
    terms = train_model(frame.assign(row=frame.index), categorical="row", **options).terms_
    return frame.index.isin([int(term[4:]) for term in terms if term.startswith("row=")])


@given(size=st.integers(1, 300), fraction=st.floats(0, 1), seed=st.integers(0, 2**31))
def test_select_ranks_selects_the_exact_count(size, fraction, seed):
    count = round(fraction * size)
    assert (
        select_ranks(np.arange(size), np.full(size, size), np.full(size, count), seed).sum()
        == count
    )


def test_test_rows_are_stratified_and_excluded_from_statistics():
    frame = FRAME.sort_values("left")
    is_training, model = get_training_mask(frame, test_size=0.3), train_model(frame, test_size=0.3)
    test = frame[~is_training]
    assert test.left.value_counts().equals((0.3 * frame.left.value_counts()).round().astype(int))
    assert_same_model(model, train_model(frame[is_training]))
    expected = {
        "accuracy": accuracy_score(test.left, model.predict(test)),
        "log_loss": log_loss(test.left, model.predict_proba(test)),
    }
    assert {name: model.test_scores_[name] for name in expected} == pytest.approx(expected)
    assert (get_training_mask(frame, test_size=0.3, random_state=1) != is_training).mean() > 0.3


@pytest.mark.parametrize("group", [None, "town"])
def test_the_split_does_not_depend_on_the_partitioning(working_directory, request, group):
    options = {
        "test_size": 0.25,
        "cv": 2,
        "C": [0.01, 0.03],
        "group": group,
        "categorical": "town",
        "random_state": 5,
    }
    expected = train_model(**options)
    request.getfixturevalue("client"), request.getfixturevalue("small_batches")
    FRAME.to_parquet("data.parquet", row_group_size=70)
    for data, partition in (
        ("data.parquet", "column"),
        (dd.from_pandas(FRAME, npartitions=5), "row"),
    ):
        assert_same_model(model := train_model(data, partition=partition, **options), expected)
        assert_allclose(model.scores_, expected.scores_, atol=1e-8)
        assert model.test_scores_ == pytest.approx(expected.test_scores_)


def test_group_is_not_split_between_training_and_test():
    is_training = get_training_mask(FRAME, test_size=0.3, group="town")
    assert not set(FRAME.town[is_training]) & set(FRAME.town[~is_training])
    assert is_training.mean() == pytest.approx(0.7, abs=0.05)


def test_group_is_not_split_between_folds():
    # The label depends only on the group, so only leakage between folds can predict it.
    frame = FRAME[["town"]].assign(left=FRAME.town.str[1:].astype(int) % 2, copy=FRAME.town)
    assert train_model(frame, cv=4, C=100, scoring="accuracy").scores_.mean() > 0.95
    assert train_model(frame, cv=4, C=100, scoring="accuracy", group="town").scores_.mean() < 0.6


def test_cv_matches_logistic_regression_cv():
    frame = FRAME[["age", "member", "left"]]
    model = train_model(frame, cv=4, scale="none", l1_ratio=[0, 1])
    expected = LogisticRegressionCV(cv=4, l1_ratios=[0, 1], tol=1e-10).fit(
        frame[["age", "member"]], frame.left
    )
    assert_allclose(model.scores_, expected.scores_, atol=1e-8)
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
