"""Text that is a date, an address or a level, though it resembles something else."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load, train
from tests.table_support import assert_same_model, write_sources

YEAR = date.today().year
ROW_COUNT = 144
LABELS = np.random.default_rng(0).logistic(size=ROW_COUNT) < np.linspace(-2, 2, ROW_COUNT)
MONTHS = pd.date_range("2009-01-01", periods=72, freq="MS").repeat(2)


def make_table(values):
    return pd.DataFrame({"x": np.resize(np.asarray(values), ROW_COUNT), "y": LABELS.astype(int)})


def make_dates(first_year, last_year):
    return pd.date_range(f"{first_year}-01-15", f"{last_year}-12-15", ROW_COUNT).normalize()


def fit_model(data, **options):
    return train(data, "y", tol=1e-10, **options)


def write_csv(frame, directory, name="table.csv"):
    frame.to_csv(directory / name, index=False)
    return directory / name


@pytest.fixture(scope="module")
def month_model():
    return fit_model(make_table(MONTHS))


@pytest.mark.parametrize(
    "date_format",
    [
        *("%b-%Y", "%B %Y", "%b. %Y", "%B, %Y", "%b%Y", "%Y %b", "%Y-%B"),
        *("%Y-%m", "%Y/%m", "%Y.%m", "%YM%m", "%Y年%m月", "%m/%Y", "%m-%Y", "%m.%Y"),
        *("%b-%y", "%b '%y", "%b %y", "%y-%b", "%m/%y"),
    ],
)
def test_a_month_with_a_year_is_a_date(tmp_path, month_model, date_format):
    path = write_csv(make_table(MONTHS.strftime(date_format)), tmp_path)
    assert_same_model(model := fit_model(path), month_model)
    expected = month_model.predict_proba(make_table(MONTHS))
    assert_allclose(model.predict_proba(path), expected, atol=1e-9)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(["2009-10", "2010-11", "2011-12", "2012-13"], id="seasons"),
        pytest.param(["2009-10", "2010-11"], id="seasons that are all valid months"),
        pytest.param([f"2013-{week:02}" for week in range(1, 21)], id="weeks"),
        pytest.param(["1234-5", "4321-6"], id="codes"),
        pytest.param(["5-10", "10-14", "11-20"], id="ranges"),
        pytest.param([f"{score}/10" for score in range(1, 11)], id="scores"),
        pytest.param(["Jan 15", "Feb 01", "Mar 15"], id="a few days"),
        pytest.param(pd.date_range("2001", periods=60).strftime("%b-%d"), id="days"),
        pytest.param(pd.date_range("2001", periods=60).strftime("%d-%b"), id="days first"),
        pytest.param(pd.date_range("2021", periods=60).strftime("%y-%m-%d"), id="year first"),
        pytest.param(["May", "June"], id="months alone"),
        pytest.param(["192.168.100.200", "192.168.100.201", "10.0.0.1"], id="addresses"),
        pytest.param(["192.168.001.010", "192.168.001.011"], id="padded addresses"),
    ],
)
def test_similar_text_is_a_category(tmp_path, values):
    model = fit_model(write_csv(make_table(values), tmp_path))
    assert sorted(model.terms_) == sorted(f"x={value}" for value in values)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (["11.2013", "12.1987"], [11.2013, 12.1987]),
        (["1.000.000.000", "2.100.000.000"], [1e9, 2.1e9]),
        (["1.200.100.150", "1.234.567.890", "900"], [1_200_100_150, 1_234_567_890, 900]),
    ],
)
def test_similar_numbers_stay_numbers(tmp_path, text, numbers):
    model = fit_model(write_csv(make_table(text), tmp_path))
    assert_same_model(model, fit_model(make_table(numbers)))


def test_addresses_do_not_set_the_decimal_mark(tmp_path):
    frame = make_table([1.125, 2.375]).assign(host="192.168.100.200")
    assert_same_model(fit_model(write_csv(frame, tmp_path)), fit_model(frame))


def test_addresses_as_labels_are_text(tmp_path):
    addresses = ["192.168.100.200", "192.168.100.201"]
    frame = make_table([1, 2, 3]).assign(y=np.where(LABELS, *addresses))
    assert fit_model(write_csv(frame, tmp_path)).classes_.tolist() == addresses


@pytest.mark.parametrize(
    ("values", "invalid_value"),
    [
        (MONTHS.strftime("%b-%Y"), "unknown"),
        (make_dates(2001, 2005).strftime("%m/%d/%y"), "03/13"),
        (["1", "2"], "192.168.100.200"),
    ],
)
def test_value_of_another_kind_is_rejected(values, invalid_value):
    frame = make_table(values)
    frame.loc[7, "x"] = invalid_value
    with pytest.raises(ValueError, match=f"row 7, column 'x': '{invalid_value}' is not a"):
        fit_model(frame.assign(x=frame.x.mask(frame.index == 8, "NA")))


@pytest.mark.parametrize(
    ("first_year", "last_year", "date_format"),
    [
        (YEAR - 86, YEAR - 25, "%m/%d/%y"),
        (YEAR - 90, YEAR - 70, "%d.%m.%y"),
        (YEAR - 99, YEAR - 1, "%d-%b-%y %H:%M"),
        (YEAR - 106, YEAR - 20, "%d-%m-%y"),
        (YEAR - 5, YEAR + 45, "%b %d, %y"),
    ],
)
def test_two_digit_years_form_a_contiguous_range(tmp_path, first_year, last_year, date_format):
    dates = make_dates(first_year, last_year)
    expected, text = fit_model(frame := make_table(dates)), make_table(dates.strftime(date_format))
    fit_model(text).save(tmp_path / "model")
    assert_same_model(model := load(tmp_path / "model"), expected)
    # Alone, the first rows could lie in another century.
    for fitted_model in model, expected:
        order = {"date_order": "mdy" if date_format.startswith("%m") else "dmy"}
        assert_allclose(
            fitted_model.predict_proba(text[:2], **order), expected.predict_proba(frame[:2])
        )


def test_four_digit_years_decide_the_century_of_the_others(tmp_path):
    frame = make_table(dates := make_dates(YEAR - 120, YEAR - 105))
    frame[::2].to_parquet(tmp_path / "typed.parquet", index=False)
    path = write_csv(make_table(dates.strftime("%d.%m.%y"))[1::2], tmp_path)
    assert_same_model(fit_model([tmp_path / "typed.parquet", path]), fit_model(frame))


def test_dates_do_not_depend_on_the_source_or_its_splits(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 1500)
    frame = make_table(make_dates(YEAR - 86, YEAR - 25)).assign(month=MONTHS)
    text = frame.assign(x=frame.x.dt.strftime("%m/%d/%y"), month=MONTHS.strftime("%m.%Y"))
    expected, sources = fit_model(frame), write_sources(text, tmp_path)
    for source in sources if backend == "threads" else sources[1:2]:
        assert_same_model(fit_model(source, partition="column"), expected)


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (["007", "010", "000"], [7, 10, 0]),
        (["1.50", "2.00", "0.25"], [1.5, 2, 0.25]),
        (["TRUE", "FALSE"], [True, False]),
    ],
)
def test_typed_values_match_the_levels_of_a_text_file(text, typed):
    model = fit_model(make_table(text), categorical="x", C=np.inf)
    assert_allclose(model.predict_proba(make_table(typed)), model.predict_proba(make_table(text)))


def test_typed_value_that_matches_two_levels_is_unseen(caplog):
    fit_model(make_table(["007", "07"]), categorical="x").predict(make_table([7]))
    assert f"{ROW_COUNT} values not seen in training" in caplog.text
