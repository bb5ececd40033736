"""The bit-mask kernels and the string index, against Python's csv module and dictionaries."""

import csv
import io

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg.io.string_index import StringIndex, encode_strings
from dist_logreg.io.text import quoting
from dist_logreg.io.text.fields import split_fields
from dist_logreg.io.text.records import Records

# The long values cross the boundaries of words and of 64-byte masks.
cells = st.one_of(
    st.text('ab,"\r\n é', max_size=5),
    st.text("abc", max_size=20),
    st.builds(lambda length, end: "x" * length + end, st.integers(55, 140), st.text('"a,')),
)


@given(
    st.integers(2, 5).flatmap(
        lambda width: st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1)
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_fields_equal_those_that_were_written(rows, line_end, quote_mode):
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=line_end, quoting=quote_mode).writerows(rows)
    data = np.frombuffer(bytearray(text.getvalue(), "utf-8"), np.uint8)
    scan = quoting.scan_records(data, ord(","), quoting.Dialect(0, True, len(rows[0])), True)
    records = Records(data, scan.ends, scan.line_offsets[:-1], scan.field_counts)
    indices = list(reversed(range(len(rows[0]))))
    for index, column in zip(indices, split_fields(records, ord(","), indices), strict=True):
        column.validate(full=True)
        assert column.to_pylist() == [row[index] or None for row in rows]


@given(
    st.lists(st.sampled_from(['"', ",", "\n", "\r", " ", "a", "a" * 61, '"a",b\n']), max_size=30)
)
def test_bit_masks_find_the_records_that_the_state_machine_finds(parts):
    data = np.frombuffer(bytearray("".join(parts), "utf-8"), np.uint8)
    dialect = quoting.Dialect(field_count=2)
    actual = quoting.scan_records(data, ord(","), dialect, False)
    expected = quoting._scan_records(data, ord(","), *dialect, False, True, len(data))
    for actual_array, expected_array in zip(actual[:4], expected, strict=False):
        np.testing.assert_array_equal(actual_array, expected_array)
    rewritten = expected[4] & quoting.NEEDS_REWRITE
    np.testing.assert_array_equal(actual.flags & quoting.NEEDS_REWRITE, rewritten)


strings = st.lists(st.text("a\0é", max_size=3) | st.text("ab", min_size=7, max_size=18))


@given(strings, strings, st.sampled_from([pa.string(), pa.large_string()]))
def test_string_index_equals_a_dictionary(values, queries, string_type):
    array = pa.array(["sliced away", *values], string_type)[1:]
    expected = {value: code for code, value in enumerate(dict.fromkeys(values))}
    codes, levels = encode_strings(array)
    assert levels.to_pylist() == list(expected)
    assert codes.tolist() == [expected[value] for value in values]
    found = StringIndex(array).find_codes(pa.array(queries + values, string_type))
    assert found.tolist() == [expected.get(value, -1) for value in queries + values]


def test_string_index_grows():
    numbers = np.random.default_rng(0).integers(10**6, 10**10, 20_000).repeat(2)
    array = pa.array(numbers).cast(pa.string())
    codes, levels = encode_strings(array)
    assert len(levels) == len(np.unique(numbers))
    assert levels.take(codes).to_pylist() == array.to_pylist()
