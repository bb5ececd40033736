"""Tables that are encoded as codes, against scikit-learn on their one-hot encoding."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import train
from dist_logreg.distributed import partitioning
from dist_logreg.optimize.solvers.registry import SOLVERS
from dist_logreg.tabular.encoding.features.category import CategoryFeature
from dist_logreg.tabular.encoding.schema import TableSchema
from tests.support import compute_objective, fit_reference

CATEGORIES = ["flag", "plan", "town"]


def make_table(class_count=2, level_counts=(2, 9, 280), row_count=900):
    """Return a frame with pandas categoricals, and its encoding with named terms."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.standard_normal(row_count)})
    logits = np.outer(frame.x, rng.standard_normal(class_count))
    for name, count in zip(CATEGORIES, level_counts, strict=True):
        codes = rng.permutation(row_count) % count
        frame[name] = pd.Categorical.from_codes(codes, [f"v{index:03}" for index in range(count)])
        logits += rng.standard_normal((count, class_count))[codes] / 2
    frame.loc[::10, "x"] = np.nan
    frame["y"] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    numbers = {"x": frame.x.fillna(frame.x.mean()), "x=(missing)": frame.x.isna()}
    indicators = pd.get_dummies(frame[CATEGORIES], prefix_sep="=")
    return frame, pd.concat([pd.DataFrame(numbers), indicators], axis=1).astype(float)


def train_coded(frame, **options):
    model = train(frame, "y", **{"scale": "none", "tol": 1e-8} | options)
    assert not model.state.predictor.schema.is_dense
    return model


def assert_matches_reference(model, frame, X, **parameters):
    reference = fit_reference(X[list(model.terms_)].to_numpy(), frame.y, **parameters)
    assert sorted(model.terms_) == sorted(X.columns)
    expected = reference.predict_proba(X[list(model.terms_)].to_numpy())
    assert_allclose(model.predict_proba(frame), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("partition", "class_count", "is_on_disk"),
    [("row", 2, True), ("row", 3, False), ("column", 3, False), ((2, 2), 2, True)],
)
@pytest.mark.usefixtures("client")
def test_fit_on_the_cluster(monkeypatch, partition, class_count, is_on_disk):
    if is_on_disk:
        monkeypatch.setattr(partitioning, "_ALWAYS_IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(partitioning, "_MAX_MEMORY_FRACTION", 1e-12)
    frame, X = make_table(class_count)
    assert_matches_reference(train_coded(frame, partition=partition, C=0.01), frame, X, C=0.01)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(solver):
    frame, X = make_table(level_counts=(2, 9, 60), row_count=300)
    model = train_coded(frame, solver=solver, C=0.02, max_iter=5000)
    assert_matches_reference(model, frame, X, C=0.02)


@pytest.mark.parametrize(
    ("solver", "l1_ratio", "partition"),
    [("auto", 1, "row"), ("auto", 0.5, (2, 2)), ("liblinear", 1, "row"), ("saga", 0.5, "row")],
)
def test_sparse_penalties(solver, l1_ratio, partition):
    frame, X = make_table(row_count=600)
    options = {"C": 0.8, "l1_ratio": l1_ratio, "max_iter": 10_000}
    model = train_coded(frame, solver=solver, partition=partition, tol=1e-4, **options)
    X = X[list(model.terms_)].to_numpy()
    reference = fit_reference(X, frame.y, solver="saga", tol=1e-7, random_state=0, **options)
    actual, expected = (
        compute_objective(fit, X, frame.y, C=0.8, l1_ratio=l1_ratio) for fit in (model, reference)
    )
    assert actual == pytest.approx(expected, rel=1e-7)


def test_one_vs_rest():
    frame, X = make_table(class_count=3)
    assert_matches_reference(train_coded(frame, multi_class="ovr"), frame, X, multi_class="ovr")


@pytest.mark.parametrize(
    ("options", "partition"),
    [
        ({"cv": 3}, "row"),
        ({"resample": "under"}, (2, 2)),
        ({"C": np.inf, "standard_errors": "robust"}, (2, 2)),
    ],
    ids=["cv", "resample", "standard_errors"],
)
def test_result_equals_that_of_dense_storage(monkeypatch, options, partition):
    frame, _ = make_table(level_counts=(2, 9, 30))
    options = options | {"partition": partition, "random_state": 0}
    model = train_coded(frame, **options)
    monkeypatch.setattr(TableSchema, "is_dense", True)
    expected = train(frame, "y", scale="none", tol=1e-8, **options)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    if "standard_errors" in options:
        pd.testing.assert_frame_equal(model.summary(), expected.summary(), atol=1e-6)


def test_indicators_that_are_scaled_by_a_constant(monkeypatch):
    encode_batch = CategoryFeature.encode_batch

    def encode_scaled(*arguments):
        return [replace(group, values=0.25) for group in encode_batch(*arguments)]

    monkeypatch.setattr(CategoryFeature, "encode_batch", encode_scaled)
    monkeypatch.setattr(CategoryFeature, "one_hot_value", 0.25)
    frame, X = make_table()
    X.iloc[:, 2:] *= 0.25
    assert_matches_reference(train_coded(frame, solver="lbfgs"), frame, X)
