"""`dist-logreg predict`"""

from typing import Any

from dist_logreg._utils.imports import defer_pandas_import
from dist_logreg._utils.urls import format_path
from dist_logreg.cli.cluster import CommandCluster
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.destinations import validate_not_overwriting
from dist_logreg.tabular.model import load
from dist_logreg.tabular.prediction import PredictionJob


def run_predict(
    cluster: CommandCluster,
    model_path: str,
    data: list[str],
    out: str,
    verbose: int,
    id_columns: list[str] | None = None,
    out_format: str | None = None,
    reasons: int | None = None,
    scheduler: str | None = None,
    **read_options: Any,
) -> None:
    defer_pandas_import()
    options = ReadOptions(**read_options)
    state = load(model_path, storage_options=options.storage_options).state
    validate_not_overwriting(out, model_path, options.storage_options)
    job = PredictionJob(state, data, out, id_columns, out_format, options, reasons)
    cluster.connect_client()
    print(f"wrote {job.run(scheduler, verbose):,} rows to {format_path(out)}")
