"""Conversion of command-line arguments to the values that the Python interface takes."""

import csv
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from dist_logreg.tabular.options import TRAIN_OPTIONS

# By an option's metavar, the type that Typer converts it to. The default is `str`.
VALUE_TYPES: dict[str, Any] = {
    "": bool,
    "N": int,
    "X": float,
    "A,B": list[str],
    "COL=LEVEL": list[str],
    "COL=LOW:HIGH": list[str],
    "COL=increasing|decreasing": list[str],
    "COL=X": list[str],
}


def parse_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `train` among `arguments` that the user set, as Python values."""
    options = {name: value for name, value in arguments.items() if value is not None}
    for name, value in options.items():
        if parser := _PARSERS.get(TRAIN_OPTIONS[name].metadata["metavar"]):
            try:
                options[name] = parser(value)
            except ValueError as error:
                raise ValueError(f"`{name}` takes {error}") from None
    return options


def parse_names(lines: list[str]) -> list[str]:
    """Split comma-separated names. A name that contains a comma is quoted as in CSV."""
    return [name.strip() for row in csv.reader(lines) for name in row if name.strip()]


def parse_partition(text: str) -> str | tuple[int, int]:
    shape = re.fullmatch(r"(\d+)[x×](\d+)", text, re.IGNORECASE)
    return (int(shape[1]), int(shape[2])) if shape else text


def _parse_numbers(text: str) -> float | list[float]:
    try:
        numbers = [float(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"numbers, not {text!r}") from None
    return numbers if len(numbers) > 1 else numbers[0]


def _parse_column_levels(pairs: list[str]) -> dict[str, str]:
    if invalid_pairs := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"COL=LEVEL, not {invalid_pairs[0]!r}")
    return {column.strip(): level for column, _, level in (pair.partition("=") for pair in pairs)}


def _parse_named_values(
    syntax: str, parse_value: Callable[[str], Any], pairs: list[str]
) -> dict[str, Any]:
    """Split each pair at its last "=", because the name of a term can contain one."""
    values: dict[str, Any] = {}
    for pair in pairs:
        try:
            name, text = map(str.strip, pair.rsplit("=", 1))
            value = parse_value(text)
        except ValueError:
            raise ValueError(f"{syntax}, not {pair!r}") from None
        if name in values:
            raise ValueError(f"each name once, but {name!r} is repeated")
        values[name] = value
    return values


def _parse_interval(text: str) -> tuple[float | None, float | None]:
    lower, upper = (float(word) if word.strip() else None for word in text.split(":"))
    return lower, upper


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):  # the text may hold a secret, so the message omits it
        raise ValueError("a JSON object") from None


# By metavar. A parser's `ValueError` describes the expected syntax.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "A,B": parse_names,
    "X[,X...]": _parse_numbers,
    "COL=LEVEL": _parse_column_levels,
    "COL=LOW:HIGH": partial(_parse_named_values, "COL=LOW:HIGH", _parse_interval),
    "COL=increasing|decreasing": partial(_parse_named_values, "COL=increasing|decreasing", str),
    "COL=X": partial(_parse_named_values, "COL=NUMBER", float),
    "auto|row|column|RxC": parse_partition,
    "JSON": _parse_json_object,
}
