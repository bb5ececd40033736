"""The terms of a formula, and their spelling. A term is a product of factors."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Parameter(NamedTuple):
    """The integer that a function takes after its column."""

    name: str
    default: int
    valid_range: range
    is_written_with_name: bool = False


FUNCTIONS: dict[str, Parameter | None] = {
    "C": None,
    "log": None,
    "log1p": None,
    "poly": Parameter("degree", 2, range(1, 11)),
    "bs": Parameter("df", 5, range(3, 201), is_written_with_name=True),
    "ramps": Parameter("count", 16, range(1, 201)),
    "bin": Parameter("count", 10, range(2, 1001)),
    "hour": None,
    "weekday": None,
    "month": None,
    "text": Parameter("ngrams", 2, range(1, 6), is_written_with_name=True),
}


@dataclass(frozen=True)
class Factor:
    """A column, or one of `FUNCTIONS` of it."""

    column: str
    function: str | None = None
    parameter: int | None = None

    def __str__(self) -> str:
        """Return the factor as the names of terms show it, with no backticks."""
        return self.format_call(self.column)

    def format_call(self, column: str) -> str:
        if not self.function:
            return column
        if parameter := FUNCTIONS[self.function]:
            keyword = f"{parameter.name}=" * parameter.is_written_with_name
            return f"{self.function}({column}, {keyword}{self.parameter})"
        return f"{self.function}({column})"


@dataclass(frozen=True)
class Term:
    """The product of `factors`. A `multiplier` m divides its L2 penalty by m²."""

    factors: tuple[Factor, ...]
    multiplier: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether the term is one column as it is."""
        return len(self.factors) == self.multiplier == 1 and not self.factors[0].function

    @property
    def has_text(self) -> bool:
        return any(factor.function == "text" for factor in self.factors)

    def __str__(self) -> str:
        return ":".join(map(str, self.factors))


def declare_categories(terms: Iterable[Term], names: Container[str]) -> list[Term]:
    """Return `terms` with C(x) for each plain column in `names`."""

    def declare_factor(factor: Factor) -> Factor:
        return (
            Factor(factor.column, "C") if factor.column in names and not factor.function else factor
        )

    return [Term(tuple(map(declare_factor, term.factors)), term.multiplier) for term in terms]


def declare_booleans(
    terms: Sequence[Term], names: Container[str], has_intercept: bool
) -> list[Term]:
    """Return `terms` with C(b) for a boolean b, unless another term serves its false rows.

    R and patsy take a boolean for a category, so b:x without x has a slope for each value.
    """
    margins: set[frozenset[Factor]] = {frozenset(term.factors) for term in terms} | (
        {frozenset()} if has_intercept else set()
    )
    return [
        declare_categories(
            [term],
            {
                factor.column
                for factor in term.factors
                if factor.column in names and frozenset(term.factors) - {factor} not in margins
            },
        )[0]
        for term in terms
    ]


def format_formula(label: str, terms: Iterable[Term], has_intercept: bool) -> str:
    """Return a formula that parses to exactly these terms."""
    parts = [*(() if has_intercept else ["0"]), *map(_format_term, terms)]
    return f"{_quote_name(label)} ~ {' + '.join(parts)}"


def _format_term(term: Term) -> str:
    multiplier = np.format_float_positional(term.multiplier, trim="-")
    factors = (factor.format_call(_quote_name(factor.column)) for factor in term.factors)
    return ":".join([*([multiplier] if term.multiplier != 1 else []), *factors])


def _quote_name(name: str) -> str:
    if re.fullmatch(r"[^\W\d][\w.]*", name):
        return name
    return "`" + re.sub(r"([`\\])", r"\\\1", name) + "`"
