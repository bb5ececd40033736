"""Validated reading of the JSON fields of a model file, and the rules for their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The latest version of the model file. Version 2 added formulas, text, `na_values`, and how dates
# and decimal commas are parsed. Version 3 added the cumulative bases of `monotone`.
FORMAT_VERSION = 3


class FieldRule(NamedTuple):
    """The valid values of a field."""

    predicate: Callable[[Any], Any]
    description: str  # completes "must be" in an error message


class InvalidMemberError(ValueError):
    """A member of a model file holds a value that training cannot produce."""


def require_member(is_valid: Any, member: str, expected: str) -> None:
    if not is_valid:
        raise InvalidMemberError(f"{member} must be {expected}")


@dataclass(frozen=True)
class FieldReader:
    """Reads one JSON object. It removes each field that it reads, to detect unknown fields."""

    fields: dict[str, Any]
    path: str  # of the object in the header, for error messages

    def read_field(self, key: str, rule: FieldRule, default: Any = ...) -> Any:
        """Return the value of `key`, validated by `rule`. With no `default`, it is required."""
        value = self.fields.pop(key, default)
        self.require_field(value is not ... and rule.predicate(value), key, rule.description)
        return value

    def require_field(self, is_valid: Any, key: str, expected: str) -> None:
        require_member(is_valid, f"{self.path}.{key}", expected)

    def reject_unread_fields(self) -> None:
        """An unknown field could change the encoding, so ignoring it could change predictions."""
        self.require_field(not self.fields, next(iter(self.fields), ""), "absent")


def read_finite_array(members: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = members[name]
    require_member(
        values.shape == shape and values.dtype.kind == "f" and np.isfinite(values).all(),
        name,
        f"finite floats of shape {shape}",
    )
    return values


def is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def is_finite_array(value: Any, ndim: int) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype == float and value.ndim == ndim
    return is_array and bool(np.isfinite(value).all())


def match_choice(*choices: Any) -> FieldRule:
    return FieldRule(lambda value: value in choices, f"one of {choices}")


def match_list(rule: FieldRule) -> FieldRule:
    return FieldRule(
        lambda value: isinstance(value, list) and all(map(rule.predicate, value)),
        f"a list, each item {rule.description}",
    )


def match_mapping(rule: FieldRule) -> FieldRule:
    return FieldRule(
        lambda value: isinstance(value, dict) and all(map(rule.predicate, value.values())),
        f"an object, each value {rule.description}",
    )


def allow_null(rule: FieldRule) -> FieldRule:
    return FieldRule(
        lambda value: value is None or rule.predicate(value), f"null or {rule.description}"
    )


BOOLEAN = FieldRule(lambda value: isinstance(value, bool), "true or false")
# Options are stored as they were passed, so 1 can stand for true.
FLAG = FieldRule(lambda value: value in (True, False), "true or false")
STRING = FieldRule(lambda value: isinstance(value, str), "a string")
OBJECT = FieldRule(lambda value: isinstance(value, dict), "an object")
NUMBER = FieldRule(is_finite_number, "a finite number")
POSITIVE = FieldRule(
    lambda value: is_finite_number(value) and value > 0, "a finite positive number"
)
FRACTION = FieldRule(lambda value: is_finite_number(value) and 0 <= value <= 1, "from 0 to 1")
COUNT = FieldRule(lambda value: type(value) is int and value >= 0, "a non-negative integer")
INDICES = FieldRule(
    lambda value: (
        isinstance(value, np.ndarray)
        and (value.dtype, value.ndim) == (np.int64, 1)
        and (np.diff(value, prepend=-1) > 0).all()
    ),
    "increasing, non-negative integers",
)
