"""Formatting of the fields and tables that the commands print."""

import sys
from typing import Any

from rich.cells import cell_len

from dist_logreg._utils.messages import escape_unprintable, format_bytes

_MAX_PADDED_WIDTH = 48
_METRIC_LABELS = {"log_loss": "log-loss", "roc_auc": "ROC AUC", "brier_score": "Brier score"}


def format_fit_metadata(model: Any, last_iteration: Any) -> dict[str, str]:
    return {
        "grid": "{} x {}".format(*model.partition_),
        "solver": model.solver_,
        "objective": f"{last_iteration['objective']:.10g}",
        "iterations": str(model.n_iter_[0]),
        "rounds": str(int(last_iteration["rounds"])),
        "bytes": format_bytes(int(last_iteration["bytes"])),
    }


def format_scores(scores: dict[str, Any], prefix: str = "") -> dict[str, str]:
    return {
        prefix + _METRIC_LABELS.get(name, name.replace("_", " ")): "nan"
        if value is None
        else f"{value:.4f}"
        for name, value in scores.items()
    }


def format_inference(model: Any) -> dict[str, str]:
    if model.aic_ is None:
        return {}
    statistics = {
        "deviance": model.deviance_,
        "null deviance": model.null_deviance_,
        "AIC": model.aic_,
    }
    error_type = {"standard errors": model.state.inference.describe_errors()}
    if weight_type := model.state.inference.weight_type:
        error_type["weights"] = weight_type
    return error_type | {name: f"{value:.2f}" for name, value in statistics.items()}


def print_fields(fields: dict[str, Any]) -> None:
    name_width = max(16, *map(len, fields)) + 2
    for name, value in fields.items():
        print(f"{name:{name_width}}{escape_unprintable(value)}")


def print_table(table: Any) -> None:
    """Print a DataFrame. Numeric columns other than the first are right-aligned."""
    columns = []
    for index, (name, column) in enumerate(table.items()):
        is_number, values = index > 0 and column.dtype.kind in "iuf", column.tolist()
        cells = map(
            "{:.6g}".format if is_number and column.dtype.kind == "f" else escape_unprintable,
            values,
        )
        columns.append(_pad_cells([escape_unprintable(name), *cells], is_number))
    sys.stdout.writelines("  ".join(row) + "\n" for row in zip(*columns, strict=True))


def _pad_cells(cells: list[str], is_right_aligned: bool) -> list[str]:
    """Pad `cells` to one display width, in which a CJK character counts twice."""
    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    max_width = min(max(widths), _MAX_PADDED_WIDTH)
    paddings = (" " * (max_width - width) for width in widths)
    return [
        padding + cell if is_right_aligned else cell + padding
        for cell, padding in zip(cells, paddings, strict=True)
    ]
