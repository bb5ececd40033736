"""`dist-logreg summary`"""

import json
from typing import Any

from dist_logreg._utils.messages import log_warning
from dist_logreg.cli.formatting import format_inference, print_fields, print_table
from dist_logreg.evaluation.results import replace_non_finite
from dist_logreg.report.specification import describe_specification
from dist_logreg.tabular.model import Model, load

# A longer table of terms is abridged to this many columns, and this many rows for each of them.
_MAX_FULL_ROWS, _MAX_COLUMNS, _MAX_ROWS_PER_COLUMN = 1000, 50, 10


def run_summary(
    path: str,
    as_json: bool,
    show_all: bool,
    confidence: float | None,
    storage_options: dict[str, Any] | None,
) -> None:
    model = load(path, storage_options=storage_options)
    if confidence is not None and not model.state.inference:
        raise ValueError("--confidence needs a model that was trained with --standard-errors")
    table = model.summary() if confidence is None else model.summary(confidence)
    for text in model.state.metadata.get("warnings", []):
        log_warning(text)
    if as_json:
        json_rows = (json.dumps(replace_non_finite(row)) for row in table.to_dict("records"))
        print("[", ",\n ".join(json_rows), "]", sep="")
        return
    if model.state.effects:
        _print_by_column(model, table, show_all or len(table) <= _MAX_FULL_ROWS)
    else:
        print_terms(table)
        if not model.state.predictor.schema.is_libsvm:
            log_warning("the model file predates importances; retrain the model to see them")
    if model.state.inference and model.state.inference.covariance:
        print("\nWald tests")
        _print_wald_tests(model.wald_tests(), show_all)
    if fields := describe_specification(model.settings_, model.state.metadata) | format_inference(
        model
    ):
        print()
        print_fields(fields)


def print_terms(table: Any) -> None:
    """Print rows of `Model.summary`. A term's name already shows its column."""
    print_table(table.drop(columns=["column", "importance", "weight_type"], errors="ignore"))


def _print_wald_tests(tests: Any, show_all: bool) -> None:
    if show_all or len(tests) <= _MAX_FULL_ROWS:
        print_table(tests)
        return
    print_table(tests.nsmallest(_MAX_COLUMNS, "p_value"))
    print(f"\nThese are the {_MAX_COLUMNS} smallest of {len(tests):,} p-values. --all prints all.")


def _print_by_column(model: Model, table: Any, show_all: bool) -> None:
    importances = model.importances()
    shown_columns = importances if show_all else importances.head(_MAX_COLUMNS)
    print_table(shown_columns)
    print()
    if show_all:
        print_terms(table)
        return
    ranks = {name: rank for rank, name in enumerate(["Intercept", *shown_columns["column"]])}
    magnitudes = table["coef"].abs()[table["column"].isin(list(ranks))]
    largest = magnitudes.groupby(table["column"]).nlargest(_MAX_ROWS_PER_COLUMN)
    rows = table.loc[largest.index.get_level_values(-1)]
    print_terms(rows.sort_values("column", key=lambda names: names.map(ranks), kind="stable"))
    print(
        f"\nThese are the largest {len(rows):,} of {len(table):,} coefficients, in "
        f"{len(shown_columns):,} of {len(importances):,} columns. --all prints every one."
    )
