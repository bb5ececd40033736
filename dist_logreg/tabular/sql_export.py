"""Export a table model and its encoding as one SQL query.

The features build the logits; this module adds the probabilities and the prediction.
"""

import csv
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

from scipy.special import logit

from dist_logreg._utils.messages import format_value, log_warning
from dist_logreg._utils.options import validate_choice
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.tabular.encoding.sql.expressions import (
    Expression,
    apply_operator,
    build_case,
    cast_value,
    sum_expressions,
)
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs
from dist_logreg.tabular.encoding.sql.query import MAX_STEP_WIDTH, SqlQuery
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.required_columns import drop_features, find_unused_features
from dist_logreg.tabular.roles import Columns, to_column_list
from dist_logreg.tabular.sql_rendering import SqlRenderer

_TESTED_DIALECTS = None, "duckdb", "postgres", "sqlite"
# SQLGlot has more, but does not adapt their case-insensitive comparisons or their TRIM.
_UNTESTED_DIALECTS = (
    "athena",
    "bigquery",
    "databricks",
    "mysql",
    "redshift",
    "snowflake",
    "spark",
    "trino",
)
_MAX_EXPONENT = 700.0  # PostgreSQL raises an error if EXP overflows or underflows
_MAX_LOGIT = 8e307  # the difference of two logits must be finite too
_MAX_COMPARED_LOGITS = 8


def build_sql(
    predictor: TablePredictor, table: str, dialect: str | None, id_columns: Columns
) -> str:
    table_parts = _parse_table_name(table)
    if isinstance(dialect, str):
        dialect = "postgres" if dialect.lower() == "postgresql" else dialect.lower()
    validate_choice("dialect", dialect, (*_TESTED_DIALECTS, *_UNTESTED_DIALECTS))
    used_predictor = drop_features(predictor, find_unused_features(predictor))
    schema, linear = used_predictor.schema, used_predictor.linear
    if schema.is_libsvm:
        raise ValueError(
            "a model of LIBSVM files has no columns for SQL to read. Export it as ONNX"
        )
    names = ["prediction", *(f"p_{value}" for value in linear.classes.tolist())]
    id_names = _resolve_id_columns(id_columns, names)
    query = SqlQuery(MAX_STEP_WIDTH - len(schema.input_columns) - len(id_names))
    ids = [query.bind_value(Expression("Input", name)) for name in id_names]
    summands = schema.export_sql(
        SqlInputs(query, schema.allows_missing, schema.na_values), linear.coef.T
    )
    logits = [
        query.bind_value(sum_expressions([cast_value(intercept, "DOUBLE"), *terms]))
        for intercept, terms in zip(linear.intercept, summands, strict=True)
    ]
    logits = [
        query.bind_value(build_case([(Expression("Abs", value) < _MAX_LOGIT, value)]))
        for value in logits
    ]
    build_outputs = _build_binary_outputs if len(logits) == 1 else _build_multiclass_outputs
    values = [*ids, *build_outputs(query, logits, linear)]
    outputs = list(zip([*id_names, *names], values, strict=True))
    sql = SqlRenderer(dialect).render_query(query, outputs, table_parts)
    if dialect in _UNTESTED_DIALECTS:
        log_warning(
            f"`dialect={dialect!r}` is not covered by tests; compare its results with predict's"
        )
    return sql


def _parse_table_name(table: Any) -> list[str]:
    """Split a qualified name at its dots. A part that contains a dot is in double quotes."""
    try:
        parts = next(csv.reader([table], delimiter=".", strict=True))
    except csv.Error:  # also if `table` is not a string
        parts = []
    if not (0 < len(parts) <= 3 and all(parts)):
        raise ValueError(
            f"`table` must be a name such as 'loans' or 'risk.loans', not {format_value(table)}"
        )
    return parts


def _resolve_id_columns(id_columns: Columns, output_names: list[str]) -> list[str]:
    names: list[Any] = list(dict.fromkeys(to_column_list(id_columns)))
    for name in names:
        if not (isinstance(name, str) and name):
            raise ValueError(f"`id` must name columns of the table, not {format_value(name)}")
        if name in output_names:
            raise ValueError(
                f"the `id` column {format_value(name)} has the same name as an output column"
            )
    return names


def _build_binary_outputs(
    query: SqlQuery, logits: list[Expression], linear: LinearPredictor
) -> list[Expression]:
    [value], (negative, positive) = logits, linear.classes.tolist()
    cutoff = float(logit(linear.threshold or 0.5))
    prediction = build_case([(value > cutoff, positive), (value <= cutoff, negative)])
    return [prediction, _compute_sigmoid(value * -1.0), _compute_sigmoid(value)]


def _compute_sigmoid(value: Expression) -> Expression:
    probability = apply_operator("Div", 1.0, Expression("Exp", value * -1.0) + 1.0)
    return build_case([(value < -_MAX_EXPONENT, 0.0), (value > _MAX_EXPONENT, 1.0)], probability)


def _compute_log_sigmoid(value: Expression) -> Expression:
    result = Expression("Ln", Expression("Exp", value * -1.0) + 1.0) * -1.0
    return build_case([(value < -_MAX_EXPONENT, value), (value > _MAX_EXPONENT, 0.0)], result)


def _build_multiclass_outputs(
    query: SqlQuery, logits: list[Expression], linear: LinearPredictor
) -> list[Expression]:
    maximum = _bind_maximum(query, logits)
    labels = zip(logits, linear.classes.tolist(), strict=True)
    prediction = query.bind_value(build_case(labels, subject=maximum))
    if linear.one_vs_rest:
        maximum, *logits = map(_compute_log_sigmoid, [maximum, *logits])
    odds = [
        query.bind_value(build_case([(shifted < -_MAX_EXPONENT, 0.0)], Expression("Exp", shifted)))
        for shifted in (value - maximum for value in logits)
    ]
    total = query.bind_value(sum_expressions(odds))
    return [prediction, *(value / total for value in odds)]


def _bind_maximum(query: SqlQuery, values: Sequence[Expression]) -> Expression:
    """Return the maximum, or NULL if any value is. SQLite has no GREATEST."""
    maxima = []
    for start in range(0, len(values), _MAX_COMPARED_LOGITS):
        group = values[start : start + _MAX_COMPARED_LOGITS]
        branches = (
            (reduce(and_, (value >= other for other in group if other is not value)), value)
            for value in group
        )
        maxima.append(query.bind_value(build_case(branches)) if len(group) > 1 else group[0])
    return maxima[0] if len(maxima) == 1 else _bind_maximum(query, maxima)
