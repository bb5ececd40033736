"""`dist-logreg export`"""

from pathlib import Path
from typing import Any

from dist_logreg._utils.atomic import open_atomic
from dist_logreg._utils.urls import format_path
from dist_logreg.tabular.destinations import validate_not_overwriting
from dist_logreg.tabular.model import load


def run_export(
    model_path: str, out: str, storage_options: dict[str, Any] | None, **sql_options: Any
) -> None:
    validate_not_overwriting(out, model_path, storage_options)
    name = format_path(out)
    suffix = Path(name).suffix.lower()
    if suffix not in (".onnx", ".sql"):
        raise ValueError(f"--out must end in .onnx or .sql; got {suffix or name!r}")
    if suffix == ".sql" and sql_options["table"] is None:
        raise ValueError("a SQL export needs --table, the name of the table that the query reads")
    for option, value in sql_options.items():
        if suffix == ".onnx" and value is not None:
            raise ValueError(f"--{option} applies only to a SQL export, but --out is {name}")
    model = load(model_path, storage_options=storage_options)
    if suffix == ".onnx":
        model.to_onnx(out, storage_options=storage_options)
    else:
        query = model.to_sql(**sql_options)
        with open_atomic(out, storage_options) as file:
            file.write(f"{query}\n".encode())
    print(f"wrote {name}")
