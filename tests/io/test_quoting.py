"""Every row is read, whichever convention for quotes the writer followed."""

import csv
import gzip
import io
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg import train
from dist_logreg.io.text.quoting import MAX_RECORD_BYTES, UNCLOSED, Dialect, scan_records
from tests.io.support import read_rows
from tests.table_support import assert_same_model, make_customers

pytestmark = pytest.mark.usefixtures("working_directory")
HEADER = "number", "item", "y"


def build_rows(items, row_count=40):
    """One row in five has one of `items`."""
    return [
        (str(index), "desk" if index % 5 else items[index // 5 % len(items)], "ab"[index % 2])
        for index in range(row_count)
    ]


def format_as_spark(rows):
    def format_value(value):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(value) & set('",\n') else value

    return "".join(",".join(map(format_value, row)) + "\n" for row in [HEADER, *rows])


def format_unquoted(rows, separator):
    return "".join(separator.join(row) + "\n" for row in [HEADER, *rows])


def format_with_csv_module(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([HEADER, *rows])
    return text.getvalue()


def assert_reads_as(text, expected_rows):
    Path("data.txt").write_bytes(text.encode())
    Path("data.txt.gz").write_bytes(gzip.compress(text.encode()))
    assert read_rows("data.txt") == expected_rows
    assert read_rows("data.txt", split_bytes=37) == expected_rows
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dist_logreg.io.batches.BATCH_BYTES", 61)
        assert read_rows("data.txt.gz") == expected_rows


@pytest.mark.parametrize(
    "items",
    [['15"'], ['"a", "b"'], ['a",b'], ['a"\nb'], ['15"', "C:\\a, b\\", "C:\\a"], ['{"a":"b\\"c"}']],
)
def test_backslash_escapes(items):
    rows = build_rows(items)
    assert_reads_as(format_as_spark(rows), rows)


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_backslash_escapes_from_the_csv_module(quoting):
    rows = build_rows(['15"', 'a, "b"'])
    text = format_with_csv_module(rows, quoting=quoting, doublequote=False, escapechar="\\")
    assert_reads_as(text, rows)


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
@pytest.mark.parametrize("item", ["C:\\a,b\\", 'a\\"b', "\\\\host, a", "Hi, Bob\nthanks, Al", ","])
def test_rfc_4180_values_are_unchanged(item, quoting):
    rows = build_rows([item])
    assert_reads_as(format_with_csv_module(rows, quoting=quoting), rows)


@pytest.mark.parametrize("separator", "\t,|")
@pytest.mark.parametrize(
    "items",
    [
        ['"lamp'],
        ['"lamp', '15"'],
        ['"'],
        ['"Big" lamp', '"a" and "b"', '"lamp"'],
        ['"a'] + ["b"] * 9,
    ],
)
def test_stray_quotes_are_text(items, separator):
    rows = build_rows(items)
    assert_reads_as(format_unquoted(rows, separator), rows)


@pytest.mark.parametrize("writer", ["spark", "unquoted"])
def test_first_quote_after_the_sampled_head(monkeypatch, writer):
    monkeypatch.setattr("dist_logreg.io.formats._HEAD_BYTES", 200)
    rows = build_rows(["desk"]) + build_rows(['"lamp', '15"', '"a" b'])
    text = format_as_spark(rows) if writer == "spark" else format_unquoted(rows, "\t")
    assert_reads_as(text, rows)


def test_quoted_title_above_quoted_rows():
    rows = build_rows(["lamp"], row_count=4)
    text = format_with_csv_module(rows, quoting=csv.QUOTE_ALL)
    assert_reads_as('"Sales, March"\n' + text, rows)


@pytest.mark.parametrize(
    ("quoting", "last_row", "message"),
    [
        (csv.QUOTE_ALL, '"40","desk","a', "a quote is never closed"),
        (csv.QUOTE_ALL, '"40","desk,a\n"41","desk","b"\n', "a quote is never closed"),
        (csv.QUOTE_MINIMAL, '40,"desk,a"\n', "the row has 2 fields"),
    ],
)
def test_malformed_row_is_an_error(quoting, last_row, message):
    text = format_with_csv_module(build_rows(["lamp"]), quoting=quoting)
    Path("data.csv").write_bytes((text + last_row).encode())
    with pytest.raises(ValueError, match=f"data.csv, line 42: {message}"):
        read_rows("data.csv")


@given(
    items=st.lists(st.text('a"\\\n, ', min_size=1, max_size=6), min_size=1, max_size=8),
    split_bytes=st.integers(3, 80),
)
def test_spark_round_trip(items, split_bytes):
    rows = build_rows(['15"', *items], row_count=5 * len(items) + 5)
    fsspec.filesystem("memory").pipe("/spark.csv", format_as_spark(rows).encode())
    assert read_rows("memory://spark.csv", split_bytes, separator=",") == rows


@pytest.mark.usefixtures("small_batches", "backend")
def test_model_from_stray_quotes():
    frame = make_customers().replace({"basic": '"basic', "pro max": 'pro 15"'})
    frame.to_csv("data.tsv", sep="\t", index=False, quoting=csv.QUOTE_NONE)
    assert_same_model(train("data.tsv", "left", tol=1e-10), train(frame, "left", tol=1e-10))


def test_oversized_unclosed_record_without_a_line_end_is_flagged():
    buffer = bytearray(b'1,"').ljust(MAX_RECORD_BYTES + 1, b"a")
    scan = scan_records(
        np.frombuffer(buffer, np.uint8), ord(","), Dialect(requires_quoting=True), is_last=False
    )
    assert (scan.ends.tolist(), scan.flags.tolist()) == ([len(buffer)], [UNCLOSED])
