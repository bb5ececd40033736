"""Problems and references that share no code with the trainer."""

import os
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax
from sklearn import linear_model
from sklearn.multiclass import OneVsRestClassifier

ROOT = Path(__file__).resolve().parent.parent
LAYOUTS = ["row", "column", (2, 2)]


def _flatten_case(axes, values):
    """Return one value for each name in `axes`, whose keys may hold several names."""
    groups = (value if "," in names else [value] for names, value in zip(axes, values, strict=True))
    return [value for group in groups for value in group]


def parametrize_pairs(axes):
    """Parametrize a test with every pair of values of three `axes`, as a Latin square.

    `axes` maps argument names to lists of values. The last list must be the shortest.
    """
    first, second, third = axes.values()
    assert len(third) <= min(len(first), len(second))
    cases = [
        _flatten_case(axes, (first[i], second[j], third[(i + j) % len(third)]))
        for i, j in product(range(len(first)), range(len(second)))
    ]
    return pytest.mark.parametrize(",".join(axes), cases)


def parametrize_backends(axes):
    """Run a test on threads for the product of `axes`, and on the cluster for each single value.

    A round costs several times as much on the cluster, where the shards run the same code.
    """
    lists = list(axes.values())
    on_cluster = [
        [values[(i + axis * (i // len(values))) % len(values)] for axis, values in enumerate(lists)]
        for i in range(max(map(len, lists)))
    ]
    cases = [["threads", *_flatten_case(axes, values)] for values in product(*lists)]
    cases += [["cluster", *_flatten_case(axes, values)] for values in on_cluster]
    return pytest.mark.parametrize(",".join(["backend", *axes]), cases, indirect=["backend"])


def parametrize_layouts(*cluster_layouts):
    """Run a test on threads with each of `LAYOUTS`, and on the cluster with `cluster_layouts`."""
    cases = [*product(["threads"], LAYOUTS), *product(["cluster"], cluster_layouts)]
    return pytest.mark.parametrize(("backend", "partition"), cases, indirect=["backend"])


def get_public_data_path(name):
    path = Path(os.environ.get("DIST_LOGREG_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is absent; set DIST_LOGREG_DATA")
    return path


def make_binary_data(row_count=1000, intercept=0.5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 4))
    return X, (rng.random(row_count) < expit(X @ [1.5, -1, 0.5, 0] + intercept)).astype(int)


def make_problem(row_count=400, column_count=12, class_count=2, density=1.0, seed=0):
    """Return correlated columns of unequal scales and means, with labels from a softmax model."""
    rng = np.random.default_rng(seed)
    X = (
        rng.standard_normal((row_count, column_count))
        + rng.standard_normal((row_count, 1))
        + rng.random(column_count)
    )
    X *= rng.random((row_count, column_count)) < density
    logits = X @ rng.standard_normal((column_count, class_count))
    logits *= 2 / (logits.std() or 1)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    y[:class_count] = np.arange(class_count)
    return X * rng.uniform(0.3, 3, column_count), y


def whiten_columns(X):
    """Decorrelate and standardize the columns, so that first-order solvers need few iterations."""
    return np.linalg.qr(X - X.mean(axis=0))[0] * np.sqrt(len(X))


def fit_reference(X, y, sample_weight=None, multi_class="multinomial", C=1.0, **parameters):
    """Fit scikit-learn's estimator, by default with Newton's method at a tight tolerance."""
    model = linear_model.LogisticRegression(
        **{"alpha": 1 / C, "solver": "newton-cholesky", "tol": 1e-13, "max_iter": 500} | parameters
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if multi_class != "ovr":
            return model.fit(X, y, sample_weight)
        model = OneVsRestClassifier(model).fit(X, y)
    model.coef_ = np.vstack([estimator.coef_ for estimator in model.estimators_])
    model.intercept_ = np.hstack([estimator.intercept_ for estimator in model.estimators_])
    return model


def compute_objective(
    model, X, y, C=1.0, sample_weight=1.0, multi_class="multinomial", offset=0.0, l1_ratio=0.0
):
    logits = X @ model.coef_.T + model.intercept_ + offset
    is_true_class = np.asarray(y)[:, None] == model.classes_[-logits.shape[1] :]
    if logits.shape[1] == 1 or multi_class == "ovr":
        losses = np.logaddexp(0, np.where(is_true_class, -logits, logits)).sum(axis=1)
    else:
        losses = logsumexp(logits - logits[is_true_class][:, None], axis=1)
    loss = np.sum(sample_weight * losses)
    penalty = l1_ratio * np.abs(model.coef_).sum() + (1 - l1_ratio) * np.sum(model.coef_**2) / 2
    return loss if np.isinf(C) else C * loss + penalty


def assert_optimal(model, X, y, C, l1_ratio, multi_class="multinomial", atol=1e-6):
    """Assert the first-order optimality conditions, which need no reference fit."""
    logits = X @ model.coef_.T + model.intercept_
    is_softmax = logits.shape[1] > 1 and multi_class != "ovr"
    is_true_class = np.asarray(y)[:, None] == model.classes_[-logits.shape[1] :]
    residuals = C * ((softmax(logits, axis=1) if is_softmax else expit(logits)) - is_true_class)
    gradient = (X.T @ residuals).T + (1 - l1_ratio) * model.coef_
    is_zero = model.coef_ == 0
    np.testing.assert_allclose(residuals.sum(axis=0), 0, atol=atol)
    np.testing.assert_allclose((gradient + l1_ratio * np.sign(model.coef_))[~is_zero], 0, atol=atol)
    assert np.abs(gradient[is_zero]).max(initial=0) <= l1_ratio + atol


def compute_optimality_gap(model, optimum, X, y, **options):
    return (
        compute_objective(model, X, y, **options) / compute_objective(optimum, X, y, **options) - 1
    )


def assert_same_fit(model, other, atol=1e-6):
    np.testing.assert_allclose(model.coef_, other.coef_, rtol=0, atol=atol)
    np.testing.assert_allclose(model.intercept_, other.intercept_, rtol=0, atol=atol)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
