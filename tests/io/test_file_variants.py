"""A variant of a clean CSV file gives the same model, or an error that names the cause."""

import bz2
import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load, train
from tests.table_support import assert_same_model, get_coefficients, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers()
CLEAN_CSV = FRAME.to_csv(index=False)
EUROPEAN_CSV = FRAME.to_csv(index=False, sep=";", decimal=",")


def train_model(data, label="left", **options):
    return train(data, label, tol=1e-10, **options)


def write_file(directory, content, name="data.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def format_with_income(format_income, separator=",", **options):
    income = FRAME.income.map(format_income, na_action="ignore")
    return FRAME.assign(income=income).to_csv(index=False, sep=separator, **options)


VARIANTS = {
    "semicolons and decimal commas": EUROPEAN_CSV,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "Windows-1252": CLEAN_CSV.encode("cp1252"),
    "UTF-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "a title": "Customers, as of March\nExported by the shop\n\n" + CLEAN_CSV,
    "a padded title": "Customers;;;;;\n;;;;;\n" + EUROPEAN_CSV,
    "Excel's separator line": "sep=;\n" + EUROPEAN_CSV,
    "empty rows": CLEAN_CSV.replace("yes\n", "yes\n\n,,,,,\n  \n"),
    "no last line end": CLEAN_CSV.rstrip(),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "spaces before quotes": FRAME.to_csv(index=False, quoting=1).replace('","', '", "'),
    "an unnamed index": FRAME.to_csv(),
    "a separator at each line's end": CLEAN_CSV.replace("\n", ",\n"),
    "a footer": CLEAN_CSV + "Total,400 rows,,,,\n",
    "NA": FRAME.to_csv(index=False, na_rep="NA"),
    "question marks": FRAME.to_csv(index=False, na_rep=" ?"),
    "true and false": FRAME.assign(member=FRAME.member == 1).to_csv(index=False),
    "currency": format_with_income("${:,.2f}".format),
    "points between thousands": format_with_income(
        lambda x: f"{x:_.2f}".replace(".", ",").replace("_", "."), ";"
    ),
    "labels in another case": CLEAN_CSV.replace(",yes\n", ",Yes\n", 3).replace(
        ",no\n", ", NO\n", 5
    ),
}


@pytest.fixture(scope="module")
def clean_model():
    return train_model(FRAME)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.usefixtures("small_batches")
def test_variant_gives_the_clean_model(working_directory, clean_model, variant):
    assert_same_model(
        train_model(name := write_file(working_directory, VARIANTS[variant])), clean_model
    )
    if variant not in ("a footer", "empty rows"):  # these have more rows to predict
        assert_allclose(
            clean_model.predict_proba(name), clean_model.predict_proba(FRAME), atol=1e-12
        )


@pytest.mark.parametrize(
    ("name", "compress"), [("data.csv.gz", gzip.compress), ("data.BZ2", bz2.compress)]
)
@pytest.mark.usefixtures("small_batches", "backend")
def test_compressed_file_gives_the_clean_model(working_directory, clean_model, name, compress):
    assert_same_model(
        train_model(write_file(working_directory, compress(CLEAN_CSV.encode()), name)), clean_model
    )


def test_gbk_encoding_is_detected(working_directory):
    frame = FRAME.rename(columns={"age": "年龄", "left": "是否流失"}).replace("café", "高级会员")
    name = write_file(working_directory, frame.to_csv(index=False).encode("gbk"))
    assert_same_model(train_model(name, "是否流失"), train_model(frame, "是否流失"))


@pytest.mark.parametrize(
    ("levels", "encoding"), [("女男", "gbk"), ("否是", "gbk"), (["25°C", "€5"], "cp1252")]
)
def test_encoding_is_detected_from_a_few_repeated_values(working_directory, levels, encoding):
    text = "word,y\n" + "".join(f"{levels[row % 2]},{row % 3 % 2}\n" for row in range(1000))
    assert train_model(write_file(working_directory, text.encode(encoding)), "y").terms_ == [
        f"word={w}" for w in levels
    ]


def test_detected_decimal_mark_applies_to_all_files_and_to_predictions(working_directory):
    unambiguous_path = write_file(working_directory, "size;y\n1.200,5;0\n900;1\n", "a.csv")
    ambiguous_path = write_file(working_directory, "size;y\n8.500;1\n2.000;0\n", "b.csv")
    frame = pd.DataFrame({"size": [8500, 2000, 1200.5, 900], "y": [1, 0, 0, 1]})
    train_model([ambiguous_path, unambiguous_path], "y").save("model")
    assert_same_model(model := load("model"), train_model(frame, "y"))
    assert_allclose(model.predict_proba(ambiguous_path), model.predict_proba(frame[:2]))
    with pytest.raises(ValueError, match=r"line 2, column 'size': '8.500' may .* `decimal="):
        train_model(ambiguous_path, "y")


def test_mixed_decimal_marks_in_a_column_are_an_error(working_directory):
    with pytest.raises(ValueError, match="line 4, column 'size': '3,5' is not a number"):
        train_model(write_file(working_directory, "size;y\n1.5;0\n2.5;1\n3,5;0\n"), "y")


def test_numeric_column_names_are_matched_at_prediction(working_directory):
    frame = FRAME[["left", "age", "member"]].set_axis(["left", "400", "410"], axis=1)
    frame.iloc[:, ::-1].to_csv("data.csv", index=False)
    model = train_model(frame)
    assert_allclose(model.predict_proba("data.csv"), model.predict_proba(frame))


def test_missing_header_is_detected_without_numeric_columns():
    FRAME[["left", "plan", "town"]].to_csv("data.csv", index=False, header=False)
    assert train_model("data.csv", 0).rows_["training"] == 400


def test_no_rows_are_dropped_from_files_with_few_columns(working_directory):
    two_feature_model = train_model(FRAME[["income", "plan", "left"]])
    assert (
        len(
            two_feature_model.predict(
                write_file(working_directory, ",basic\n1,basic\n,\n2,basic\n")
            )
        )
        == 4
    )
    one_feature_model = train_model(FRAME[["plan", "left"]])
    assert (
        len(one_feature_model.predict(write_file(working_directory, "plan\na|b\nc|d\na|b\n"))) == 3
    )


def format_long_column(last_value):
    values = [*map(str, np.arange(5000) % 97), last_value]
    return "size,y\n" + "".join(f"{value},{row % 2}\n" for row, value in enumerate(values))


@pytest.mark.parametrize(("last", "terms"), [("2.5", ["size"]), ("", ["size", "size=(missing)"])])
@pytest.mark.usefixtures("small_batches")
def test_integer_column_with_a_late_decimal_or_blank_is_numeric(working_directory, last, terms):
    model = train_model(write_file(working_directory, format_long_column(last)), "y")
    assert model.terms_ == terms
    assert_same_model(model, train_model(pd.read_csv("data.csv"), "y"))


@pytest.mark.parametrize("word", ["oops", "2024-01-02", "inf"])
@pytest.mark.usefixtures("small_batches", "backend")
def test_non_numeric_value_is_reported_with_its_location(working_directory, word):
    with pytest.raises(
        ValueError, match=f"data.csv, line 5002, column 'size': '?{word}'? is not a"
    ):
        train_model(write_file(working_directory, format_long_column(word)), "y")


@pytest.mark.usefixtures("small_batches", "backend")
def test_text_column_that_starts_with_numbers_keeps_leading_zeros(working_directory):
    codes = ["007", "08"] * 400 + ["a", "b", "NA"] * 400
    model = train_model(
        write_file(
            working_directory, "code,y\n" + "".join(f"{c},{k % 2}\n" for k, c in enumerate(codes))
        ),
        "y",
    )
    assert model.terms_ == ["code=007", "code=08", "code=NA", "code=a", "code=b"]


def test_codes_in_a_categorical_column_stay_text(working_directory):
    name = write_file(working_directory, "code,y\n" + "007,0\n7,1\n10,1\n10.0,0\n" * 5)
    assert train_model(name, "y", categorical="code").terms_ == ["code=007", "code=7", "code=10"]


def test_only_a_blank_is_missing_in_a_text_column(working_directory):
    name = write_file(working_directory, "pain,y\n" + "None,0\n,1\nNA,1\nmild,0\n Mild ,1\n" * 5)
    assert train_model(name, "y").terms_ == [
        "pain=(missing)",
        "pain=Mild",
        "pain=NA",
        "pain=None",
        "pain=mild",
    ]


def test_files_are_matched_by_header(working_directory, clean_model, backend):
    FRAME[:150].to_csv("a.csv", index=False)
    FRAME[150:].iloc[:, ::-1].rename(columns={"age": " A GE"}).to_csv("b.csv", index=False, sep=";")
    assert_same_model(train_model(["a.csv", "b.csv"]), clean_model)
    FRAME[150:].drop(columns="plan").to_csv("b.csv", index=False)
    for files in ["a.csv", "b.csv"], ["b.csv", "a.csv"]:
        with pytest.raises(ValueError, match=r"b\.csv has no column 'plan'"):
            train_model(files)
        assert_same_model(train_model(files, drop="plan"), train_model(FRAME, drop="plan"))


def test_exact_column_name_takes_precedence():
    frame = FRAME.assign(AGE=-FRAME.income.fillna(0))
    model = train_model(frame)
    assert_allclose(model.predict_proba(frame.iloc[:, ::-1]), model.predict_proba(frame))
    with pytest.raises(ValueError, match="has no column 'AGE'"):
        model.predict(FRAME)


@pytest.mark.usefixtures("small_batches", "backend")
def test_quoted_newlines_across_splits():
    notes = ['a\n1,2,3,"x",t1,no\n' * 9, "b\r\nb", 'five " inches', "c" * 4000 + "\n" + "c" * 4000]
    frame = FRAME.assign(plan=np.random.default_rng(0).choice(notes, 400, p=[0.5, 0.3, 0.19, 0.01]))
    frame.to_csv("data.csv", index=False)
    model = train_model("data.csv")
    assert model.rows_["training"] == 400
    assert_same_model(model, train_model(frame))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("1,2,3", "the row has 3 fields"),
        ("1,2,3,a,t1,no,7", "the row has 7 fields"),
        ('1,2,3,a,t1,"no', "a quote is never closed"),
    ],
)
@pytest.mark.usefixtures("small_batches", "backend")
def test_malformed_row_is_reported_with_its_line(working_directory, row, problem):
    lines = (
        CLEAN_CSV.replace("basic", '"two\nlines"', 7).replace("yes\n", "yes\n\n", 4).splitlines()
    )
    with pytest.raises(ValueError, match=f"data.csv, line 351: {problem}"):
        train_model(write_file(working_directory, "\n".join([*lines[:350], row, *lines[350:]])))


@pytest.mark.parametrize("options", [{"header": False}, {}])
@pytest.mark.parametrize("label", [0, "0", -6])
def test_no_header_and_a_label_by_position(clean_model, label, options):
    frame = FRAME.iloc[:, ::-1]
    frame.to_csv("data.csv", index=False, header=False)
    frame.iloc[:, 1:].to_csv("new.csv", index=False, header=False)
    model = train_model("data.csv", label, **options)
    for name in "data.csv", "new.csv":
        assert_allclose(model.predict_proba(name), clean_model.predict_proba(FRAME), atol=1e-8)


TIMESTAMPS = pd.Timestamp("2023-12-20 14:30") + pd.to_timedelta(FRAME.age * 3, "D")


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT15:30:00+01:00",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%b %d, %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_dates_are_converted_to_days(date_format):
    days = (TIMESTAMPS - pd.Timestamp(0)) / pd.Timedelta(days=1)
    FRAME.assign(age=TIMESTAMPS.dt.strftime(date_format)).to_csv("data.csv", index=False)
    model = train_model("data.csv")
    assert_same_model(model, train_model(FRAME.assign(age=days)), 1e-5)
    assert_allclose(
        model.predict_proba(FRAME.assign(age=TIMESTAMPS)), model.predict_proba("data.csv")
    )


def test_ambiguous_value_is_an_error_unless_an_option_resolves_it(working_directory):
    dates = write_file(
        working_directory, "day,y\n" + "01/02/2024,0\n03/02/2024,1\n01/02/2024,1\n", "dates.csv"
    )
    with pytest.raises(ValueError, match=r"line 2, column 'day': '01/02/2024' may .* `date_order="):
        train_model(dates, "y")
    sizes = write_file(working_directory, "size;y\n" + "1,250;0\n2,500;1\n2,500;0\n", "sizes.csv")
    with pytest.raises(ValueError, match=r"line 2, column 'size': '1,250' may .* `decimal="):
        train_model(sizes, "y")
    dmy, mdy = (
        get_coefficients(train_model(dates, "y", date_order=o))["day"] for o in ("dmy", "mdy")
    )
    comma, point = (
        get_coefficients(train_model(sizes, "y", decimal=mark))["size"] for mark in ",."
    )
    assert (dmy / mdy, comma / point) == pytest.approx((30, 1000))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", b"", "data.csv is empty"),
        ("data.csv", b"x,left\n", "data.csv has no rows"),
        ("data.csv", b"x,x,left\n1,2,0\n", "2 columns named 'x'"),
        ("data.csv", b"x,lefts\n1,0\n", "no column 'left'. Did you mean 'lefts'?"),
        (
            "data.csv",
            b"x,left\n" + b"1,0\n2,1\n" * 600_000 + b"\xe9,1\n",
            "line 1200002: the text is not valid utf-8",
        ),
        ("data.csv", b"x,left\n1," + b"a" * (65 << 20), "line 2: the row is longer than 64 MB"),
        ("data.xlsx", b"PK\3\4\0\0\0\x08" * 99, "cannot read data.xlsx: File is not a zip file"),
        ("data.bin", b"\1\2\3\4\0\0\0\x08" * 99, "is not CSV, Parquet, Arrow IPC, JSON Lines"),
        ("data.csv", b"x,left\na\0b,1\n", "it contains NUL bytes"),
        ("data.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-20], "cannot read data.csv.gz"),
        ("data.parquet", FRAME.to_parquet()[:-20], "data.parquet: it is not a valid Parquet file"),
    ],
    ids=range(11),
)
def test_invalid_file_is_reported_with_the_cause(working_directory, name, content, message):
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        train_model(write_file(working_directory, content, name))
