"""Generated files are read back with the same values and line numbers, at any split size."""

import csv
import io

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

from dist_logreg.io import parsers
from dist_logreg.io.files import find_files
from dist_logreg.io.formats import inspect_file
from dist_logreg.io.options import ReadOptions, SchemaHints
from tests.io.support import read_file_batches


def read_batches(content, split_bytes, selected_columns, **options):
    fsspec.filesystem("memory").pipe("/round-trip", content)
    [file] = find_files(["memory://round-trip"], None)
    hints = SchemaHints(tuple(selected_columns))
    inspected_file = inspect_file(file, ReadOptions(**options), hints)
    return read_file_batches(inspected_file, selected_columns, split_bytes)


@given(
    rows=st.lists(
        st.lists(st.text('ab"\n,; é字', max_size=6), min_size=2, max_size=2),
        min_size=1,
        max_size=25,
    ),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "gbk", "utf-16"]),
    split_bytes=st.integers(3, 80),
)
def test_delimited_text_round_trip(rows, separator, line_end, quoting, encoding, split_bytes):
    text, lines = io.StringIO(), []
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerow(["n", "p", "q"])
    for number, row in enumerate(rows):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([number, *row])
    batches = read_batches(
        text.getvalue().encode(encoding),
        split_bytes,
        ["q", "p"],
        separator=separator,
        encoding=encoding,
    )
    actual_rows = [
        [row["p"] or "", row["q"] or ""] for batch in batches for row in batch.table.to_pylist()
    ]
    assert actual_rows == rows
    assert [
        line
        for batch in batches
        for _, line_numbers in batch.locations.segments
        for line in line_numbers
    ] == lines


@given(
    rows=st.lists(
        st.dictionaries(
            st.integers(0, 40), st.floats(allow_nan=False, allow_infinity=False), min_size=1
        ),
        min_size=1,
        max_size=12,
    ),
    delimiter=st.sampled_from([" ", "\t", "  "]),
    line_end=st.sampled_from(["\n", " \r\n", " # 1:2\n\n"]),
    split_bytes=st.integers(5, 200),
)
def test_libsvm_values_equal_scikit_learns(rows, delimiter, line_end, split_bytes):
    lines = (
        delimiter.join([f"{k:+}", *(f"{j}:{x!r}" for j, x in sorted(row.items()))])
        for k, row in enumerate(rows)
    )
    content = line_end.join(lines).encode()
    X, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
    [batch] = read_batches(content, split_bytes, [])
    assert not (scipy.sparse.csr_array(X) != batch.matrix).nnz
    assert list(map(float, batch.table["label"].to_pylist())) == y.tolist()


@given(
    values=st.lists(st.integers(-9, 9), min_size=1, max_size=40),
    row_group_size=st.integers(1, 9),
    split_bytes=st.integers(1, 200),
)
def test_parquet_round_trip(values, row_group_size, split_bytes):
    frame = pd.DataFrame({"x": values, "t": list(map(str, values))})
    batches = read_batches(frame.to_parquet(row_group_size=row_group_size), split_bytes, ["t", "x"])
    assert [row for batch in batches for row in batch.table.to_pylist()] == frame.to_dict("records")
    assert (
        batches[-1]
        .locations.format_location(len(batches[-1].locations) - 1)
        .endswith(f"row {len(values)}")
    )


@given(
    values=st.lists(st.floats(-1e12, 1e12), min_size=1),
    group=st.sampled_from(["", " ", "'", "other mark"]),
    mark=st.sampled_from(".,"),
)
def test_grouped_numbers_round_trip(values, group, mark):
    group = ".,".replace(mark, "") if group == "other mark" else group
    text = [f"{value:_.2f}".replace(".", mark).replace("_", group) for value in values]
    assert parsers.parse_numbers(pa.array(text))[mark == ","].tolist() == [
        round(value, 2) for value in values
    ]


@pytest.mark.parametrize("text", ["31/02/2024", "2024-13-01", "1.2.10", "12 Monkeys 1995", "10-12"])
def test_invalid_dates_parse_as_nan(text):
    assert np.isnan(parsers.parse_dates(pa.array([text]))).all()
