"""Text for users: notices on the `dist_logreg` logger, and safe formatting of their values."""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO


def log_warning(text: str) -> None:
    logging.getLogger("dist_logreg").warning("notice: %s", escape_unprintable(text))


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with Python escapes for the characters that can control a terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        character if unicodedata.category(character) == "Zs" else _escape_character(character)
        for character in text
    )


def _escape_character(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


class EscapingStream:
    """A text stream that escapes control characters, which file names and data may contain."""

    def __init__(self, stream: TextIO, convert_text: Callable[[str], str] = str) -> None:
        self.stream, self._convert_text = stream, convert_text

    def write(self, text: str) -> int:
        lines = self._convert_text(text).split("\n")
        self.stream.write("\n".join(map(escape_unprintable, lines)))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def format_value(value: object, limit: int = 60) -> str:
    """Return `repr(value)`, with a string truncated to `limit` characters."""
    if isinstance(value, str) and len(value) > limit:
        value = value[:limit] + "…"
    return repr(value)


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    """Return text such as "1.50 MiB", as Dask does."""
    for power, prefix in reversed(list(enumerate(["ki", "Mi", "Gi", "Ti", "Pi"], start=1))):
        if count >= 0.9 * 1024**power:
            return f"{count / 1024**power:.2f} {prefix}B"
    return f"{count} B"


def format_list(items: Sequence[object], limit: int = 12) -> str:
    """Format the first `limit` of `items`, followed by the count of the others."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(format_value, items[:limit])) + suffix
