"""`marginal_effects`, `wald_tests` and `cov_params`, against statsmodels, and in reports."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.datasets import dump_svmlight_file
from statsmodels.tools.numdiff import approx_fprime
from typer.testing import CliRunner

from dist_logreg import LogisticRegression, LogisticRegressionCV, load, train
from dist_logreg.cli.app import app
from tests.support import LAYOUTS, ROOT, make_binary_data, make_problem

UNPENALIZED = {"C": np.inf, "standard_errors": True}


def make_visits(row_count=600):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, row_count),
            "dose": rng.lognormal(0, 1.5, row_count),
            "arm": rng.choice(["a", "b", "c"], row_count),
            "patient": rng.integers(0, 90, row_count),
            "w": rng.uniform(0.5, 2, row_count),
            "shift": rng.normal(0, 0.3, row_count),
        }
    )
    logits = np.sin(frame.age / 12) + np.log(frame.dose) * np.where(frame.arm == "b", 0.6, 0.1)
    return frame.assign(y=rng.binomial(1, expit(logits)), grade=rng.binomial(2, expit(logits)))


def assert_effects_match(table, values, errors):
    assert_allclose(table.effect, np.ravel(values, "F"), rtol=1e-4, atol=1e-8)
    assert_allclose(table.std_error, np.ravel(errors, "F"), rtol=1e-4)


@pytest.mark.parametrize(
    ("backend", "class_count", "column_count"),
    [("threads", 2, 5), ("threads", 4, 2), ("cluster", 3, 5)],
    indirect=["backend"],
)
def test_estimator_matches_statsmodels(backend, class_count, column_count):
    X, y = make_problem(column_count=column_count, class_count=class_count)
    model = LogisticRegression(**UNPENALIZED).fit(X, y)
    result = (sm.MNLogit if class_count > 2 else sm.Logit)(y, sm.add_constant(X)).fit(disp=False)
    expected = result.get_margeff()
    inputs = [X, scipy.sparse.csr_array(X)]
    if backend == "cluster":
        inputs = [da.from_array(X, (150, 2)), dd.from_array(X, 150)]
    for rows in inputs:
        assert_effects_match(model.marginal_effects(rows), expected.margeff, expected.margeff_se)
    selections = np.eye(result.params.size).reshape(class_count - 1, column_count + 1, -1)
    tests = [result.wald_test(rows, scalar=True) for rows in selections.swapaxes(0, 1)[1:]]
    assert_allclose(
        model.wald_tests()[["statistic", "df", "p_value"]],
        [[test.statistic, class_count - 1, test.pvalue] for test in tests],
        rtol=1e-4,
        atol=1e-9,
    )


def test_weights_and_offsets_enter_the_average():
    (X, y), rng = make_binary_data(200), np.random.default_rng(0)
    model = LogisticRegression(**UNPENALIZED).fit(X, y)
    counts, offset = rng.integers(0, 3, len(y)), rng.standard_normal(len(y))
    table = model.marginal_effects(X, counts, offset)
    repeated = model.marginal_effects(X.repeat(counts, axis=0), offset=offset.repeat(counts))
    pd.testing.assert_frame_equal(table, repeated)
    h = model.predict_proba(X, offset)[:, 1]
    assert_allclose(table.effect, model.coef_[0] * np.average(h * (1 - h), weights=counts))
    with pytest.raises(ValueError, match="weight above zero"):
        model.marginal_effects(X, 0.0)
    with pytest.raises(ValueError, match="NaN"):
        model.marginal_effects(X * np.nan)


def test_only_unidentified_effects_have_no_error():
    X, y = make_binary_data()
    expected = LogisticRegression(**UNPENALIZED).fit(X, y).marginal_effects(X)
    X = np.column_stack([X, 2 * X[:, 0], np.full(len(y), 0.7)])
    with pytest.warns(UserWarning, match="Collinearity"):
        model = LogisticRegression(**UNPENALIZED).fit(X, y)
    errors = [np.nan, *expected.std_error[1:], np.nan, np.nan]
    assert_allclose(model.marginal_effects(X).std_error, errors, rtol=1e-4)
    assert model.wald_tests().statistic.isna().tolist() == np.isnan(errors).tolist()
    assert model.cov_params().isna().all().tolist() == model.summary().std_error.isna().tolist()


def compute_reference_effects(result, pairs, weights, offset=0.0):
    """Apply the delta method to the mean difference of statsmodels' predictions on two frames."""
    values, errors = [], []
    for high, low, width in pairs:
        designs = [result._transform_predict_exog(frame)[0] for frame in (high, low)]

        def compute_effect(params, designs=designs, width=width):
            first, second = (expit(design @ params + offset) for design in designs)
            return np.average((first - second) / width, weights=weights)

        gradient = approx_fprime(result.params.to_numpy(), compute_effect, 1e-4, centered=True)
        values.append(compute_effect(result.params.to_numpy()))
        errors.append(np.sqrt(gradient @ result.cov_params() @ gradient))
    return values, errors


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("partition", LAYOUTS)
def test_formula_matches_statsmodels(client, monkeypatch, tmp_path, partition):
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 20_000)
    frame, formula = make_visits(), "y ~ bs(age, df=4) + arm * {}log(dose)"
    frame.to_csv(path := tmp_path / "visits.csv", index=False)
    roles = {"weight": "w", "offset": "shift", "cluster_by": "patient", "partition": partition}
    train(path, formula=formula.format(""), C=np.inf, **roles).save(tmp_path / "model")
    model = load(tmp_path / "model")
    options = {"family": sm.families.Binomial(), "var_weights": frame.w, "offset": frame["shift"]}
    result = smf.glm(formula.format("np."), frame, **options)
    result = result.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": frame.patient})

    ages = [(frame.age + step).clip(frame.age.min(), frame.age.max()) for step in (1e-3, -1e-3)]
    doses = [frame.dose * factor for factor in (1.0001, 0.9999)]
    pairs = {
        "age": (*(frame.assign(age=age) for age in ages), ages[0] - ages[1]),
        "dose": (*(frame.assign(dose=dose) for dose in doses), doses[0] - doses[1]),
        **{f"arm={arm}": (frame.assign(arm=arm), frame.assign(arm="a"), 1) for arm in "bc"},
    }
    expected = compute_reference_effects(result, pairs.values(), frame.w, frame["shift"])
    for table in model.marginal_effects(path), pd.DataFrame(list_stored_effects(model)):
        assert len(table) == len(pairs)
        assert_effects_match(table.set_index("term").loc[list(pairs)], *expected)

    tests = model.wald_tests().set_index("column")
    assert len(tests) == 4
    for column in tests.index:
        is_tested = [all(key in name for key in column.split(":")) for name in result.params.index]
        test = result.wald_test(np.eye(len(is_tested))[is_tested], scalar=True)
        assert_allclose(tests.loc[column], [test.statistic, sum(is_tested), test.pvalue], 1e-3)
    assert model.cov_params().index.tolist() == model.summary().term.tolist()
    assert_allclose(np.diag(model.cov_params()), model.summary().std_error ** 2)


def list_stored_effects(model):
    effects = model.state.inference.sample_effects
    errors = effects.standard_errors[:, 0]
    return {"term": effects.terms, "effect": effects.values[:, 0], "std_error": errors}


def test_softmax_table_matches_statsmodels():
    frame = make_visits()[["age", "dose", "arm", "grade"]]
    model = train(frame, "grade", **UNPENALIZED)
    X = pd.get_dummies(frame.drop(columns="grade"), prefix_sep="=", drop_first=True, dtype=float)
    result = sm.MNLogit(frame.grade, sm.add_constant(X)).fit(disp=False)
    assert_allclose(model.cov_params(), result.cov_params(), rtol=1e-3, atol=1e-9)
    table, expected = model.marginal_effects(frame), result.get_margeff()
    numbers = table[table.reference == ""]
    assert_effects_match(numbers, expected.margeff[:2], expected.margeff_se[:2])
    changed, reference = (model.predict_proba(frame.assign(arm=arm)) for arm in "ca")
    assert_allclose(table.effect[table.term == "arm=c"], (changed - reference).mean(axis=0))
    assert model.wald_tests().df.tolist() == [2, 2, 4]


@pytest.mark.parametrize("options", [{}, {"monotone": {"dose": "increasing"}}])
def test_bins_date_parts_and_missing_values_match_predictions(options):
    frame = make_visits()
    days = pd.to_datetime("2026-01-05") + pd.to_timedelta(frame.patient % 3, "D")
    frame = frame.assign(day=days, age=frame.age.mask(frame.index < 50), site=frame.patient % 40)
    formula = "y ~ poly(age, 2) + bin(dose, 3) + weekday(day) + C(site)"
    model = train(frame, formula=formula, min_count=12, **UNPENALIZED, **options)
    table = model.marginal_effects(frame)

    def predict_mean(**columns):
        return model.predict_proba(frame.assign(**columns))[:, 1].mean()

    effects = table.groupby("column").effect.apply(list)
    slope = (predict_mean(age=frame.age + 1e-3) - predict_mean(age=frame.age - 1e-3)) / 2e-3
    assert_allclose(effects["age"], [slope], rtol=1e-6)
    for column, values in {"dose": [0.01, 1, 100], "day": sorted(set(days))}.items():
        reference, *others = (predict_mean(**{column: value}) for value in values)
        assert_allclose(effects[column], np.subtract(others, reference), atol=1e-12)
    assert table.term[table.column == "site"].iloc[-1].endswith("(other)")
    assert table.std_error.notna().all()
    assert ("bound" in model.summary()) == bool(options)


def test_missing_drop_averages_over_the_complete_rows():
    frame = make_visits()
    for index, name in enumerate(["age", "arm", "w"]):
        frame[name] = frame[name].mask(frame.index % 10 == index)
    model = train(frame, formula="y ~ log(age) + arm", weight="w", missing="drop", **UNPENALIZED)
    pd.testing.assert_frame_equal(
        model.marginal_effects(frame), model.marginal_effects(frame.dropna())
    )


def test_libsvm_model_matches_the_estimator(tmp_path):
    X, y = make_binary_data(200)
    dump_svmlight_file(X, y, path := str(tmp_path / "rows.libsvm"))
    model, expected = train(path, **UNPENALIZED), LogisticRegression(**UNPENALIZED).fit(X, y)
    for data in path, X:
        pd.testing.assert_frame_equal(model.marginal_effects(data), expected.marginal_effects(X))
    pd.testing.assert_frame_equal(model.wald_tests(), expected.wald_tests())


def test_models_without_a_covariance_explain_why():
    directory, (X, y) = ROOT / "tests/compatibility/0.1.0", make_binary_data(50)
    for model, message in [
        (load(directory / "errors.model"), "Retrain"),
        (pickle.loads((directory / "errors.pickle").read_bytes()), "Retrain"),
        (LogisticRegression().fit(X, y), "fitted with `standard_errors=True`"),
    ]:
        for name, arguments in ("cov_params", []), ("wald_tests", []), ("marginal_effects", [X]):
            with pytest.raises(ValueError, match=f"{name} needs .*{message}"):
                getattr(model, name)(*arguments)


@pytest.fixture
def without_plots(monkeypatch):
    """Drawing takes nearly all of a report's time."""
    monkeypatch.setattr("dist_logreg.report.page._render_svg", lambda *_: "")


def test_summary_command_and_report_describe_the_inference(tmp_path, without_plots):
    frame = make_visits(200)[["arm", "patient", "w", "y"]]
    model = train(frame, "y", C=np.inf, weight="w", cluster_by="patient")
    model.save(tmp_path / "model")
    output = CliRunner().invoke(app, ["summary", str(tmp_path / "model")]).stdout
    load(tmp_path / "model").report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in f"from {frame.patient.nunique()} clusters", "sampling", "Wald tests":
        assert text in output
        assert text in page
    assert f"{model.marginal_effects(frame).effect[0]:.4g}" in page.split("marginal effects")[1]


def test_estimators_write_reports(tmp_path):
    (X, y), path = make_binary_data(100), tmp_path / "report.html"
    X = pd.DataFrame(X, columns=["<script>", "b", "c", "d"])
    model = LogisticRegression(**UNPENALIZED).fit(X, y)
    model.report(path, marginal_effects=model.marginal_effects(X))
    page = path.read_text("utf-8")
    assert "<script>" not in page
    assert all(text in page for text in ("&lt;script&gt;", "Wald tests", "marginal effects"))
    search = LogisticRegressionCV(Cs=2, cv=2, refit=False).fit(X, y)
    search.report(path, search.evaluate(X, y), "the same rows")
    page = path.read_text("utf-8")
    assert all(text in page for text in ("Scores on the same rows", "Choosing the penalty"))
    with pytest.raises(ValueError, match=r"must come from LogisticRegression\.evaluate"):
        model.report(path, X)


def test_column_name_as_cluster_by_of_an_estimator_is_refused():
    with pytest.raises(ValueError, match=r"`cluster_by` must be 1D, .* has shape \(\)"):
        LogisticRegression(C=np.inf).fit([[0], [1], [2], [3]], [0, 1, 0, 1], cluster_by="patient")
