"""`features="auto"`: what it finds in planted data, and its combination with other options."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

from dist_logreg import compare, load, train
from dist_logreg.io.labels import Targets
from dist_logreg.optimize.losses import LogisticLoss
from dist_logreg.tabular.auto import sampling
from dist_logreg.tabular.auto.sample import FactorCells, NumberSample, Sample
from dist_logreg.tabular.auto.surrogate import Surrogate
from dist_logreg.tabular.auto.term_matrix import build_term_matrix
from dist_logreg.tabular.encoding.ramp_basis import fit_ramps
from dist_logreg.tabular.formula.terms import Factor
from tests.fitting.test_checkpoints import interrupt_after_snapshots
from tests.fitting.test_reloading import lose_worker


def make_columns(row_count, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["x", "a", "b", "noise"])
    return frame.assign(g=rng.choice(list("pqr"), row_count)), rng


def draw_labels(logits, rng):
    return (logits + rng.logistic(size=len(logits)) > 0).astype(int)


def make_planted(row_count=1200, seed=0):
    """A shape of x, and a product of a and b that has no main effects."""
    frame, rng = make_columns(row_count, seed)
    logits = 2 * np.cos(2 * frame.x) + 2 * np.tanh(frame.a) * np.tanh(frame.b) + (frame.g == "p")
    return frame.assign(y=draw_labels(logits, rng))


def train_auto(data, **options):
    return train(data, label="y", features="auto", **options)


def has_term(model, *fragments):
    terms = model.formula_.split("~")[1].split(" + ")
    return any(all(fragment in term for fragment in fragments) for term in terms)


PLANTED = make_planted()


@pytest.fixture(scope="module")
def planted_model():
    return train_auto(PLANTED)


def test_finds_a_shape_and_a_pair_with_no_main_effects(planted_model):
    assert has_term(planted_model, "ramps(x,")
    assert has_term(planted_model, "ramps(a,", "ramps(b,")
    assert not has_term(planted_model, "(noise,")
    test = make_planted(3000, seed=1)
    linear_loss = log_loss(test.y, train(PLANTED, label="y").predict_proba(test))
    assert log_loss(test.y, planted_model.predict_proba(test)) < 0.8 * linear_loss


def test_formula_and_C_reproduce_the_model(planted_model, tmp_path):
    planted_model.save(tmp_path / "auto.model")
    loaded = load(tmp_path / "auto.model")
    refitted = train(PLANTED, formula=loaded.formula_, C=loaded.C_)
    assert refitted.terms_ == planted_model.terms_
    assert_array_equal(refitted.coef_, planted_model.coef_)


def test_finds_date_parts_and_a_slope_by_category():
    frame, rng = make_columns(2500)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(9000, size=len(frame)), "h")
    logits = 2 * (times.hour < 6) - 2 * (times.day_of_week == 6) + 2 * frame.x * (frame.g == "q")
    model = train_auto(frame.assign(t=times, y=draw_labels(logits, rng)))
    assert has_term(model, "hour(t)")
    assert has_term(model, "weekday(t)")
    assert has_term(model, "ramps(x,", ":g")
    assert not has_term(model, "month(t)")


@pytest.mark.parametrize("seed", range(3))
def test_linear_data_gets_the_linear_model(seed):
    frame, rng = make_columns(1500, seed)
    labels = draw_labels(frame.x - frame.a + 0.5 * frame.b + (frame.g == "p"), rng)
    assert train_auto(frame.assign(y=labels)).formula_ == "y ~ x + a + b + noise + g"


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_several_classes(multi_class):
    frame, rng = make_columns(900)
    logits = np.column_stack([2 - 2 * frame.x**2, 2 * frame.a * frame.b, 0 * frame.x])
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    model = train_auto(frame.assign(y=labels), multi_class=multi_class)
    assert has_term(model, "ramps(x,")
    assert has_term(model, "ramps(a,", "ramps(b,")


@pytest.mark.parametrize("partition", ["row", "column"])
def test_cluster_makes_the_same_choice(client, small_batches, planted_model, tmp_path, partition):
    PLANTED.to_parquet(tmp_path / "rows.parquet", row_group_size=250)
    model = train_auto(tmp_path / "rows.parquet", partition=partition)
    assert (model.formula_, model.C_) == (planted_model.formula_, planted_model.C_)
    assert_allclose(model.predict_proba(PLANTED), planted_model.predict_proba(PLANTED), atol=5e-3)


def test_test_rows_change_nothing():
    frame = PLANTED.assign(day=np.arange(len(PLANTED)))
    changed = frame.copy()
    changed.loc[900:, ["x", "a", "y", "g"]] = [1e6, np.nan, 1, "new"]
    first, second = (train_auto(rows, time="day", test_size=0.25) for rows in (frame, changed))
    assert has_term(first, "ramps(x,")
    assert (first.formula_, first.C_) == (second.formula_, second.C_)
    assert_array_equal(first.coef_, second.coef_)


@pytest.mark.parametrize("option", ["group", "time"])
def test_folds_do_not_reward_memorizing_repeated_rows(option):
    frame, rng = make_columns(60)
    frame = frame[["x", "a"]].assign(y=rng.integers(2, size=60), unit=range(60))
    frame = frame.loc[frame.index.repeat(12)].reset_index(drop=True)
    assert has_term(train_auto(frame, drop="unit"), "(x,")
    assert train_auto(frame, **{option: "unit"}).formula_ == "y ~ x + a"
    with pytest.raises(ValueError, match=f"by `{option}`, which has too few distinct values"):
        train_auto(frame.assign(unit=1), **{option: "unit"})


def test_an_offset_explains_its_shape():
    model = train_auto(PLANTED.assign(known=2 * np.cos(2 * PLANTED.x)), offset="known")
    assert has_term(model, "ramps(a,", "ramps(b,")
    assert not has_term(model, "(x,")


def test_weights_select_the_rows_and_their_unit_changes_only_C():
    frame, rng = make_columns(1200)
    is_used = np.arange(len(frame)) % 2 == 0
    logits = 3 * np.cos(2 * np.where(is_used, frame.x, frame.a))
    frame = frame[["x", "a"]].assign(y=draw_labels(logits, rng))
    unit, large = (train_auto(frame.assign(w=is_used * w), weight="w") for w in (1.0, 1000.0))
    assert has_term(unit, "ramps(x,")
    assert not has_term(unit, "ramps(a,")
    assert large.formula_ == unit.formula_
    assert_allclose(1000 * large.C_, unit.C_)


def test_free_text_stays_text_and_identifiers_stay_out():
    rng, frame = np.random.default_rng(0), PLANTED[["x", "y"]][:500]
    words = [
        "the",
        "of",
        "parcel",
        "was",
        "late",
        "very",
        "and",
        "my",
        "it",
        "arrived",
        "box",
        "order",
        "today",
        "with",
        "service",
    ]
    notes = [" ".join([*rng.choice(words, 8), "great" * y]) for y in frame.y * (frame.index % 2)]
    model = train_auto(frame.assign(note=notes, key=[f"k{index}" for index in frame.index]))
    assert has_term(model, "text(note")
    assert has_term(model, "ramps(x,")
    assert not has_term(model, "key")
    assert model.columns().set_index("column").kind["key"] == "left out"


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.5},
        {"C": 0.5, "l1_ratio": 1},
        {"cv": 2, "C": [0.1, 0.5]},
        {"threshold": "f1", "class_weight": {1: 2}},
        {"fit_intercept": False, "class_weight": "balanced"},
        {"reference": {"g": "q"}, "hash_buckets": 5, "min_count": 2},
    ],
    ids=str,
)
def test_other_options_apply_to_the_chosen_formula(options):
    frame = PLANTED[["x", "g", "y"]][:400]
    model = train_auto(frame, **options)
    assert has_term(model, "ramps(x,")
    refitted = train(frame, formula=model.formula_, **{"C": model.C_} | options)
    assert_array_equal(refitted.coef_, model.coef_)
    assert refitted.threshold_ == model.threshold_


@pytest.mark.parametrize("C", [0.1, 1e-5])
def test_no_multiplier_weakens_an_explicit_penalty(C):
    model = train_auto(PLANTED[:400], C=C)
    multipliers = re.findall(r" ([\d.]+):", model.formula_)
    assert model.C_ == C
    assert max(map(float, multipliers), default=1) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ x"}, "chooses a formula"),
        ({"C": np.inf}, "needs a penalty"),
        ({"C": np.inf, "standard_errors": True}, "`standard_errors` would be invalid"),
        ({"l1_ratio": 1}, "set `C` or `cv`"),
        ({"scale": "none"}, "omit `scale='none'`"),
    ],
)
def test_contradicting_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train_auto(PLANTED, **options)


def test_compare_refuses_it():
    with pytest.raises(ValueError, match="does not support `features`"):
        compare(PLANTED, label="y", features="auto")


def test_large_table_is_sampled_and_gets_pairs_of_bins(monkeypatch, capsys):
    monkeypatch.setattr(sampling, "_MAX_ROW_LIMIT", 2000)
    monkeypatch.setattr("dist_logreg.tabular.auto.options._MAX_ENTRY_COUNT", 0)
    model = train_auto(make_planted(4000), verbose=1)
    assert "choosing features on 2,000 rows" in capsys.readouterr().err
    assert has_term(model, "bin(a,", "bin(b,")


def test_sample_keeps_the_rows_of_small_classes():
    sizes = np.array([5_000_000, 300, 70_000])
    assert sampling.choose_draw_counts(sizes, 1, can_balance=True).tolist() == [49_850, 300, 49_850]


NUMBERS = st.sampled_from([0.0, 0.0, 1.0, -2.5, 7.0, 1e12, 1e-9, np.nan])


@settings(max_examples=15, deadline=None)
@given(st.lists(st.tuples(NUMBERS, st.sampled_from("ab"), st.integers(0, 2)), max_size=30))
def test_any_tiny_table_gives_finite_probabilities(rows):
    frame = pd.DataFrame([(0.0, "a", 0), (0.0, "a", 1), *rows], columns=["x", "g", "y"])
    assert np.isfinite(train_auto(frame).predict_proba(frame)).all()


@given(st.lists(st.integers(0, 500), min_size=2, max_size=60, unique=True), st.integers(1, 20))
def test_ramps_keep_their_knots_beside_a_frequent_value(values, count):
    quantiles = np.sort([*values, *[values[0]] * (201 - len(values))]).astype(float)
    knots, centers = fit_ramps(quantiles, count)
    assert len(knots) == len(centers) + 1 == min(count + 1, len(values))
    assert np.isin(knots, quantiles).all()


def test_surrogate_matches_the_dense_formulas():
    frame = PLANTED[:300]
    levels = FactorCells(pd.factorize(frame.g)[0].astype(np.int32), 3)
    targets, loss = Targets(frame.y.to_numpy(np.int32), np.ones(300)), LogisticLoss(np.ones((2, 1)))
    numbers = {"x": NumberSample.from_values(frame.x.to_numpy())}
    sample = Sample(numbers, {Factor("g"): levels}, {}, targets, loss, [])
    terms = [(), (Factor("x", "ramps", 6),), (Factor("x", "ramps", 3), Factor("g"))]
    matrices = [build_term_matrix(sample, term, True) for term in terms]
    surrogate, variances = Surrogate(matrices, targets, loss), np.array([100.0, 2.0, 0.1])
    X = np.hstack([(matrix.cells @ matrix.basis).toarray() for matrix in matrices])
    inverse = surrogate.invert_hessian(surrogate.estimate_hessian(np.zeros((300, 1))), variances)
    penalty = np.diag(1 / variances[surrogate.term_indices])
    expected = np.diag(np.linalg.solve(X.T @ X / 4 + penalty, X.T @ X / 4))
    degrees = surrogate.count_degrees_of_freedom(inverse, variances)
    assert_allclose(degrees, np.bincount(surrogate.term_indices, expected), rtol=1e-5)


def test_checkpoint_resumes_the_final_fit(planted_model, tmp_path, caplog):
    with interrupt_after_snapshots(2):
        train_auto(PLANTED, checkpoint=tmp_path / "fit.checkpoint")
    model = train_auto(PLANTED, checkpoint=tmp_path / "fit.checkpoint")
    assert "resuming after iteration" in caplog.text
    assert (model.formula_, model.C_) == (planted_model.formula_, planted_model.C_)
    assert_allclose(model.predict_proba(PLANTED), planted_model.predict_proba(PLANTED), atol=5e-3)


def test_lost_worker_does_not_repeat_the_search(client, planted_model):
    with lose_worker(is_replaced=False) as attempts:
        model = train_auto(PLANTED, partition="row")
    assert [bool(attempt["run_stage"]) for attempt in attempts] == [True, False]
    assert (model.formula_, model.C_) == (planted_model.formula_, planted_model.C_)
    assert_allclose(model.predict_proba(PLANTED), planted_model.predict_proba(PLANTED), atol=5e-3)
