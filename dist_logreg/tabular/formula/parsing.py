"""Parse a formula, and expand its operators to a list of terms. Nothing is evaluated as Python.

formulaic parses the operators. Each factor is first replaced by a placeholder, because formulaic
reads a call as Python, in which many column names are invalid.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from dist_logreg._utils.messages import format_value, log_warning
from dist_logreg.tabular.formula.terms import FUNCTIONS, Factor, Term

MAX_INTERACTIONS, _MAX_LENGTH, _MAX_DEPTH = 10_000, 1_000_000, 100
_MAX_MULTIPLIER = 1e6
_INTERCEPT_ADVICE = "To remove the intercept, write 0 or - 1 outside parentheses"

_QUOTED_NAME = r"`(?:\\.|[^`\\])*`"
_NAME = rf"{_QUOTED_NAME}|[^\s\-+*:/^%~～()`,=|]+"
_OPERAND = re.compile(
    rf"%in%|(?P<name>{_NAME})(?:\s*\((?P<arguments>(?:{_QUOTED_NAME}|[^()`])*)(?P<end>\)?))?",
    re.DOTALL,
)
_ARGUMENTS = re.compile(
    rf"\s*(?P<column>{_NAME})\s*(?:,\s*(?:(?P<keyword>\w+)\s*=\s*)?(?P<value>\d{{1,9}})\s*)?",
    re.DOTALL,
)
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
_PLACEHOLDER = re.compile(r"operand_(\d+)")

# The terms of a subformula in order, by their factors. A number is a term with no factors.
type _TermSet = dict[frozenset[Factor], Term]


@dataclass(frozen=True, repr=False)
class Formula:
    label: str | None
    tree: Any  # formulaic's syntax tree of the right side
    operands: list[Factor | None]  # by placeholder; None is the dot
    names_intercept: bool  # whether it adds the term 1 explicitly

    @property
    def has_intercept(self) -> bool:
        return frozenset() in _Expander(self, lambda name: [name], []).expand_node(self.tree)

    @property
    def has_dot(self) -> bool:
        return None in self.operands

    def expand_terms(
        self, resolve_columns: Callable[[str], list[str]], dot: Sequence[str]
    ) -> list[Term]:
        """Return the terms by increasing number of factors, as R does.

        `resolve_columns` returns the column with a name, or those of a struct or vector.
        """
        terms = _Expander(self, resolve_columns, dot).expand_node(self.tree)
        if terms.pop(frozenset(), Term(())).multiplier != 1:
            raise ValueError("`formula` has a number other than 0 or 1 that multiplies no term")
        _validate_count(sum(len(factors) > 1 for factors in terms))
        for term in terms.values():
            if not 1 / _MAX_MULTIPLIER <= term.multiplier <= _MAX_MULTIPLIER:
                raise ValueError(
                    f"`formula`: the multiplier of {format_value(str(term))} must be from "
                    f"{1 / _MAX_MULTIPLIER:f} to {_MAX_MULTIPLIER:.0f}, not {term.multiplier:g}"
                )
        return sorted(terms.values(), key=lambda term: len(term.factors))


def parse_formula(text: str) -> Formula:
    """Return the parsed `text`, or raise `ValueError` with the cause."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    if not text.strip():
        raise ValueError("`formula` is empty")
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"`formula` is longer than {_MAX_LENGTH:,} characters, the limit")
    operands: list[Factor | None] = []
    spellings: list[str] = []

    def replace_operand(match: re.Match[str]) -> str:
        if not match["name"] or _NUMBER.fullmatch(match[0]):
            return match[0]
        operands.append(_parse_operand(match))
        spellings.append(match[0])
        return f" operand_{len(operands) - 1} "

    left, _, right = _OPERAND.sub(replace_operand, text).replace("～", "~").rpartition("~")
    label = operands[0] if _PLACEHOLDER.fullmatch(left.strip()) else None
    if left.strip() and (label is None or label.function):
        raise ValueError("`formula` must have one column, the label, to the left of one ~")
    for match in re.finditer(r"operand_(\d+)\s*(?:\*\*|\^)", right):
        if operands[int(match[1])]:
            name = format_value(spellings[int(match[1])])
            log_warning(f"`formula`: as in R, a power of {name} is {name} itself; see poly")
    if symbol := re.search(r"[`,=|]", right):
        raise ValueError(
            f"`formula` has an unexpected {symbol[0]!r}. Enclose such a column name in backticks"
        )
    if re.search(r"(?<![\w.])0\s*[:*/]|[:*/]\s*0(?![\w.])", right.replace("**", "^")):
        raise ValueError(f"`formula` cannot multiply a term by 0. {_INTERCEPT_ADVICE}")
    try:
        tree = DefaultFormulaParser().get_ast(right)
    except FormulaicError as error:
        reason = (
            str(error)
            .splitlines()[0]
            .replace("`", "'")
            .rstrip(".")
            .replace("insuffient", "too few")
        )
        reason = _PLACEHOLDER.sub(lambda match: spellings[int(match[1])], reason)
        raise ValueError(f"`formula` is invalid: {reason}") from None
    names_intercept = bool(re.search(r"(?:^|\+)\s*1\s*(?:[-+]|$)", right))
    return Formula(label.column if label else None, tree, operands, names_intercept)


def _parse_operand(match: re.Match[str]) -> Factor | None:
    name, spelling = match["name"], format_value(match[0])
    if match["arguments"] is None:
        return None if name == "." else Factor(_unquote_name(name))
    if name not in FUNCTIONS:
        similar = difflib.get_close_matches(name.rpartition(".")[2], FUNCTIONS, n=1)
        advice = f"Did you mean {similar[0]}?" if similar else f"It has {', '.join(FUNCTIONS)}"
        raise ValueError(f"`formula` has no function {format_value(name)}. {advice}")
    parameter, arguments = FUNCTIONS[name], _ARGUMENTS.fullmatch(match["arguments"])
    keywords = (None, parameter.name) if parameter else ()
    if not (arguments and match["end"]) or (
        arguments["value"] and arguments["keyword"] not in keywords
    ):
        expected = Factor("x", name, parameter.default if parameter else None)
        raise ValueError(f"`formula`: {spelling} must have the form {expected}, for a column x")
    column = _unquote_name(arguments["column"])
    if not parameter:
        return Factor(column, name)
    if (value := int(arguments["value"] or parameter.default)) not in parameter.valid_range:
        raise ValueError(
            f"`formula`: in {spelling}, {parameter.name} must be from "
            f"{parameter.valid_range[0]} to {parameter.valid_range[-1]}"
        )
    return Factor(column, name, value)


def _unquote_name(name: str) -> str:
    return re.sub(r"\\([`\\])", r"\1", name[1:-1]) if name.startswith("`") else name


@dataclass(frozen=True, repr=False)
class _Expander:
    formula: Formula
    resolve_columns: Callable[[str], list[str]]
    dot: Sequence[str]

    def expand_node(self, node: Any, depth: int = 0) -> _TermSet:
        if depth > _MAX_DEPTH:
            raise ValueError(f"`formula` nests more than {_MAX_DEPTH} operators, the limit")
        operations = []  # a sum is a chain of left operands, too long for recursion
        while hasattr(node, "args"):
            if len(node.args) != 2:
                raise ValueError(
                    f"`formula` needs a term on each side of {node.operator.symbol}. "
                    f"{_INTERCEPT_ADVICE}"
                )
            operations.append((node.operator.symbol, node.args[1]))
            node = node.args[0]
        terms = self._expand_operand(node.token)
        for symbol, operand in reversed(operations):
            right = self.expand_node(operand, depth + 1)
            if depth and symbol == "-" and frozenset() in right:
                raise ValueError(f"`formula` is invalid. {_INTERCEPT_ADVICE}")
            terms = _apply_operator(symbol, terms, right)
        return terms

    def _expand_operand(self, token: str) -> _TermSet:
        if not (match := _PLACEHOLDER.fullmatch(token)):
            if not _NUMBER.fullmatch(token):
                raise ValueError("`formula` is invalid: an operator is missing after a number")
            return _collect_terms([Term((), float(token))])
        if factor := self.formula.operands[int(match[1])]:
            names = self.resolve_columns(factor.column)
            return _collect_terms(Term((replace(factor, column=name),)) for name in names)
        return _collect_terms(Term((Factor(name),)) for name in self.dot)


def _apply_operator(symbol: str, left: _TermSet, right: _TermSet) -> _TermSet:
    """Return the terms of `left <symbol> right`. `left` may be modified."""
    match symbol:
        case "-":
            for factors in right:
                left.pop(factors, None)
            return left
        case ":" | "in":
            return _cross_terms(left, right)
        case "**" | "^":
            return _raise_to_power(left, right)
        case "*":
            right = _collect_terms([*right.values(), *_cross_terms(left, right).values()])
            _validate_count(len(right) // 2)
        case "/":
            right = _cross_terms(_collect_terms([_multiply_terms(list(left.values()))]), right)
    for factors, term in right.items():
        previous = left.setdefault(factors, term)
        if previous.multiplier == 1:  # a multiplier overrides the dot
            left[factors] = replace(previous, multiplier=term.multiplier)
        elif term.multiplier not in (1, previous.multiplier):
            raise ValueError(f"`formula` gives {format_value(str(term))} two multipliers")
    return left


def _cross_terms(left: _TermSet, right: _TermSet) -> _TermSet:
    # If both sides are sums of columns, a product occurs at most twice.
    _validate_count(len(left) * len(right) // 3)
    pairs = product(left.values(), right.values())
    return _collect_terms(map(_multiply_terms, pairs))


def _multiply_terms(terms: Sequence[Term]) -> Term:
    factors = dict.fromkeys(factor for term in terms for factor in term.factors)
    return Term(tuple(factors), math.prod(term.multiplier for term in terms))


def _raise_to_power(terms: _TermSet, exponent: _TermSet) -> _TermSet:
    power = exponent[frozenset()].multiplier if list(exponent) == [frozenset()] else 0.0
    if power < 1 or not power.is_integer():
        raise ValueError("`formula`: the exponent of ** must be a positive whole number")
    sizes, count = range(1, int(min(power, len(terms))) + 1), 0
    for size in sizes[1:]:
        _validate_count(count := count + math.comb(len(terms), size))
    return _collect_terms(
        _multiply_terms(subset) for size in sizes for subset in combinations(terms.values(), size)
    )


def _collect_terms(terms: Iterable[Term]) -> _TermSet:
    collected: _TermSet = {}
    for term in terms:
        collected.setdefault(frozenset(term.factors), term)
    return collected


def _validate_count(interaction_count: int) -> None:
    if interaction_count > MAX_INTERACTIONS:
        raise ValueError(
            f"`formula` expands to more than {MAX_INTERACTIONS:,} interactions, the limit"
        )
