"""The options that define a model beyond its penalty, for the report and the commands."""

from collections.abc import Callable, Mapping
from typing import Any

_MAX_LISTED_NAMES = 60
_COLUMN_OPTIONS = {
    "trials": "trials column",
    "weight": "weight column",
    "offset": "offset column",
    "cluster_by": "cluster column",
}


def describe_specification(
    settings: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, str]:
    """Return the text of each option that is set, for a model or an estimator."""
    formatters: dict[str, Callable[[str, Any], str]] = {
        "monotone": "{} {}".format,
        "bounds": _format_bounds,
        "penalty_factor": lambda name, factor: f"{name}: {_format_number(factor)}",
    }
    fields = {"formula": formula} if (formula := metadata.get("formula")) else {}
    if prior_weight := metadata.get("prior_weight"):
        fields["prior"] = f"an earlier model with weight {prior_weight}; its rows are not counted"
    if settings.get("firth"):
        fields["likelihood"] = "Firth's, with the Jeffreys prior"
    for option, format_entry in formatters.items():
        if isinstance(entries := settings.get(option), dict) and entries:
            texts = [format_entry(name, value) for name, value in entries.items()]
            fields[option.replace("_", " ")] = _join_texts(texts)
    for option, title in _COLUMN_OPTIONS.items():
        if (value := settings.get(option)) not in (None, []):
            columns = value if isinstance(value, list) else [value]
            fields[title] = _join_texts(list(map(_format_column, columns)))
    return fields


def _format_bounds(name: str, bounds: Any) -> str:
    match bounds:
        case [lower, None]:
            return f"{name} >= {_format_number('-inf' if lower is None else lower)}"
        case [None, upper]:
            return f"{name} <= {_format_number(upper)}"
        case [lower, upper]:
            return f"{_format_number(lower)} <= {name} <= {_format_number(upper)}"
    return f"{name} {bounds}"  # `load` does not validate these settings


def _format_number(value: Any) -> str:
    """A model file stores an infinity as text."""
    return str(value).removesuffix(".0")


def _format_column(column: Any) -> str:
    return f"at index {column}" if isinstance(column, int) else str(column)


def _join_texts(texts: list[str]) -> str:
    omitted_count = len(texts) - _MAX_LISTED_NAMES
    return "; ".join(texts[:_MAX_LISTED_NAMES]) + f"; {omitted_count:,} more" * (omitted_count > 0)
