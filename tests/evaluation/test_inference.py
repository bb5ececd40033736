"""Standard errors, deviance and AIC, against statsmodels and published results."""

import json
import pickle
from dataclasses import fields

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression, load, train
from dist_logreg.evaluation.inference import Inference
from dist_logreg.optimize.preconditioners import row_sums
from tests.support import (
    LAYOUTS,
    ROOT,
    get_public_data_path,
    make_binary_data,
    make_problem,
    parametrize_backends,
)
from tests.table_support import make_customers


def fit_unpenalized(X, y, weights=None, offset=None, **parameters):
    parameters = {"C": np.inf, "standard_errors": True} | parameters
    return LogisticRegression(**parameters).fit(X, y, weights, offset)


def fit_statsmodels_glm(X, y, cov_type="nonrobust", **options):
    return sm.GLM(y, X, sm.families.Binomial(), **options).fit(tol=1e-13, cov_type=cov_type)


def assert_matches_statsmodels(table, expected):
    def flatten_by_column(values):
        return np.ravel(values, "F")

    assert_allclose(table.coef, flatten_by_column(expected.params), rtol=1e-6, atol=1e-8)
    assert_allclose(table.std_error, flatten_by_column(expected.bse), rtol=1e-4)
    assert_allclose(table.p_value, flatten_by_column(expected.pvalues), atol=1e-5)
    assert_allclose(
        table[["ci_low", "ci_high"]], np.reshape(expected.conf_int(), (-1, 2)), atol=1e-4
    )


@parametrize_backends(
    {
        "partition": LAYOUTS,
        "class_count": [2, 3],
        "kind,cov_type": [(True, "nonrobust"), ("robust", "HC0")],
    }
)
def test_standard_errors_match_statsmodels(backend, partition, class_count, kind, cov_type):
    X, y = make_problem(column_count=5, class_count=class_count)
    model = fit_unpenalized(X, y, partition=partition, standard_errors=kind)
    expected = (sm.MNLogit if class_count > 2 else sm.Logit)(y, sm.add_constant(X))
    expected = expected.fit(disp=False, tol=1e-13, cov_type=cov_type)
    assert_matches_statsmodels(model.summary(), expected)
    assert_allclose(
        [model.deviance_, model.null_deviance_], [-2 * expected.llf, -2 * expected.llnull]
    )
    assert model.aic_ == pytest.approx(expected.aic)
    assert model.summary()["class"].unique().tolist() == list(range(1, class_count))


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda X: da.from_array(X, (70, 1))])
def test_column_partitions_are_joined_in_row_batches(monkeypatch, convert):
    monkeypatch.setattr(row_sums, "_JOINED_BATCH_SIZE", 200)
    X, y = make_problem(column_count=6, density=0.5)
    assert_matches_statsmodels(
        fit_unpenalized(convert(X), y, partition=(2, 2)).summary(),
        fit_statsmodels_glm(sm.add_constant(X), y),
    )


@pytest.mark.parametrize("kind", [True, "robust"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_weights_are_frequencies(kind, class_count):
    X, y = make_problem(column_count=4, class_count=class_count)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = fit_unpenalized(X, y, counts, standard_errors=kind)
    repeated = fit_unpenalized(X.repeat(counts, axis=0), y.repeat(counts), standard_errors=kind)
    pd.testing.assert_frame_equal(weighted.summary(), repeated.summary(), rtol=1e-4)
    assert weighted.aic_ == pytest.approx(repeated.aic_)


@pytest.mark.parametrize("options", [{"class_weight": {0: 1, 1: 3}}, {"resample": "over"}])
def test_class_weights_and_resampling_force_robust_errors(options):
    X, y = make_binary_data(intercept=-1.5)
    row_indices = np.concatenate([np.flatnonzero(y)[:200], np.flatnonzero(y == 0)[:600]])
    X, y = X[row_indices], y[row_indices]
    model = fit_unpenalized(X, y, **options)
    expected = fit_statsmodels_glm(sm.add_constant(X), y, "HC0", var_weights=1 + 2 * y)
    assert model.robust_errors_
    assert_allclose(model.summary().std_error, expected.bse, rtol=1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_fit_with_offset_matches_statsmodels(fit_intercept):
    (X, y), offset = make_binary_data(), np.linspace(-2, 1, 1000)
    model = fit_unpenalized(X, y, offset=offset, fit_intercept=fit_intercept)
    expected = fit_statsmodels_glm(sm.add_constant(X) if fit_intercept else X, y, offset=offset)
    assert_matches_statsmodels(model.summary(), expected)
    assert model.aic_ == pytest.approx(expected.aic)
    if fit_intercept:
        assert model.null_deviance_ == pytest.approx(expected.null_deviance)


@pytest.mark.parametrize("options", [{"tol": 0.5}, {"solver": "saga"}, {"partition": "column"}])
def test_z_values_are_invariant_to_scales_and_solvers(options):
    X, y = make_binary_data()
    z = fit_unpenalized(X * [1e-6, 1e4, 1e6, 1] + [0, 0, 1.7e9, 0], y, **options).summary().z
    assert_allclose(z[1:], fit_statsmodels_glm(sm.add_constant(X), y).tvalues[1:], atol=1e-3)


@pytest.mark.parametrize("partition", ["row", "column"])
def test_collinearity_warning_names_the_columns(partition):
    X, y = make_binary_data()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(total=lambda f: f.a + 2 * f.b)
    with pytest.warns(UserWarning, match="Collinearity.*columns 'a', 'b', 'total', which"):
        model = fit_unpenalized(frame, y, partition=partition)
    standard_errors, expected = (
        model.summary().std_error,
        fit_statsmodels_glm(sm.add_constant(X), y),
    )
    assert standard_errors.isna().tolist() == [False, True, True, False, False, True]
    assert_allclose(standard_errors.dropna(), expected.bse[[0, 3, 4]], rtol=1e-4)
    assert model.aic_ == pytest.approx(expected.aic)
    with pytest.warns(UserWarning, match="column 4 and the intercept"):
        fit_unpenalized(np.column_stack([X, np.full(len(y), 3.0)]), y, partition=partition)


@pytest.mark.parametrize("kind", [True, "robust"])
def test_separating_column_is_reported_and_has_no_standard_error(kind):
    X, y = make_binary_data()
    flag = y * (np.arange(len(y)) < 40)
    with pytest.warns(ConvergenceWarning, match="Separation: column 4"):
        standard_errors = (
            fit_unpenalized(np.column_stack([X, flag]), y, standard_errors=kind).summary().std_error
        )
    expected = fit_statsmodels_glm(
        sm.add_constant(X[flag == 0]), y[flag == 0], "nonrobust" if kind is True else "HC0"
    )
    assert_allclose(standard_errors, [*expected.bse, np.nan], rtol=1e-3)


def test_unconverged_fit_has_no_standard_errors():
    with pytest.warns(ConvergenceWarning):
        assert fit_unpenalized(*make_binary_data(), max_iter=1).summary().std_error.isna().all()


@pytest.mark.parametrize(
    ("options", "column_count", "message"),
    [
        ({"C": 1}, 3, "needs `C=inf`"),
        ({"multi_class": "ovr"}, 3, "ovr"),
        ({}, 4000, "limit is 8,000"),
    ],
)
def test_unsupported_inference_raises_before_fitting(options, column_count, message):
    with pytest.raises(ValueError, match=message):
        fit_unpenalized(np.full((3, column_count), np.nan), [0, 1, 2], **options)


def test_table_standard_errors_are_unscaled_and_saved(tmp_path):
    frame = make_customers().dropna()
    train(frame, "left", C=np.inf, standard_errors=True).save(tmp_path / "model")
    model = load(tmp_path / "model")
    X = pd.get_dummies(frame.drop(columns="left"), prefix_sep="=", drop_first=True, dtype=float)
    expected = fit_statsmodels_glm(sm.add_constant(X[model.terms_]), frame.left == "yes")
    assert_matches_statsmodels(model.summary(), expected)
    assert model.aic_ == pytest.approx(expected.aic)


@pytest.mark.parametrize("partition", ["row", "column"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("esl_table_4_2_r_output", {}),
        ("ucla_admissions", {"categorical": "rank"}),
        ("ucla_hsbdemo", {"reference": {"ses": "low"}}),
    ],
)
def test_fits_match_published_results(client, name, options, partition):
    published = json.loads(get_public_data_path("published/reference_results.json").read_text())[
        name
    ]
    path, used_columns = (
        get_public_data_path(f"published/{published['file']}"),
        [t.split("=")[0] for t in published["terms"]],
    )
    drop = [
        column for column in pd.read_csv(path) if column not in (*used_columns, published["label"])
    ]
    options = options | {"C": np.inf, "standard_errors": True, "partition": partition}
    model = train(path, published["label"], drop=drop, **options)
    table = pd.concat(
        class_table.set_index("term").loc[published["terms"]]
        for _, class_table in model.summary().groupby("class")
    )
    assert_allclose(table.coef, np.ravel(published["coef"]), atol=1e-4, rtol=0)
    assert_allclose(table.std_error, np.ravel(published["se"]), atol=1e-4, rtol=0)
    assert_allclose(
        [model.deviance_, model.aic_], [published["deviance"], published["aic"]], atol=0.006
    )


def test_collinearity_and_separation_are_both_reported():
    X, y = make_binary_data()
    with pytest.warns(UserWarning, match="Separation|Collinearity") as caught:
        fit_unpenalized(np.column_stack([X, 2 * X[:, 0], y * (np.arange(len(y)) < 40)]), y)
    separation, collinearity = (str(warning.message) for warning in caught)
    assert separation.endswith("No standard error is given for column 5")
    assert "columns 0, 4, which" in collinearity


def test_class_with_zero_weight_raises():
    X, y = make_problem(class_count=3)
    with pytest.raises(ValueError, match="0 has no weight"):
        fit_unpenalized(X, y, y != 0)


@pytest.mark.parametrize(
    "path", ["compatibility/0.1.0/errors.pickle", "estimator/version-0.1.0-errors.pickle"]
)
def test_released_pickle_migrates_the_errors_field(path):
    content = (ROOT / "tests" / path).read_bytes()
    assert b"\x8c\x06errors" in content  # pickle's encoding of the string "errors"
    model = pickle.loads(content)
    for inference in model._inference, pickle.loads(pickle.dumps(model._inference)):
        assert vars(inference).keys() == {field.name for field in fields(Inference)}
        assert_allclose(np.roll(inference.standard_errors, 1, 1).ravel(), model.summary().std_error)
