"""The default reference level of a fit with no penalty."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from dist_logreg import train
from tests.table_support import assert_same_model, get_coefficients, write_sources

# Levels with one outcome separate the classes.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_table(**class_counts):
    """Return a table with the given number of rows for each level and class."""
    rows = [
        (None if level == "blank" else level, label)
        for level, counts in class_counts.items()
        for label, count in enumerate(counts)
        for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["x", "y"])


def fit_model(data, **options):
    return train(data, "y", C=np.inf, **options)


def test_the_odds_ratios_are_against_the_first_level_and_not_the_blank():
    model = fit_model(make_table(blank=(1, 1), b=(10, 30), a=(20, 10)), tol=1e-10)
    base = logit(1 / 3)
    expected = {"Intercept": base, "x=(missing)": -base, "x=b": logit(3 / 4) - base}
    assert get_coefficients(model) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("class_counts", "terms"),
    [
        ({"blank": (0, 2), "a": (5, 5), "b": (4, 6)}, ["x=(missing)", "x=b"]),
        ({"a": (3, 0), "b": (5, 5), "c": (4, 6)}, ["x=a", "x=c"]),
        ({"blank": (5, 5), "a": (3, 0), "b": (0, 3)}, ["x=(missing)", "x=b"]),
        ({"a": (3, 3, 0), "b": (3, 3, 3)}, ["x=a"]),
    ],
)
def test_the_reference_has_as_many_classes_as_any_level(class_counts, terms):
    assert fit_model(make_table(**class_counts), max_iter=3).terms_ == terms


def test_rows_of_zero_weight_do_not_affect_the_reference():
    frame = make_table(a=(3, 1), b=(5, 5))
    assert fit_model(frame.assign(w=frame.index != 3), weight="w", max_iter=3).terms_ == ["x=a"]


def test_a_declared_category_gives_its_first_usable_level(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 300)
    frame = make_table(high=(9, 9), blank=(1, 1), mid=(9, 9), pure=(2, 0), low=(9, 9))
    unused = [f"unused {index}" for index in range(50)]
    frame["x"] = pd.Categorical(frame.x, [*unused, "pure", "mid", "low", "high"])
    for source in write_sources(frame, tmp_path)[1 : None if backend == "threads" else 2]:
        terms = fit_model(source, max_iter=1).terms_
        assert terms == ["x=(missing)", "x=high", "x=low", "x=pure"]


def test_the_blank_can_be_named_as_the_reference_and_init_matches_its_terms():
    frame = make_table(blank=(3, 2), a=(20, 10), b=(10, 30))
    initial_model = fit_model(frame, reference={"x": "(missing)"})
    assert initial_model.terms_ == fit_model(frame, reference={"x": ""}).terms_ == ["x=a", "x=b"]
    assert_same_model(fit_model(frame, init=initial_model, tol=1e-10), fit_model(frame, tol=1e-10))


def test_terms_stay_distinct_with_a_level_named_missing():
    frame = make_table(**{"blank": (3, 2), "(missing)": (2, 3)})
    assert train(frame, "y").terms_ == ["x=", "x=(missing)"]


@pytest.mark.parametrize(
    "levels",
    [pd.IntervalIndex.from_breaks([2, 10, 20]), pd.PeriodIndex(["2013-02", "2013-01"], freq="M")],
)
def test_a_category_of_intervals_or_periods_keeps_its_order(levels):
    frame = make_table(a=(5, 5), b=(4, 6))
    frame["x"] = pd.Categorical.from_codes((frame.x == "b").astype(int), levels)
    assert fit_model(frame).terms_ == [f"x={levels[1]}"]
