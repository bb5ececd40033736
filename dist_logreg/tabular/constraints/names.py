"""Validate the values of the options, and resolve their names before any row is read."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg._utils.options import is_number
from dist_logreg.io.header import Header, normalize_name
from dist_logreg.tabular.options import ConstraintOptions

if TYPE_CHECKING:
    from dist_logreg.tabular.roles import ColumnRoles

type Interval = tuple[float, float]

_DIRECTION_BOUNDS = {"increasing": (0.0, math.inf), "decreasing": (-math.inf, 0.0)}
_MONOTONE_FUNCTIONS = None, "log", "log1p", "bs", "ramps", "bin"
_TERM_SUFFIX = re.compile(r"[=#:>\[]|$")  # what follows a factor in the name of a term
_MAX_SUGGESTION_CANDIDATES = 100_000


@dataclass(frozen=True)
class Constraints:
    """The options by name: a column as the header spells it, or else a term."""

    bounds: dict[str, Interval] = field(default_factory=dict)  # infinite where open
    monotone: dict[str, Interval] = field(default_factory=dict)  # the bounds of each increment
    penalty_factors: dict[str, float] = field(default_factory=dict)


def resolve_constraints(
    options: ConstraintOptions, roles: ColumnRoles, header: Header | None
) -> Constraints:
    """Raise `ValueError` for an invalid value or name. LIBSVM files have no `header`."""

    def resolve_option(option: str, parse_value: Callable[[str, Any], Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        mapping: Mapping[Any, Any] = getattr(options, option) or {}
        if not mapping:
            return values
        resolver = header and _NameResolver(option, header, roles)
        for key, value in mapping.items():
            parsed = parse_value(f"`{option}` for {format_value(key)}", value)
            for name in resolver.resolve_key(key) if resolver else [str(key)]:
                if values.setdefault(name, parsed) != parsed:
                    raise ValueError(f"`{option}` has two values for {format_value(name)}")
        return values

    constraints = Constraints(
        resolve_option("bounds", _parse_interval),
        resolve_option("monotone", _parse_direction),
        resolve_option("penalty_factor", _parse_factor),
    )
    for term in roles.terms or ():
        for factor in term.factors:
            is_line = (factor.function, factor.parameter) == ("poly", 1)
            is_ordered = is_line or factor.function in _MONOTONE_FUNCTIONS
            if factor.column in constraints.monotone and not is_ordered:
                reason = "of the functions, it supports only log, log1p, bs, ramps and bin"
                raise create_monotone_error(factor.column, str(term), reason)
    return constraints


def create_monotone_error(column: str, term: str, reason: str) -> ValueError:
    return ValueError(
        f"`monotone` for {format_value(column)} cannot hold in {format_value(term)}: {reason}"
    )


def format_suggestion(name: str, candidates: Collection[str]) -> str:
    """Return a sentence with the closest of `candidates`, or else with the first few."""
    names = list(candidates)
    by_key = {normalize_name(item): item for item in names[:_MAX_SUGGESTION_CANDIDATES]}
    if matches := difflib.get_close_matches(normalize_name(name), by_key, n=1):
        return f"Did you mean {format_value(by_key[matches[0]], 200)}?"
    return f"The model has {format_list(names)}"


class _NameResolver:
    def __init__(self, option: str, header: Header, roles: ColumnRoles) -> None:
        self._option, self._header, self._columns = option, header, dict.fromkeys(roles.features)
        self._prefixes = dict(self._columns)
        if option != "monotone":
            for term in roles.terms or ():
                self._prefixes |= dict.fromkeys(map(str, [term, *term.factors]))

    def resolve_key(self, key: Any) -> list[str]:
        """Return the columns that `key` names, or else `key`, if it can be the name of a term."""
        option, header, text = self._option, self._header, str(key)
        names = header.find_group(key)
        if not names and (header.find_matches(text) or re.fullmatch(r"-?\d+", text)):
            try:
                names = [header.resolve_column(key)]
            except ValueError as error:
                raise ValueError(f"`{option}`: {error}") from None
        if unused := [name for name in names if name not in self._columns]:
            raise ValueError(f"`{option}` names {format_value(unused[0])}, which is not a feature")
        prefixes = (text[: match.start()] for match in _TERM_SUFFIX.finditer(text))
        if names or (option != "monotone" and not self._prefixes.keys().isdisjoint(prefixes)):
            return names or [text]
        raise ValueError(
            f"`{option}` names {format_value(key)}, which is not a column"
            f"{'' if option == 'monotone' else ' or a term'}. "
            f"{format_suggestion(text, self._prefixes)}"
        )


def _parse_interval(subject: str, value: Any) -> Interval:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    is_pair = isinstance(items, tuple | list) and len(items) == 2
    if is_pair and all(map(_is_bound, items)):
        lower = -math.inf if items[0] is None else float(items[0])
        upper = math.inf if items[1] is None else float(items[1])
        if lower > upper:
            raise ValueError(
                f"{subject} are crossed: the lower bound {lower!r} is above the upper bound "
                f"{upper!r}"
            )
        if lower < math.inf and upper > -math.inf:
            return lower, upper
    raise ValueError(
        f"{subject} must be a lower and an upper bound, each a finite number or None, "
        f"not {format_value(value)}"
    )


def _is_bound(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("inf", "-inf")  # as a model file stores them in `settings_`
    return value is None or (is_number(value) and not math.isnan(value))


def _parse_direction(subject: str, value: Any) -> Interval:
    if isinstance(value, str) and value in _DIRECTION_BOUNDS:
        return _DIRECTION_BOUNDS[value]
    raise ValueError(f"{subject} must be 'increasing' or 'decreasing', not {format_value(value)}")


def _parse_factor(subject: str, value: Any) -> float:
    if is_number(value) and 0 <= value < math.inf:
        return float(value)
    raise ValueError(f"{subject} must be a finite number of 0 or more, not {format_value(value)}")
