"""An update on new rows approximates one fit on all the rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss

from dist_logreg import load, train
from dist_logreg.cli.app import app
from tests.support import get_public_data_path
from tests.table_support import assert_same_model, get_coefficients, make_customers

CUSTOMERS = make_customers(6000)
OLD_ROWS, NEW_ROWS = CUSTOMERS[:4000], CUSTOMERS[4000:]


def make_clicks(row_count, seed=0):
    """Return nested categories with a long tail, so that most terms are outside the block."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 0.5, (3, 1000))
    ad, price = rng.zipf(1.2, row_count) * 79 % 1000, rng.normal(size=row_count)
    logits = effects[0, ad] + effects[1, ad // 10] + effects[2, ad // 100] + price - 1
    levels = {"ad": ad, "campaign": ad // 10, "advertiser": ad // 100}
    frame = pd.DataFrame(
        {name: np.char.add("x", codes.astype(str)) for name, codes in levels.items()}
    )
    return frame.assign(price=price, clicked=(rng.random(row_count) < expit(logits)).astype(int))


def add_third_class(frame):
    return frame.assign(left=frame.left.where(np.cos(frame.age * 7) + frame.member < 1.2, "maybe"))


def compute_log_loss(model, frame):
    return log_loss(frame[model.state.predictor.schema.label], model.predict_proba(frame))


def update_ten_times(frame, label, **options):
    first, *batches = (frame.iloc[rows] for rows in np.array_split(np.arange(len(frame)), 11))
    model = train(first, label, **options)
    for batch in batches:
        model = train(batch, prior=model)
    return model


def test_summary_command_states_that_a_model_is_an_update(tmp_path, capsys):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=40), "y": rng.integers(2, size=40)})
    train(rows, prior=train(rows, "y"), prior_weight=0.5).save(path := tmp_path / "model")
    app(["summary", str(path)], standalone_mode=False)
    assert "an earlier model with weight 0.5" in capsys.readouterr().out


def test_update_minimizes_the_loss_plus_the_distance_in_the_old_curvature():
    options = {"scale": "none", "tol": 1e-7}
    columns, C = ["age", "member"], 0.05
    old, new = (rows[[*columns, "left"]] for rows in (CUSTOMERS[:300], CUSTOMERS[300:400]))
    prior = train(old, "left", C=C, **options)
    X_old, X_new = (np.column_stack([rows[columns], np.ones(len(rows))]) for rows in (old, new))
    mean = np.append(prior.coef_, prior.intercept_)
    h = expit(X_old @ mean)
    precision = (X_old.T * h * (1 - h)) @ X_old + np.diag([1 / C, 1 / C, 0])

    def evaluate_objective(theta):
        logits, y, product = X_new @ theta, new.left == "yes", precision @ (theta - mean)
        value = np.sum(np.logaddexp(0, logits) - y * logits) + product @ (theta - mean) / 2
        return value, X_new.T @ (expit(logits) - y) + product

    expected = minimize(evaluate_objective, mean, jac=True, tol=1e-12).x
    model = train(new, prior=prior, tol=1e-7)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("frame", "label", "options"),
    [
        (make_clicks(16_000), "clicked", {}),
        (make_clicks(8000), "clicked", {"l1_ratio": 1.0, "C": 0.5}),
        (add_third_class(CUSTOMERS), "left", {}),
    ],
    ids=["l2", "l1", "softmax"],
)
def test_ten_updates_reach_the_log_loss_of_one_fit(frame, label, options):
    training, test = frame[:-2000], frame[-2000:]
    model, expected = (
        update_ten_times(training, label, **options),
        train(training, label, **options),
    )
    assert model.terms_ == expected.terms_
    assert compute_log_loss(model, test) < 1.01 * compute_log_loss(expected, test)


def test_ten_updates_on_a_public_table():
    frame = pd.read_csv(get_public_data_path("tables/bank-full.csv.gz"), sep=";")
    frame = frame.sample(20_000, random_state=0)
    training, test = frame[:15_000], frame[15_000:]
    expected = compute_log_loss(train(training, "y"), test)
    assert compute_log_loss(update_ten_times(training, "y"), test) < 1.01 * expected


@pytest.mark.parametrize(
    "options",
    [
        {"C": np.inf},
        {"C": 0.02, "l1_ratio": 1.0},
        {"C": 0.02, "l1_ratio": 0.5, "penalty_factor": {"plan": 0}},
        {"bounds": {"member": (-0.5, None)}, "monotone": {"age": "increasing"}},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {"yes": 3}, "positive": "no"},
        {"resample": "over"},
        {"multi_class": "ovr"},
        {"multi_class": "multinomial", "C": 0.05, "l1_ratio": 1.0},
    ],
    ids=str,
)
def test_update_inherits_the_objective(options, tmp_path):
    frame = add_third_class(CUSTOMERS) if "multi_class" in options else CUSTOMERS
    model = train(frame[:4000], "left", **options)
    for batch in frame[4000:5000], frame[5000:]:
        model.save(tmp_path / "prior.model")
        model = train(batch, prior=tmp_path / "prior.model")
    expected = train(frame, "left", **options)
    difference = np.abs(model.predict_proba(frame) - expected.predict_proba(frame))
    assert difference.mean() < (0.01 if "resample" in options else 0.003)
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)
    assert model.settings_ == expected.settings_
    if "bounds" in options:
        assert get_coefficients(model)["member"] == -0.5


def test_prior_weight_is_the_weight_of_the_old_rows():
    new_rows = NEW_ROWS.assign(age=NEW_ROWS.age + 8)
    options = {"C": 0.01, "scale": "none", "drop": "income", "tol": 1e-5}
    model = train(new_rows, prior=train(OLD_ROWS, "left", **options), prior_weight=0.25)
    weighted = pd.concat([OLD_ROWS.assign(weight=0.25), new_rows.assign(weight=1.0)])
    assert_same_model(model, train(weighted, "left", weight="weight", **options), 0.03)


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_small_batch_keeps_a_good_model(C):
    prior, test = train(OLD_ROWS, "left", C=C), CUSTOMERS[4100:]
    positive_rows = NEW_ROWS[NEW_ROWS.left == "yes"]
    for batch in NEW_ROWS[:1], NEW_ROWS[:20], positive_rows[:8], NEW_ROWS[:1].assign(town="new"):
        model = train(batch, prior=prior)
        assert model.converged_
        assert model.classes_.tolist() == ["no", "yes"]
        assert compute_log_loss(model, test) < 1.001 * compute_log_loss(prior, test)
        np.testing.assert_allclose(
            model.importances().importance, prior.importances().importance, atol=0.02
        )


def test_importances_follow_the_coefficients_that_a_small_batch_has_changed():
    prior = train(OLD_ROWS, "left")
    batch = NEW_ROWS[:300].assign(left=np.where(NEW_ROWS.member[:300], "yes", "no"))
    model = train(batch, prior=prior, prior_weight=1e-3)
    assert [item.importances().column[0] for item in (prior, model)] == ["age", "member"]


@pytest.mark.parametrize("options", [{}, {"multi_class": "ovr"}, {"class_weight": "balanced"}])
def test_batch_may_lack_a_class(options):
    frame = add_third_class(CUSTOMERS)
    prior = train(frame[:4000], "left", **options)
    model = train(frame[4000:4020].query("left != 'maybe'"), prior=prior)
    assert model.classes_.tolist() == ["maybe", "no", "yes"]
    assert np.abs(model.predict_proba(frame) - prior.predict_proba(frame)).mean() < 0.005


def test_counts_update_as_their_trials_do():
    frame = CUSTOMERS[["plan", "town", "left"]].assign(left=(CUSTOMERS.left == "yes").astype(int))
    batches = frame[:3000], frame[3000:]
    old, new = (
        rows.groupby(["plan", "town"]).left.agg(left="mean", shown="size").reset_index()
        for rows in batches
    )
    prior = train(old, "left", trials="shown", tol=1e-6)
    expected = train(batches[1], prior=train(batches[0], "left", tol=1e-6), tol=1e-6)
    assert_same_model(train(new, prior=prior, tol=1e-6), expected, 0.03)
    # The prior's label held proportions, so a 1 is not read as one success.
    all_left = train(new.assign(left=1), prior=prior)
    assert all_left.predict_proba(new)[:, 1].mean() > prior.predict_proba(new)[:, 1].mean()


@pytest.mark.parametrize("is_remote", [False, True])
def test_layouts_agree(is_remote, request, tmp_path):
    """The sparse table needs many more rounds, which are slow on a cluster."""
    address = request.getfixturevalue("scheduler_address") if is_remote else None
    frame, label = (CUSTOMERS, "left") if is_remote else (make_clicks(6000), "clicked")
    frame[600:5400].to_parquet(path := tmp_path / "new.parquet", row_group_size=1600)
    prior = train(frame[:600], label)

    def update_twice(partition, scheduler):
        model = train(path, prior=prior, tol=1e-6, partition=partition, scheduler=scheduler)
        return train(frame[5400:], prior=model, tol=1e-6)  # it depends on the stored curvature

    expected = update_twice((1, 1), None)
    for partition in (2, 1), (1, 2), (2, 2):
        assert_same_model(update_twice(partition, address), expected, 1e-4)


def test_file_and_object_give_the_same_update(tmp_path):
    prior = train(OLD_ROWS, "left")
    prior.save(path := tmp_path / "prior.model")
    model = train(NEW_ROWS, prior=str(path), test_size=0.2, threshold="f1")
    expected = train(NEW_ROWS, prior=prior, test_size=0.2, threshold="f1")
    np.testing.assert_array_equal(model.coef_, expected.coef_)
    assert model.rows_["test"] == 400
    model.save(path)
    assert str(tmp_path).encode() not in path.read_bytes()
    assert train(NEW_ROWS[:5], prior=load(path)).threshold_ == model.threshold_ != 0.5
