"""Which lines of a delimited file are rows: headers, repeated headers and empty rows."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import train
from dist_logreg.io.options import SchemaHints
from tests.io.support import read_rows
from tests.table_support import make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
FRAME = make_customers(60)


@pytest.mark.parametrize("columns", [list(FRAME), ["plan", "town", "left"]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
        {"lineterminator": "\r\n", "sep": ";"},
    ],
)
@pytest.mark.parametrize("extension", ["csv", "csv.gz"])
def test_repeated_headers_are_skipped(columns, options, extension):
    frame, shards = FRAME[columns], []
    for shard in frame[:0], frame[:20], frame[:0], frame[20:]:
        shard.to_csv(f"shard.{extension}", index=False, **options)
        shards.append(Path(f"shard.{extension}").read_bytes())
    Path(f"all.{extension}").write_bytes(b"".join(shards))
    frame.to_csv("clean.csv", index=False)
    assert read_rows(f"all.{extension}", split_bytes=300) == read_rows("clean.csv")


def test_reordered_header_is_an_error():
    Path("data.csv").write_text("plan,y\nbasic,no\npro,yes\ny,plan\nno,basic\n")
    with pytest.raises(ValueError, match="line 4: the header is repeated with its columns in"):
        read_rows("data.csv")


@pytest.mark.parametrize("lines", [["0,1,2", "0,1,2", "1,1,0"], ["a,y", "a,n", "b,y", "a,y"]])
def test_data_row_that_equals_the_header_is_kept(lines):
    Path("data.csv").write_text("\n".join(lines))
    assert read_rows("data.csv", header=True) == [tuple(line.split(",")) for line in lines[1:]]


@pytest.mark.parametrize("lines", [["a", "b", "a"], ["a", "a"], ["a,yes", "b,no"] * 3])
def test_no_header_when_the_first_row_recurs_as_data(lines):
    Path("data.csv").write_text("\n".join(lines))
    assert read_rows("data.csv") == [tuple(line.split(",")) for line in lines]


@pytest.mark.parametrize("header", ["", "label\ttext\n", "spam\ttext\n"])
@pytest.mark.parametrize("row_count", [4, 50])
def test_header_is_detected_in_a_file_of_labels_and_text(header, row_count):
    rows = [(("spam", "ham")[index % 2], f"message number {index}") for index in range(row_count)]
    Path("data.tsv").write_text(header + "".join(f"{label}\t{text}\n" for label, text in rows))
    assert read_rows("data.tsv") == rows


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [
        ("x\n\n1\n" + " \n" * 30 + '2\n""\n' + "\n" * 30, [None, "1", *[None] * 30, "2", None]),
        ("\r\n1\r\n\r\n2\r\n", [None, "1", None, "2"]),
        ("x\n1,5\n\n2,5\n3,5\n", ["1,5", None, "2,5", "3,5"]),
        ("x,z\n,\n\n1,a\n" + ",\n" * 30 + '"",""\n,,\n', [None, "1", *[None] * 32]),
    ],
    ids=["one column", "no header", "decimal commas", "two columns"],
)
@pytest.mark.parametrize("split_bytes", [7, 1000])
def test_empty_rows_at_prediction(monkeypatch, text, expected_values, split_bytes):
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", split_bytes)
    names = ("x", "z") if "z" in text else ("x",)
    hints = SchemaHints(names, ((*names, "y"), names), keeps_empty_rows=True)
    Path("data.csv").write_bytes(text.encode())
    Path("data.csv.gz").write_bytes(gzip.compress(text.encode()))
    for path in "data.csv", "data.csv.gz":
        assert [row[0] for row in read_rows(path, split_bytes, hints)] == expected_values


@pytest.mark.parametrize("columns", [["income"], ["income", "plan"]])
@pytest.mark.usefixtures("small_batches", "backend")
def test_predictions_are_aligned_with_empty_rows(columns):
    frame = make_customers(900)[[*columns, "left"]]
    model = train(frame, "left")
    frame.loc[frame.income.isna() | (frame.index % 7 == 0)] = np.nan
    frame = frame.loc[: frame.income.last_valid_index()]
    Path("new.csv").write_text(frame[columns].to_csv(index=False).replace('""', ""))
    assert_allclose(model.predict_proba("new.csv"), model.predict_proba(frame))
    model.write_predictions("new.csv", "out.csv", id="income")
    assert_allclose(pd.read_csv("out.csv").income, frame.income)


def test_file_of_one_short_row_is_not_empty():
    Path("1.csv").write_text("5\n")
    Path("2.csv").write_text("\r\n")
    Path("3.csv").write_text("17\n")
    assert read_rows("*.csv") == [("5",), ("17",)]


@pytest.mark.parametrize("split_bytes", [8, 20, 1000])
def test_lone_carriage_returns_count_as_lines_in_every_split(split_bytes):
    # Python's csv module writes CR CR LF on Windows if the file is opened without newline="".
    rows = [(str(index), "2", "3") for index in range(6)]
    lines = ["Title", "Subtitle", "a,b,c", *map(",".join, rows)]
    Path("data.csv").write_bytes("\r\r\n".join(lines).encode())
    assert read_rows("data.csv", split_bytes) == rows
    Path("data.csv").write_bytes(b"a,b\n" + b'1,"x\ry"\n' * 10 + b"1,2,3\n")
    with pytest.raises(ValueError, match="line 22: the row has 3 fields"):
        read_rows("data.csv", split_bytes)
