"""Replace the values that the option `na_values` lists with nulls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.io.batches import InputBatch, is_string_type

_MAX_FRACTION_DIGITS = 8  # -999 also matches the text -999.0, up to this many fraction digits
_MAX_EXPONENT = 308  # of a float64


def mask_na_values(batch: InputBatch, na_values: Sequence[str]) -> InputBatch:
    """Return `batch` with a null for each value that equals one of `na_values`.

    Text is compared after trimming. A number matches in a numeric column too.
    """
    if not na_values:
        return batch
    numbers = parse_na_numbers(na_values)
    spellings = list_na_spellings(na_values, batch.decimal or ".")
    columns = [
        pa.chunked_array(
            [_mask_array(chunk, list(spellings), numbers) for chunk in column.chunks], column.type
        )
        for column in batch.table.columns
    ]
    return replace(batch, table=pa.table(columns, batch.table.column_names))


def list_na_spellings(na_values: Sequence[str], decimal: str) -> set[str]:
    """Return `na_values`, and their numbers with each count of fraction digits."""
    spellings = {*na_values}
    for number in parse_na_numbers(na_values):
        padded = (f"{number:.{digits}f}" for digits in range(_MAX_FRACTION_DIGITS + 1))
        spellings |= {text.replace(".", decimal) for text in padded if Decimal(text) == number}
    return spellings


def parse_na_numbers(texts: Sequence[str]) -> list[Decimal]:
    numbers = []
    for text in texts:
        with suppress(InvalidOperation):
            if (number := Decimal(text)).is_infinite() or (
                number.is_finite() and abs(number.adjusted()) < _MAX_EXPONENT
            ):
                numbers.append(number)
    return numbers


def _mask_array(array: Any, spellings: list[str], numbers: list[Decimal]) -> Any:
    if not pa.types.is_dictionary(array.type):
        is_match = _match_values(array, spellings, numbers)
        return array if is_match is None else pc.if_else(is_match, None, array)
    if (is_match := _match_values(array.dictionary, spellings, numbers)) is None:
        return array
    indices = pc.if_else(is_match.take(array.indices), None, array.indices)
    return pa.DictionaryArray.from_arrays(indices, array.dictionary, ordered=array.type.ordered)


def _match_values(values: Any, spellings: list[str], numbers: list[Decimal]) -> Any:
    """Return the mask of the missing values, or None if there are none."""
    data_type = values.type
    if pa.types.is_integer(data_type):
        integers = [text for text in spellings if text.removeprefix("-").isdecimal()]
        # As text, because float64 rounds large integers and a marker may overflow `data_type`.
        is_match = pc.is_in(values.cast(pa.string()), pa.array(integers, pa.string()))
    elif pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        float_type = pa.float32() if data_type == pa.float32() else pa.float64()
        markers = pa.array(list(map(float, numbers)), float_type)
        is_match = pc.is_in(values.cast(float_type, safe=False), markers)
    elif pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        text = pc.replace_substring_regex(values.cast(pa.string()), r"( 00:00:00)?(\.0+)?Z?$", "")
        is_match = pc.is_in(text, pa.array(spellings, pa.string()))
    elif is_string_type(data_type):
        is_match = pc.is_in(pc.utf8_trim_whitespace(values), pa.array(spellings, data_type))
    else:
        return None
    return is_match if is_match.true_count else None
