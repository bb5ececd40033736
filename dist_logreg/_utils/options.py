"""Option declarations: one dataclass field holds an option's default, description and rule.

Signatures, docstrings, validation and command-line flags are all derived from these fields. The
modules that declare options do not import NumPy, so that `dist-logreg --help` starts quickly.
"""

import inspect
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, field, fields
from numbers import Integral, Real
from typing import Any

# Returns None for a valid value, and otherwise a description of the valid values.
type Rule = Callable[[Any], str | None]
type OptionFields = Mapping[str, Field[Any]]


def declare_option(
    default: Any,
    description: str,
    rule: Rule | None = None,
    metavar: str | None = None,
    **field_options: Any,
) -> Any:
    """Return a dataclass field.

    `metavar` is the value's syntax on the command line, which also selects its parser in
    `cli.arguments`. It is "" for a flag without a value, and None for a Python-only option.
    """
    metadata = {"description": description, "rule": rule, "metavar": metavar}
    return field(default=default, metadata=metadata, **field_options)


def get_option_fields(*option_classes: Any) -> dict[str, Field[Any]]:
    """Return the fields by name. If several classes declare a name, the last one applies."""
    return {option.name: option for cls in option_classes for option in fields(cls)}


def validate_options(option_fields: OptionFields, values: Mapping[str, Any]) -> None:
    """Raise `ValueError` for the first of `values` that breaks the rule of its field.

    A default is assumed to be valid.
    """
    for name, value in values.items():
        option = option_fields.get(name)
        if option and value is not option.default and (rule := option.metadata["rule"]):
            validate_value(name, value, rule)


def validate_value(name: str, value: Any, rule: Rule) -> None:
    if expected := rule(value):
        text = reprlib.repr(value)
        text = f"a value of type {type(value).__name__}" if "\n" in text else text
        raise ValueError(f"`{name}` must be {expected}, not {text}")


def validate_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    validate_value(name, value, accept_choices(*choices))


def accept_if(is_valid: Callable[[Any], bool], expected: str) -> Rule:
    return lambda value: None if is_valid(value) else expected


def accept_choices(*choices: Any) -> Rule:
    """Return a rule for scalar `choices`. Its message omits None, which flags cannot express."""
    names = [repr(choice) for choice in choices if choice is not None]
    expected = " or ".join(names) if len(names) < 3 else f"one of {', '.join(names)}"
    return accept_if(lambda value: not getattr(value, "ndim", 0) and value in choices, expected)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_integer(value: Any, minimum: float, maximum: float = float("inf")) -> bool:
    return is_number(value) and isinstance(value, Integral) and minimum <= int(value) <= maximum


def build_parameter(option: Field[Any]) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=option.default, annotation=option.type)


def expand_options[Function: Callable[..., Any]](
    parameters: Iterable[inspect.Parameter],
) -> Callable[[Function], Function]:
    """Return a decorator that replaces `**options` in a signature with `parameters`.

    A parameter that the function names itself keeps its own declaration.
    """

    def replace_signature(function: Function) -> Function:
        signature = inspect.signature(function)
        expanded = [*signature.parameters.values()][:-1]
        expanded += (added for added in parameters if added.name not in signature.parameters)
        vars(function)["__signature__"] = signature.replace(parameters=expanded)
        return function

    return replace_signature


def document_options[Target](option_fields: OptionFields) -> Callable[[Target], Target]:
    """Return a decorator that replaces `{options}` in a docstring with numpydoc entries."""

    def fill_docstring(target: Target) -> Target:
        entries = (
            f"{name} : {option.type}, "
            f"default={option.default!r}\n"
            + textwrap.indent(textwrap.fill(option.metadata["description"], 84), "    ")
            for name, option in option_fields.items()
        )
        template = inspect.cleandoc(target.__doc__ or "")
        target.__doc__ = template.replace("{options}", "\n".join(entries))
        return target

    return fill_docstring
