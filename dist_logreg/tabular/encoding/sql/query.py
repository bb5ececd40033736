"""A query as a chain of steps, each of which selects named values from the one before."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from dist_logreg.tabular.encoding.sql.expressions import Expression

SOURCE_ALIAS = "t"  # of the table or step that a step reads
# PostgreSQL selects at most 1,664 columns, and SQLite 2,000.
MAX_STEP_WIDTH = 1600


@dataclass(repr=False)
class SqlQuery:
    remaining_column_count: int  # the number of optional values that may still be named
    _values: dict[str, Expression] = field(default_factory=dict)
    _step_indices: dict[str, int] = field(default_factory=dict)

    def bind_value(self, value: Expression, is_optional: bool = False) -> Expression:
        """Return a reference to `value`, which the query then computes once for each row.

        `value` reads either the table or other bound values. If it `is_optional` and the steps
        have no spare columns, it is returned as it is.
        """
        if value.kind == "Reference" or (is_optional and self.remaining_column_count <= 0):
            return value
        self.remaining_column_count -= is_optional
        name = f"v{len(self._values) + 1}"
        steps = map(self._step_indices.__getitem__, _find_references([value]))
        self._values[name], self._step_indices[name] = value, max(steps, default=-1) + 1
        return Expression("Reference", name)

    def plan_steps(self, outputs: Iterable[Expression]) -> list[dict[str, Expression]]:
        """Return the columns of each step, without the values that `outputs` do not depend on."""
        required, steps = _find_references(outputs), defaultdict[int, dict[str, Expression]](dict)
        for index in reversed(range(max(self._step_indices.values()) + 1)):
            for name in filter(required.__contains__, self._values):
                is_computed = self._step_indices[name] == index
                steps[index][name] = (
                    self._values[name] if is_computed else Expression("Reference", name)
                )
            required = _find_references(steps[index].values())
        return [steps[index] for index in sorted(steps)]


def _find_references(values: Iterable[Expression]) -> set[str]:
    names, visited, pending = set(), set(), list(values)
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited.add(id(value))
        if value.kind == "Reference":
            names.add(value.arguments["this"])
        for argument in value.arguments.values():
            items = argument if isinstance(argument, list) else [argument]
            pending += (item for item in items if isinstance(item, Expression))
    return names
