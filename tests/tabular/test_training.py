import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, StandardScaler

from dist_logreg import LogisticRegression, train
from tests.support import LAYOUTS, compute_optimality_gap, fit_reference, parametrize_backends
from tests.table_support import (
    assert_same_model,
    fit_reference_pipeline,
    get_coefficients,
    make_customers,
)

FRAME = make_customers()


def train_model(frame=FRAME, label="left", **options):
    return train(frame, label, tol=1e-10, **options)


def assert_same_predictions(model, reference, frame=FRAME):
    assert_allclose(model.predict_proba(frame), reference.predict_proba(frame), atol=1e-7)
    assert model.predict(frame).tolist() == reference.predict(frame).tolist()


@parametrize_backends({"town_count": [3, 60], "partition": LAYOUTS})
@pytest.mark.usefixtures("small_batches", "backend")
def test_fit_matches_a_scikit_learn_pipeline(town_count, partition):
    frame = make_customers(town_count=town_count)  # 3 towns give a dense matrix
    assert_same_predictions(
        train_model(frame, partition=partition, C=0.3), fit_reference_pipeline(frame, C=0.3), frame
    )


@pytest.mark.parametrize(
    ("scale", "scaler"),
    [("standard", StandardScaler), ("minmax", MinMaxScaler), ("none", FunctionTransformer)],
)
def test_the_penalty_applies_to_the_scaled_columns(scale, scaler):
    assert_same_predictions(
        train_model(scale=scale, C=0.01), fit_reference_pipeline(FRAME, scaler, C=0.01)
    )


@pytest.mark.parametrize("partition", LAYOUTS)
def test_many_categories_take_few_iterations(partition):
    rng = np.random.default_rng(0)
    codes = (rng.random((30_000, 8)) ** 2 * np.geomspace(3, 5000, 8)).astype(int)
    frame = pd.DataFrame(codes).assign(left=rng.logistic(size=30_000) < np.sin(codes).sum(axis=1))
    model = train(frame, "left", categorical=range(8), partition=partition, solver="lbfgs")
    X = OneHotEncoder().fit_transform(codes)
    reference = fit_reference(X, frame.left, solver="newton-cg", tol=1e-10)
    assert compute_optimality_gap(model, reference, X, frame.left) < 1e-6
    assert model.n_iter_[0] < 30


def test_sample_and_class_weights_apply_to_three_classes():
    frame = FRAME.assign(left=FRAME.left.where(FRAME.age % 5 > 0, "maybe"), w=FRAME.age % 3)
    weights = {"class_weight": {"maybe": 3, "no": 1, "yes": 0.5}}
    reference = fit_reference_pipeline(frame, fit_parameters={"sample_weight": frame.w}, **weights)
    assert_same_predictions(train_model(frame, weight="w", **weights), reference)


@pytest.mark.parametrize("intercept", [True, False])
def test_unpenalised_summary_matches_statsmodels(intercept):
    frame = FRAME.dropna().assign(
        exposure=lambda f: f.age % 4 / 3, y=lambda f: 1 * (f.left == "yes")
    )
    formula = f"y ~ {int(intercept)} + C(plan) + C(town, Treatment('t3')) + age + income + member"
    reference = smf.logit(formula, frame, offset=frame.exposure).fit(disp=0, tol=1e-12)
    expected = {
        re.sub(r"C\((\w+).*\[(T\.)?(.*)\]", r"\1=\3", term): x
        for term, x in reference.params.items()
    }
    options = {"C": np.inf, "reference": {"town": "t3"}, "fit_intercept": intercept}
    model = train_model(frame, offset="exposure", drop="y", **options)
    assert dict(model.summary()[["term", "coef"]].values) == pytest.approx(expected, abs=1e-7)
    assert_allclose(model.predict_proba(frame)[:, 1], reference.predict(), atol=1e-8)


@pytest.mark.parametrize(
    ("no", "yes", "classes"),
    [
        (1, 2, [1, 2]),
        (-1.0, 1.0, [-1, 1]),
        (False, True, [False, True]),
        ("no", "Yes", ["no", "Yes"]),
        ("01", "02", ["01", "02"]),
    ],
)
def test_labels_keep_their_type(no, yes, classes):
    model = train_model(FRAME.assign(left=FRAME.left.map({"no": no, "yes": yes})))
    assert list(map(repr, model.classes_.tolist())) == list(map(repr, classes))
    assert_allclose(model.coef_, train_model().coef_, atol=1e-9)


def test_threshold_applies_to_the_positive_class():
    model, default_model = train_model(positive="NO", threshold=0.8), train_model()
    assert model.classes_.tolist() == ["yes", "no"]
    assert_allclose(model.coef_, -default_model.coef_, atol=1e-8)
    assert (model.predict(FRAME) == "no").tolist() == (
        default_model.predict_proba(FRAME)[:, 0] > 0.8
    ).tolist()


def test_labels_that_differ_in_case_are_merged_by_default(caplog):
    frame = FRAME.assign(left=FRAME.left.mask((FRAME.left == "yes") & (FRAME.index < 60), "Yes"))
    assert_same_model(train_model(frame), train_model())
    assert "'yes', 'Yes' are taken as one class" in caplog.text
    assert train_model(frame, exact_labels=True).classes_.tolist() == ["no", "Yes", "yes"]


def test_class_resembling_a_missing_value_logs_a_warning(caplog):
    frame = FRAME.assign(left=["NA", "NA", "Total", *FRAME.left[3:]])
    assert train_model(frame, exact_labels=True).classes_.size == 4
    assert "may be missing values or a footer: 'NA', 'Total'" in caplog.text


def test_categorical_dates_are_formatted_as_in_a_file():
    times = pd.to_datetime(["2024-01-01 00:00", "2024-01-02 10:00"])[FRAME.member]
    terms = train_model(FRAME.assign(age=times), categorical="age").terms_
    assert terms[3:5] == ["age=2024-01-01", "age=2024-01-02 10:00:00"]


def test_rows_with_no_label_are_dropped_and_counted(caplog):
    model = train_model(FRAME.assign(left=FRAME.left.mask(FRAME.index < 25)))
    assert_same_model(model, train_model(FRAME[25:]))
    assert model.rows_["unlabelled"] == 25
    assert "dropped 25 rows with no label" in caplog.text


def test_missing_option_drops_rows_or_raises():
    assert_same_model(train_model(missing="drop"), train_model(FRAME.dropna()))
    location = f"row {FRAME.income.isna().argmax()}, column 'income': the value is missing"
    with pytest.raises(ValueError, match=location):
        train_model(missing="error")
    with pytest.raises(ValueError, match=location):
        train_model(FRAME.dropna(), missing="error").predict(FRAME)


@pytest.mark.usefixtures("small_batches")
def test_id_and_empty_columns_are_excluded(caplog):
    frame = FRAME.assign(id=["", "", *(f"c{row}" for row in range(398))], note=None)
    assert_same_model(model := train_model(frame), train_model())
    assert "left out 'id': it is different in every row" in caplog.text
    assert model.columns().kind.tolist() == ["number"] * 3 + ["category"] * 2 + ["left out"] * 2
    assert_allclose(model.predict_proba(FRAME), model.predict_proba(frame))
    assert len(train_model(frame, categorical="id").terms_) == len(model.terms_) + 399


@pytest.mark.usefixtures("small_batches")
def test_rare_levels_share_a_term():
    frame = make_customers(town_count=100)
    pooled = frame.assign(
        town=frame.town.where(frame.groupby("town").town.transform("size") >= 5, "(other)")
    )
    assert_same_model(train_model(frame, min_count=5), train_model(pooled))


def test_hashing_follows_the_documented_function():
    def get_bucket(level):
        bits = 0xCBF29CE484222325
        for byte in level.encode():
            bits = (bits ^ byte) * 0x100000001B3 % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return f"b{bits % 8}"

    frame = make_customers(town_count=100)
    model = train_model(frame, hash_buckets=8)
    bucketed = frame.assign(town=frame.town.map(get_bucket))
    assert model.terms_[-9:] == ["plan=pro max", *(f"town#{k}" for k in range(8))]
    assert_allclose(
        model.predict_proba(frame), train_model(bucketed).predict_proba(bucketed), atol=1e-8
    )


def test_pandas_dtypes_give_the_same_model():
    frame = FRAME.astype(
        {
            "age": "Int16",
            "income": "Float64",
            "member": "boolean",
            "plan": "category",
            "town": object,
        }
    )
    assert_same_model(train_model(frame), train_model())
    assert_same_model(
        train_model(FRAME.assign(income=FRAME.income.astype(object).fillna("?"))), train_model()
    )
    codes = FRAME.age // 20
    for column in codes.astype("category"), codes.astype(str):
        assert_same_model(
            train_model(FRAME.assign(age=column)),
            train_model(FRAME.assign(age=codes), categorical="age"),
        )


def test_init_starts_from_the_terms_of_the_same_name():
    initial_model = train_model(positive="no")
    frame = pd.concat([FRAME, FRAME[:1].assign(town="a")]).iloc[:, ::-1]
    single_step_options = {"solver": "gd", "learning_rate": 1e-12, "max_iter": 1, "scale": "minmax"}
    with pytest.warns(ConvergenceWarning):
        model = train_model(frame, init=initial_model, **single_step_options)
    expected = {term: -coef for term, coef in get_coefficients(initial_model).items()} | {
        "town=a": 0
    }
    assert get_coefficients(model) == pytest.approx(expected, abs=1e-8)
    assert_same_model(train_model(frame, init=initial_model), train_model(frame))


def test_separation_names_the_term():
    with pytest.warns(ConvergenceWarning, match="Separation: column 'town=z'"):
        assert not train_model(
            pd.concat([FRAME, FRAME[:3].assign(town="z", left="yes")]), C=np.inf
        ).converged_


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"label": None}, "name the label column"),
        ({}, {"label": 6}, "numbered from 0 to 5"),
        ({}, {"drop": "incom"}, "Did you mean 'income'?"),
        ({}, {"label": "income"}, "so it is continuous"),
        ({"left": range(400)}, {}, "400 different values in 400 rows"),
        ({"left": "no"}, {}, "has only 'no'"),
        ({}, {"weight": "income"}, "column 'income': the value is missing"),
        ({"age": -1}, {"weight": "age"}, "row 0, column 'age': -1.0 is a negative weight"),
        ({"age": [["a"]] * 400}, {}, "column 'age' holds list"),
        ({}, {"drop": "left"}, "cannot be both the label and dropped"),
        ({}, {"positive": "perhaps"}, "but the classes are 'no', 'yes'"),
        ({}, {"reference": {"plan": "gold"}}, "has no level 'gold'"),
        ({}, {"offset": ["age", "member"]}, "`offset` needs 1 column"),
        ({}, {"label": "plan", "threshold": 0.3}, "`threshold` needs two classes"),
        ({}, {"group": "town"}, "`group` has no effect"),
        ({}, {"test_size": 30}, "between 0 and 1"),
        ({}, {"scale": "robust"}, "`scale` must be"),
        ({}, {"separator": ";"}, "does not apply to a frame"),
    ],
)
def test_invalid_input_raises_a_specific_message(changes, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train_model(FRAME.assign(**changes), **options)


def test_id_column_as_label_raises():
    with pytest.raises(ValueError, match="more than 10,000 classes"):
        train_model(pd.DataFrame({"x": 1.0, "left": range(50_000)}))


def test_id_column_is_excluded_despite_duplicate_rows():
    frame = make_customers().assign(key=lambda table: [f"k{row}" for row in range(len(table))])
    guests = frame.assign(key=frame["key"].where(frame.index % 10 > 0, "guest"))
    assert "key=k1" not in train(pd.concat([frame, frame[:20]]), "left").terms_
    assert "key=guest" in train(guests, "left").terms_


def test_estimator_style_arguments_raise_with_the_correct_usage(tmp_path):
    frame = make_customers()
    with pytest.raises(ValueError, match="`label` must name a column"):
        train(frame, frame["left"])
    with pytest.raises(TypeError, match="train has no option 'columns'"):
        train(frame, "left", columns=["age"])
    with pytest.raises(ValueError, match=r"come from Model\.evaluate, not DataFrame"):
        train(frame, "left").report(tmp_path / "page.html", frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": [1, 2]}, "a list of values for `C` needs `cv`"),
        ({"init": LogisticRegression()}, "`init` must be a Model or its path"),
        ({"weight": np.ones(400)}, "`weight` must be the name or position of one column"),
        ({"group": ["plan", "town"]}, "`group` must be the name or position of one column"),
        ({"weight": "plan"}, "is not a number$"),
    ],
)
def test_misused_option_is_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        train(make_customers(), "left", **options)


@pytest.mark.parametrize("method", ["predict", "evaluate", "write_predictions"])
def test_unknown_read_option_lists_the_valid_ones(tmp_path, method):
    model = train(frame := make_customers(), "left")
    arguments = [tmp_path / "out.csv"] if method == "write_predictions" else []
    with pytest.raises(TypeError, match=r"^unexpected keyword argument 'sep'.* separator,"):
        getattr(model, method)(frame, *arguments, sep=";")
