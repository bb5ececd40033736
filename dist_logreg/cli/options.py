"""Command-line flags, derived from the declared options, and their spelling in messages."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import Field
from typing import Annotated, Any

import typer

from dist_logreg._utils.options import build_parameter, expand_options
from dist_logreg.cli.arguments import VALUE_TYPES
from dist_logreg.tabular.options import TRAIN_OPTIONS

# Flags that are not the option's name with dashes.
_FLAG_NAMES = {"random_state": "seed", "Cs": "C", "alphas": "alpha", "l1_ratios": "l1-ratio"}
# Messages write an option as `name` or `name=<Python literal>`.
_OPTION_PATTERN = re.compile(r"`(\w+)(?:=([^`]+))?`")
_COMMAND_OPTION_NAMES = {
    "out", "out_format", "id", "methods", "grid", "confidence", "workers",
    "reasons", "table", "dialect",
}  # fmt: skip


def get_flag(name: str) -> str:
    return "--" + _FLAG_NAMES.get(name, name.replace("_", "-"))


def replace_options_with_flags(text: str) -> str:
    """Respell the options in a message: `date_order='dmy'` becomes --date-order dmy."""
    return _OPTION_PATTERN.sub(_format_flag, text)


def _format_flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    has_flag = name in TRAIN_OPTIONS and _has_flag(TRAIN_OPTIONS[name])
    if not (has_flag or name in _FLAG_NAMES or name in _COMMAND_OPTION_NAMES):
        return match[0]
    flag = get_flag(name)
    if value is None:
        return flag
    with suppress(ValueError, SyntaxError):  # `inf` is no literal, and is kept as it is
        value = ast.literal_eval(value)
    match name, value:
        case _, True:
            return flag
        case _, False if name in TRAIN_OPTIONS and _has_negative_flag(TRAIN_OPTIONS[name]):
            return f"--no-{flag[2:]}"
        case _, None | False:
            return f"no {flag}"
        case "standard_errors", "robust":
            return "--robust"
        case _, [*items]:
            separator = "x" if name in ("partition", "grid") else ","
            return f"{flag} {separator.join(map(str, items))}"
    return f"{flag} {value}"


def make_option(description: str, metavar: str | None, *flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, help=description, metavar=metavar, show_default=False, **settings)


def add_flags(names: Iterable[str]) -> Callable[[Any], Any]:
    """Return a decorator that expands a command's `**options` into these options of `train`.

    An option that the user omits is passed as None.
    """
    options = filter(_has_flag, (TRAIN_OPTIONS[name] for name in names))
    return expand_options(map(_build_flag_parameter, options))


def _has_flag(option: Field[Any]) -> bool:
    return option.metadata["metavar"] is not None


def _has_negative_flag(option: Field[Any]) -> bool:
    return option.metadata["metavar"] == "" and option.default is not False


def _build_flag_parameter(option: Field[Any]) -> inspect.Parameter:
    flag, metavar = get_flag(option.name), option.metadata["metavar"]
    description = replace_options_with_flags(option.metadata["description"])
    if metavar and option.default is not None:
        description += f" Default: {option.default}."
    if _has_negative_flag(option):
        flag += f"/--no-{flag[2:]}"
    value_type = VALUE_TYPES.get(metavar, str) | None
    annotation: Any = Annotated[value_type, make_option(description, metavar or None, flag)]
    return build_parameter(option).replace(default=None, annotation=annotation)
