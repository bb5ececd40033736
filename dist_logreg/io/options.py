"""What the caller can specify about the format and the columns of input files."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dist_logreg._utils.options import (
    accept_choices,
    accept_if,
    declare_option,
    get_option_fields,
    is_integer,
    is_number,
    validate_options,
)

TEXT_OPTIONS = "header", "separator", "encoding"
_TAB_NAMES = "tab", r"\t"


def _is_separator(value: Any) -> bool:
    is_character = isinstance(value, str) and len(value.encode()) == 1 and value not in '"\r\n\0'
    return is_character or value is None or value in _TAB_NAMES


def _is_text_encoding(value: Any) -> bool:
    try:
        "".encode(codecs.lookup(value or "utf-8").name)
    except (LookupError, TypeError):
        return False
    return True


def _is_sheet(value: Any) -> bool:
    return isinstance(value, str | None) or is_integer(value, 0)


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [] if value is None else [value]


def _are_na_values(value: Any) -> bool:
    return all(isinstance(item, str) or is_number(item) for item in _to_list(value))


@dataclass(frozen=True)
class ReadOptions:
    """The format of input files. Whatever is None is detected from their contents."""

    format: str | None = declare_option(
        None,
        "Format of the files: 'csv', 'parquet', 'arrow' (IPC or Feather), 'jsonl', 'excel' (any "
        "workbook) or 'libsvm'. By default it is detected.",
        accept_choices("csv", "parquet", "arrow", "jsonl", "excel", "libsvm", None),
        "NAME",
    )
    sheet: str | int | None = declare_option(
        None,
        "Sheet of a workbook, by name or by position from 0. Required if several sheets hold data.",
        accept_if(_is_sheet, "the name of a sheet, or its position from 0"),
        "NAME",
    )
    header: bool | None = declare_option(
        None,
        "Whether the first row holds column names. Without a header they are 0, 1, and so on. "
        "By default it is detected.",
        accept_choices(True, False, None),
        "",
    )
    separator: str | None = declare_option(
        None,
        "Field separator: one character, or 'tab'. By default it is detected.",
        accept_if(_is_separator, "one ASCII character, or 'tab'"),
        "CHAR|tab",
    )
    encoding: str | None = declare_option(
        None,
        "Text encoding, such as 'gbk' or 'cp1252'. By default it is detected.",
        accept_if(_is_text_encoding, "the name of a text encoding"),
        "NAME",
    )
    decimal: str | None = declare_option(
        None,
        "Decimal mark, '.' or ',', for ambiguous numbers such as 1.250.",
        accept_choices(".", ",", None),
        ".|,",
    )
    date_order: str | None = declare_option(
        None,
        "Field order, 'dmy', 'mdy' or 'ymd', for ambiguous dates such as 01/02/2024.",
        accept_choices("dmy", "mdy", "ymd", None),
        "dmy|mdy|ymd",
    )
    na_values: Sequence[str | float] | str | float | None = declare_option(
        None,
        "Further values that mean missing in any column, such as -999 or 'unknown'. The model "
        "stores them, and at prediction this option adds to them.",
        accept_if(_are_na_values, "a string, a number, or a list of these"),
        "A,B",
    )
    storage_options: dict[str, Any] | None = declare_option(
        None,
        "Options of the fsspec file system, such as credentials.",
        metavar="JSON",
        repr=False,  # it may hold a secret
    )

    def __post_init__(self) -> None:
        validate_options(get_option_fields(self), vars(self))
        if self.separator in _TAB_NAMES:
            object.__setattr__(self, "separator", "\t")

    @property
    def na_strings(self) -> tuple[str, ...]:
        """The distinct `na_values` as trimmed strings, in sorted order."""
        return tuple(sorted({str(value).strip() for value in _to_list(self.na_values)} - {""}))

    @classmethod
    def from_keywords(cls, options: dict[str, Any]) -> ReadOptions:
        """Build the options from a public method's `**options`, which can hold any name."""
        names = get_option_fields(cls)
        if unknown_names := [name for name in options if name not in names]:
            raise TypeError(
                f"unexpected keyword argument {unknown_names[0]!r}; the options for reading are "
                + ", ".join(names)
            )
        return cls(**options)

    def validate_unset(self, names: tuple[str, ...], source: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"`{name}` does not apply to {source}")


@dataclass(frozen=True)
class SchemaHints:
    """What the caller already knows about a table's columns; used to detect the header."""

    column_names: tuple[str, ...] = ()
    # Names for a file with no header: the list of the same length applies.
    column_orders: tuple[tuple[str, ...], ...] = ()
    sibling_columns: tuple[str, ...] = ()  # the columns of another file of the same table
    has_header: bool = True  # for a first row that could be either
    decimal: str | None = None  # for files that do not show theirs
    vector_widths: Mapping[str, int] = field(default_factory=dict)  # in training
    keeps_empty_rows: bool = False  # so that predictions line up with the input
