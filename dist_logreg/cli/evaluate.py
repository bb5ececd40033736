"""`dist-logreg evaluate`"""

import json as json_format
from typing import Any

import pandas as pd

from dist_logreg.cli.cluster import CommandCluster
from dist_logreg.cli.formatting import format_scores, print_fields, print_table
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.destinations import validate_output_path
from dist_logreg.tabular.evaluation import EvaluationJob
from dist_logreg.tabular.model import load

_MAX_MATRIX_CLASSES = 20


def run_evaluate(
    cluster: CommandCluster,
    model_path: str,
    data: list[str],
    as_json: bool,
    verbose: int,
    label: str | None = None,
    weight: str | None = None,
    report: str | None = None,
    scheduler: str | None = None,
    **read_options: Any,
) -> None:
    options = ReadOptions(**read_options)
    model = load(model_path, storage_options=options.storage_options)
    job = EvaluationJob(model.state, data, label, weight, options)
    validate_output_path(report, job.source, options.storage_options, model=model_path)
    cluster.connect_client()
    evaluation = job.run(scheduler, verbose)
    if report is not None:
        model.report(report, evaluation, storage_options=options.storage_options)
    if as_json:
        print(json_format.dumps(evaluation.to_dict(), allow_nan=False))
    else:
        _print_evaluation(evaluation)


def _print_evaluation(evaluation: Evaluation) -> None:
    classes, threshold_fields = evaluation.classes.tolist(), {}
    if evaluation.threshold:
        threshold_fields = {
            "positive class": classes[1],
            "threshold": f"{evaluation.threshold:.6g}",
        }
    weight_fields = (
        {} if evaluation.weight == evaluation.rows else {"weight": f"{evaluation.weight:.6g}"}
    )
    print_fields(
        {
            "rows": evaluation.rows,
            **weight_fields,
            **threshold_fields,
            **format_scores(evaluation.get_metrics()),
        }
    )
    print()
    print_table(evaluation.per_class())
    print()
    print_table(evaluation.averages().reset_index(names="mean"))
    if len(classes) <= _MAX_MATRIX_CLASSES:
        matrix = pd.DataFrame(evaluation.confusion_matrix, columns=classes)
        matrix.insert(0, "true \\ predicted", classes, allow_duplicates=True)
        print()
        print_table(matrix)
