"""Convert a recorded query to SQLGlot's expression tree, and that tree to text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlglot import ErrorLevel, exp
from sqlglot.errors import UnsupportedError
from sqlglot.generator import Generator

from dist_logreg._utils.messages import format_value
from dist_logreg.tabular.encoding.sql.expressions import Expression, Operand, build_case
from dist_logreg.tabular.encoding.sql.query import SOURCE_ALIAS, SqlQuery

# The default dialect is SQLite's syntax, with type names that mean the same in all three engines.
_PORTABLE_TYPES = {"DOUBLE": "DOUBLE PRECISION", "BIGINT": "BIGINT", "TEXT": "TEXT"}
# These planners substitute a step's values into each of their uses, unless it has an OFFSET.
_INLINING_DIALECTS = None, "mysql", "postgres", "sqlite"
_MAX_LIMIT = (1 << 62) - 1  # DuckDB's; SQLite allows no OFFSET without a LIMIT


@dataclass
class SqlRenderer:
    dialect: str | None
    is_pretty: bool = True

    def render_query(
        self, query: SqlQuery, outputs: Sequence[tuple[str, Expression]], table: Sequence[str]
    ) -> str:
        """Return one SELECT of the named `outputs`. `table` has the parts of a qualified name."""
        parts = map(self._convert_identifier, reversed(table))
        source = exp.Table(**dict(zip(("this", "db", "catalog"), parts, strict=False)))
        prefix = "stage" if table[-1].lower().startswith("step") else "step"
        steps = []
        for number, step in enumerate(query.plan_steps(value for _, value in outputs), 1):
            columns = [(exp.to_identifier(name), value) for name, value in step.items()]
            select = self._build_select(columns, source)
            if self.dialect in _INLINING_DIALECTS:
                select = select.limit(_MAX_LIMIT, copy=False).offset(0, copy=False)
            name = f"{prefix}_{number}"
            steps.append(exp.CTE(this=select, alias=exp.TableAlias(this=exp.to_identifier(name))))
            source = exp.Table(this=exp.to_identifier(name))
        columns = [(self._convert_identifier(name), value) for name, value in outputs]
        select = self._build_select(columns, source)
        select.set("with_", exp.With(expressions=steps))
        try:
            return select.sql(
                self.dialect or "sqlite",
                copy=False,
                pretty=self.is_pretty,
                max_text_width=100,
                unsupported_level=ErrorLevel.RAISE,
            )
        except UnsupportedError as error:
            raise ValueError(
                f"`dialect={self.dialect!r}` cannot express the model: {str(error).splitlines()[0]}"
            ) from None

    def _build_select(self, columns: list[tuple[Any, Expression]], source: Any) -> Any:
        # Columns are qualified, because SQLite reads an unknown quoted name as a string.
        source.set("alias", exp.TableAlias(this=exp.to_identifier(SOURCE_ALIAS)))
        aliases = [
            exp.Alias(this=self._convert_value(value), alias=name) for name, value in columns
        ]
        return exp.Select(expressions=aliases, from_=exp.From(this=source))

    def _convert_value(self, value: Any) -> Any:
        match value:
            case Expression():
                return self._convert_expression(value.kind, value.arguments)
            case list():
                return list(map(self._convert_value, value))
            case None:
                return None
            case str():
                return exp.Literal.string(self._validate_text(value))
            case bool():
                return exp.Boolean(this=value)
            case int() | np.integer():
                return exp.Literal.number(value)
        if not math.isfinite(value):
            raise ValueError(f"SQL has no literal for the model's constant {value}")
        # Without an exponent, DuckDB would read a DECIMAL.
        text = repr(abs(float(value)))
        literal = exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)
        return exp.Neg(this=literal) if value < 0 else literal

    def _convert_expression(self, kind: str, arguments: dict[str, Any]) -> Any:
        name: Any = arguments.get("this")
        if kind in ("Input", "Reference"):
            column = (
                self._convert_identifier(name) if kind == "Input" else exp.Identifier(this=name)
            )
            return exp.Column(this=column, table=exp.Identifier(this=SOURCE_ALIAS))
        if kind == "DataType":
            if self.dialect is None:
                return exp.DataType(this=exp.DType.USERDEFINED, kind=_PORTABLE_TYPES[name])
            return exp.DataType(this=exp.DType[name])
        if kind == "Trim":
            return self._convert_trim(name, arguments["expression"], arguments["position"])
        converted = {key: self._convert_value(value) for key, value in arguments.items()}
        if kind == "Div":  # the operands are doubles already, so SQLGlot must not cast them
            converted["typed"] = True
        node = getattr(exp, kind)(**converted)
        if self.dialect == "mysql" and kind == "Cast" and node.is_type(exp.DType.TEXT):
            # The default collation ignores case and accents.
            return exp.Collate(this=node, expression=exp.Var(this="utf8mb4_0900_bin"))
        return node

    def _convert_trim(self, text: Expression, characters: str, position: str | None) -> Any:
        if self.dialect == "mysql":  # its TRIM removes a substring, not a set of characters
            run = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in characters) + "]+"
            patterns = {"LEADING": rf"\A{run}", "TRAILING": rf"{run}\z"}
            pattern = patterns[position] if position else "|".join(patterns.values())
            replaced = Expression("RegexpReplace", text, expression=pattern, replacement="")
            return self._convert_value(replaced)
        character_set: Operand = characters
        if self.dialect in (None, "postgres") and not characters.isascii():
            # A PostgreSQL database in SQL_ASCII trims bytes, and would cut the last one off "é".
            is_unicode = Expression("Length", "é").build_equality(1)
            ascii_characters = "".join(filter(str.isascii, characters))
            character_set = build_case([(is_unicode, characters)], ascii_characters)
        return exp.Trim(
            this=self._convert_value(text),
            expression=self._convert_value(character_set),
            position=position,
        )

    def _convert_identifier(self, name: str) -> Any:
        return exp.Identifier(this=self._validate_text(name), quoted=True)

    def _validate_text(self, text: str) -> str:
        if "\0" in text:
            raise ValueError(f"{format_value(text)} has a NUL character, which SQL cannot quote")
        if Generator.SENTINEL_LINE_BREAK in text:  # formatting would replace it with a line break
            self.is_pretty = False
        return text
