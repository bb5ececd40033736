"""Immutable SQL expressions, recorded as plain data that maps one to one to SQLGlot's nodes.

SQLGlot is slow to import, and its operators copy their operands, which takes quadratic time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

# A Python float is a DOUBLE literal, and None is NULL.
type Operand = Expression | float | int | str | None

_PRECEDENCE = {"Or": 0, "And": 1, "Add": 3, "Sub": 3, "DPipe": 3, "Mul": 4, "Div": 4}
_PRECEDENCE |= dict.fromkeys(["EQ", "NEQ", "LT", "LTE", "GT", "GTE", "Like"], 2)
_MAX_SUMMANDS = 32  # in one chain; SQLite and DuckDB limit an expression's depth to 1,000
_MAX_BRANCHES = 8  # in one CASE of a search tree
_NEGLIGIBLE_FRACTION = 1e-30


class Expression:
    """`kind` names a class of `sqlglot.expressions`, and `arguments` are those of that class."""

    __slots__ = "arguments", "kind"
    __array_ufunc__ = None  # so that a NumPy scalar defers to the reflected operators

    def __init__(self, kind: str, this: Any = None, **arguments: Any) -> None:
        self.kind, self.arguments = kind, arguments if this is None else {"this": this, **arguments}

    def __add__(self, other: Operand) -> Expression:
        return apply_operator("Add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return apply_operator("Sub", self, other)

    def __mul__(self, other: Operand) -> Expression:
        return apply_operator("Mul", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return apply_operator("Div", self, other)

    def __lt__(self, other: Operand) -> Expression:
        return apply_operator("LT", self, other)

    def __le__(self, other: Operand) -> Expression:
        return apply_operator("LTE", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return apply_operator("GT", self, other)

    def __ge__(self, other: Operand) -> Expression:
        return apply_operator("GTE", self, other)

    def __and__(self, other: Operand) -> Expression:
        return apply_operator("And", self, other)

    def __or__(self, other: Operand) -> Expression:
        return apply_operator("Or", self, other)

    def build_equality(self, other: Operand) -> Expression:
        return apply_operator("EQ", self, other)

    def build_like(self, pattern: str) -> Expression:
        return apply_operator("Like", self, pattern)

    def build_in_list(self, values: Sequence[Operand]) -> Expression:
        """DuckDB turns a list of six or more `values` into a join, so longer lists are split."""
        lists = (list(values[start : start + 5]) for start in range(0, len(values), 5))
        return reduce(Expression.__or__, (Expression("In", self, expressions=x) for x in lists))

    def negate_condition(self) -> Expression:
        return Expression("Not", Expression("Paren", self))

    def cast_to(self, type_name: str) -> Expression:
        return cast_value(self, type_name)

    def trim_characters(self, characters: str, position: str | None = None) -> Expression:
        """`position` is "LEADING", "TRAILING", or None for both ends."""
        return Expression("Trim", self, expression=characters, position=position)

    def take_substring(self, start: int, length: Operand = None) -> Expression:
        """`start` counts from 1."""
        return Expression("Substring", self, start=start, length=length)

    def replace_substring(self, old: Operand, new: str) -> Expression:
        return Expression("Replace", self, expression=old, replacement=new)


def apply_operator(kind: str, left: Operand, right: Operand) -> Expression:
    """Parenthesize the operands so that the engine evaluates them in the order of the tree."""
    if isinstance(left, Expression) and _PRECEDENCE.get(left.kind, 5) < _PRECEDENCE[kind]:
        left = Expression("Paren", left)
    if isinstance(right, Expression) and _PRECEDENCE.get(right.kind, 5) <= _PRECEDENCE[kind]:
        right = Expression("Paren", right)
    return Expression(kind, left, expression=right)


def cast_value(value: Operand, type_name: str) -> Expression:
    return Expression("Cast", value, to=Expression("DataType", type_name))


def fill_null(*values: Operand) -> Expression:
    return Expression("Coalesce", values[0], expressions=list(values[1:]))


def build_case(
    branches: Iterable[tuple[Operand, Operand]], default: Operand = None, subject: Operand = None
) -> Expression:
    """Return a CASE of (condition, result) pairs, or of (value of `subject`, result) pairs."""
    tests, results = map(list, zip(*branches, strict=True))
    # Without a typed result, PostgreSQL would compute in NUMERIC and convert it for each row.
    if isinstance(results[0], float):
        results[0] = cast_value(results[0], "DOUBLE")
    ifs = [
        Expression("If", test, true=Expression("Null") if result is None else result)
        for test, result in zip(tests, results, strict=True)
    ]
    return Expression("Case", subject, ifs=ifs, default=default)


def sum_expressions(summands: Sequence[Expression]) -> Expression:
    """Return the sum as a tree of logarithmic depth."""
    chains = [
        reduce(Expression.__add__, summands[start : start + _MAX_SUMMANDS])
        for start in range(0, len(summands), _MAX_SUMMANDS)
    ]
    return chains[0] if len(chains) == 1 else sum_expressions(chains)


def search_intervals(
    value: Expression, edges: Sequence[Any], results: Sequence[Operand], includes_upper: bool = True
) -> Expression:
    """Return the result for the interval between sorted `edges` that has `value`, or NULL for NULL.

    There is one more result than there are edges. A row takes a logarithmic number of comparisons.
    """
    if not len(edges):
        return build_case([(value.build_equality(value), results[0])])
    step, branches = -(-len(results) // _MAX_BRANCHES), []
    for start in range(0, len(results), step):
        stop = min(start + step, len(results))
        result = results[start]
        if stop - start > 1:
            parts = edges[start : stop - 1], results[start:stop]
            result = search_intervals(value, *parts, includes_upper)
        if stop < len(results):
            test = value <= edges[stop - 1] if includes_upper else value < edges[stop - 1]
        else:
            test = value > edges[start - 1] if includes_upper else value >= edges[start - 1]
        branches.append((test, result))
    return build_case(branches)


def look_up_code(code: Expression, results: dict[int, Operand], default: Operand) -> Expression:
    """Return the result for a non-negative integer `code`, or NULL for NULL."""
    edges, branches = [-1], []
    for key, result in sorted(results.items()):
        if key > edges[-1] + 1:
            edges.append(key - 1)
            branches.append(default)
        edges.append(key)
        branches.append(result)
    return search_intervals(code, edges[1:], [*branches, default])


def subtract_center(value: Expression, center: float, scale: float) -> Expression:
    """Return `value` − `center`, as either 0 or a number that is not negligible beside `scale`.

    PostgreSQL raises an error if a product underflows.
    """
    if center:
        return value - float(center)
    shift = _NEGLIGIBLE_FRACTION * float(scale)
    return value + shift - shift


def evaluate_polynomial(value: Expression, coefficients: np.ndarray) -> Expression:
    """Apply Horner's rule to two or more `coefficients`, of increasing powers."""
    result = value * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * value + coefficient
    return result


def evaluate_piecewise(value: Expression, knots: np.ndarray, pieces: np.ndarray) -> Expression:
    """Return a piecewise polynomial that is constant outside the increasing `knots`.

    Row i of `pieces` has the coefficients of the powers of (`value` − knot i) / width i.
    """
    widths = np.diff(knots)
    results = [
        evaluate_polynomial(subtract_center(value, knot, width) / width, piece)
        if piece[1:].any()
        else piece[0]
        for knot, width, piece in zip(knots, widths, pieces, strict=False)
    ]
    return search_intervals(value, list(knots), [pieces[0, 0], *results, pieces[-1].sum()], False)
