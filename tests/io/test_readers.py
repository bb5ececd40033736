"""The cells, rows and errors of workbooks, JSON Lines, columnar files and archives."""

import io
import json
import re
import zipfile
from datetime import date, datetime, time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from dist_logreg import train
from dist_logreg.io.batches import read_splits
from dist_logreg.io.files import find_files
from dist_logreg.io.formats import inspect_file
from dist_logreg.io.options import ReadOptions, SchemaHints
from tests.io.support import read_file_batches, read_rows

pytestmark = pytest.mark.usefixtures("working_directory")


def inspect_path(path, hints=None):
    [file] = find_files([path], None)
    return inspect_file(file, ReadOptions(), hints or SchemaHints())


def write_workbook(**sheets):
    with xlsxwriter.Workbook("a.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row):
                    if cell == "#DIV/0!":
                        sheet.write_formula(row_index, column_index, "=1/0", None, cell)
                    else:
                        sheet.write(row_index, column_index, cell)


def test_workbook_cells_and_row_numbers():
    write_workbook(
        empty=[],
        data=[
            [],
            ["Sales report"],
            ["amount\n(net)", "day", "note"],
            [1.5, date(2024, 1, 31), 'a "b", c'],
            [],
            ["#DIV/0!", datetime(2024, 2, 1, 10, 30), 7],
            ["2", date(2024, 3, 1), True],
            [1e-7, date(2024, 3, 1), time(6)],
        ],
    )
    assert read_rows("a.xlsx") == [
        ("1.5", "2024-01-31", 'a "b", c'),
        (None, "2024-02-01 10:30:00", "7"),
        ("2", "2024-03-01", "True"),
        ("1e-07", "2024-03-01", "0.25"),
    ]
    inspected = inspect_path("a.xlsx", SchemaHints(keeps_empty_rows=True))
    [batch] = read_file_batches(inspected, ["day"], 1 << 20)
    assert list(map(batch.locations.format_location, range(len(batch.locations)))) == [
        f"a.xlsx, sheet 'data', row {number}" for number in range(4, 9)
    ]


def test_one_of_several_sheets_must_be_selected():
    write_workbook(first=[["a", "b"], [1, 2]], second=[["a", "b"], [3, 4]])
    with pytest.raises(ValueError, match="Select one of 'first', 'second' with `sheet`"):
        read_rows("a.xlsx")
    for sheet in "second", 1, "1":
        assert read_rows("a.xlsx", sheet=sheet) == [("3", "4")]
    with pytest.raises(ValueError, match="has no sheet 2"):
        read_rows("a.xlsx", sheet=2)
    Path("a.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="`sheet` does not apply"):
        read_rows("a.csv", sheet=0)


@pytest.mark.parametrize("column_index", [9, 16_383])
def test_small_workbook_with_a_huge_sheet_is_refused(column_index):
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write(1_048_575, column_index, 1)
    with pytest.raises((ValueError, OSError), match="limit"):
        read_rows("a.xlsx")


@pytest.mark.parametrize("block_bytes", [1, 40, 1 << 20])
def test_json_types_are_independent_of_the_blocks(monkeypatch, block_bytes):
    monkeypatch.setattr("dist_logreg.io.readers.json_lines._BLOCK_BYTES", block_bytes)
    objects = [
        {"x": 1, "code": 7, "user": None, "id": 2**64 + 1},
        {"code": "A7", "x": 2.5, "day": "2024-01-31T10:00:00"},
        {},
        {"user": {"age": 3, "city": {"name": "Köln"}}, "code": True, "x": None, "id": 5},
    ]
    Path("a.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, objects)))
    names = ["x", "code", "id", "day", "user.age", "user.city.name"]
    inspected = inspect_path("a.jsonl")
    assert sorted(inspected.header.names) == sorted(names)
    table = pa.concat_tables(batch.table for batch in read_file_batches(inspected, names, 50))
    assert table.to_pydict() == {
        "x": [1, 2.5, None, None],
        "code": ["7", "A7", None, "true"],
        "id": [str(2**64 + 1), None, None, "5"],
        "day": [None, "2024-01-31T10:00:00", None, None],
        "user.age": [None, None, None, 3],
        "user.city.name": [None, None, None, "Köln"],
    }


def serialize_ipc(create_writer):
    table, sink = pa.table({"a": range(100), "b": ["text"] * 100}), io.BytesIO()
    with create_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": 2}\n{"a": ', "a.data, line 4: invalid JSON"),
        (b'{"a": 1}\n{"a": 2}{"a": 3}\n', "a.data, line 2: invalid JSON"),
        (b'{"a": 1}\n[2]\n', "a.data, line 2: a row must be a JSON object"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', "a.data, line 2: the text is not valid UTF-8"),
        (b'{\n  "a": 1\n}\n', "Each line must hold one complete object"),
        (b'[{"a": 1}, {"a": ', "a.data is not valid JSON"),
        (json.dumps(dict.fromkeys(range(10_001), 1)).encode(), "more than 10,000 different keys"),
        (serialize_ipc(pa.ipc.new_file)[:-20], "not a valid Arrow IPC file"),
        (serialize_ipc(pa.ipc.new_stream)[:-200], "cannot read a.data"),
    ],
    ids=range(9),
)
def test_damaged_file_is_reported_with_the_cause(content, message):
    Path("a.data").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        read_rows("a.data")


@pytest.mark.parametrize("part_count", [1, 2, 3, 100])
def test_parts_of_a_row_group_have_every_row_once(small_batches, part_count):
    table = pa.table({"number": range(2003), "text": [f"t{index % 7}" for index in range(2003)]})
    pq.write_table(table, "a.parquet", row_group_size=1900)
    splits = list(inspect_path("a.parquet").create_splits(table.column_names, 3000, part_count))
    assert len(splits) > min(part_count, 7)
    batches = list(read_splits(split for split, _ in splits))
    assert [row for batch in batches for row in batch.table.to_pylist()] == table.to_pylist()
    assert batches[-1].locations.format_location(len(batches[-1].table) - 1).endswith("row 2003")


def test_only_dictionary_encoded_strings_are_read_as_dictionaries():
    numbers = np.arange(20_000)
    table = pa.table({"level": (numbers % 9).astype(str), "unique": numbers.astype(str)})
    pq.write_table(table, "a.parquet", dictionary_pagesize_limit=1000)
    [batch] = read_file_batches(inspect_path("a.parquet"), table.column_names, 1 << 20)
    assert list(map(pa.types.is_dictionary, batch.table.schema.types)) == [True, False]


def create_zip(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in members.items():
            zip_file.writestr(name, content)
    return sink.getvalue()


def test_archives_beyond_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr("dist_logreg.io.archives.MIN_BYTE_LIMIT", 1000)
    monkeypatch.setattr("dist_logreg.io.archives.MAX_MEMBERS", 5)
    nested = create_zip({"a.csv": "a,b\n1,2\n"})
    for _ in range(3):
        nested = create_zip({"a.zip": nested})
    Path("a.zip").write_bytes(nested)
    assert read_rows("a.zip") == [("1", "2")]
    for name, members, message in [
        ("a.zip", {"a.zip": nested}, "nested more than 4 deep"),
        ("a.zip", {f"{index}.csv": "a\n1\n" for index in range(6)}, "more than 5 members"),
        ("a.zip", {"a.csv": "1\n" * 500_000}, "expands to more than"),
        ("a.xlsx", {"xl/workbook.xml": " " * 1_000_000}, "expands to more than"),
    ]:
        Path(name).write_bytes(create_zip(members))
        with pytest.raises(ValueError, match=message):
            read_rows(name)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "body", ["1.5|x\n2|y\n", '"1,5"|x\n', "1|x|\n2|y|\n", "---|---\n1|x\n", '1|"x\\"y"\n3|z']
)
def test_metadata_of_a_sibling_does_not_change_the_result(separator, body):
    Path("a.csv").write_text("size|name\n0.5|a\n1.25|b\n".replace("|", separator))
    Path("b.csv").write_text(f"size|name\n{body}".replace("|", separator))
    [file], hints = find_files(["b.csv"], None), SchemaHints(sibling_columns=("size", "name"))
    results = []
    for sibling in None, inspect_path("a.csv"):
        inspected = inspect_file(file, ReadOptions(), hints, sibling)
        [batch] = read_file_batches(inspected, ["size", "name"], 1 << 20)
        results.append((batch.table.to_pylist(), batch.decimal or "."))
    assert results[0] == results[1]


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ("[\n", "]")])
def test_deeply_nested_json_is_refused(opening, closing):
    first_line = json.dumps({"a": '\\"' + "[" * 200 + "\\"})
    Path("a.jsonl").write_text(f'{first_line}\n{{"a":{opening * 50_000}1{closing * 50_000}}}\n')
    reason = "invalid JSON" if "\n" in opening else "arrays and objects are nested more than 100"
    with pytest.raises(ValueError, match=f"line 2: {reason}"):
        read_rows("a.jsonl")


def test_long_type_is_truncated_in_a_message():
    Path("a.jsonl").write_text("".join(f'{{"y":{y},"a":{"[" * 99}1{"]" * 99}}}\n' for y in (0, 1)))
    with pytest.raises(ValueError, match=r"holds list<.{,80}, not numbers"):
        train("a.jsonl", "y")


@pytest.mark.parametrize(
    ("stop", "copy_count", "expected"),
    [(None, 1, None), (-8, 1, "may be truncated"), (None, 2, "after the end-of-stream marker")],
)
def test_ipc_stream_that_may_lack_rows_has_a_notice(stop, copy_count, expected):
    # The bytes of these values equal the marker.
    table, sink = pa.table({"x": pa.array([-1, 0], pa.int32())}), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    Path("a.arrows").write_bytes(sink.getvalue()[:stop] * copy_count)
    notices = inspect_path("a.arrows").reader.notices
    assert [expected in notice for notice in notices] == [True] * bool(expected)
    assert read_rows("a.arrows") == [(-1,), (0,)]


@pytest.mark.parametrize(
    ("first_cell", "last_rows", "row_count", "footer_count"),
    [
        (1, [[], ["Source: census"], [], ['In "thousands", rounded']], 0, 2),
        (1, [["Source: census"]], 0, 1),
        (1, [[], ["Preliminary"]], 0, 1),
        ("Oslo", [["Bergen"], [], ["Source: census"]], 1, 1),
        (1, [[], [7]], 2, 0),
        (1, [[], ["NA"]], 2, 0),
        (1, [["not known"]], 1, 0),
        (1, [[], ["Source: census"], [1, 2, 3]], 3, 0),
        ("Oslo", [[], ["New York"]], 2, 0),
        ("Oslo", [["Re: hello"]], 1, 0),
    ],
)
def test_workbook_footer_is_skipped(first_cell, last_rows, row_count, footer_count):
    write_workbook(data=[["a", "b", "c"], *[[first_cell, 2, 3]] * 4, *last_rows])
    inspected = inspect_path("a.xlsx", SchemaHints(keeps_empty_rows=True))
    [batch] = read_file_batches(inspected, ["a"], 1 << 20)
    assert (len(batch.locations), len(batch.footer)) == (4 + row_count, footer_count)
