"""`dist-logreg train`"""

from functools import partial
from typing import Any

from dist_logreg._utils.imports import defer_pandas_import
from dist_logreg._utils.messages import log_warning
from dist_logreg._utils.progress import print_progress
from dist_logreg.cli.cluster import CommandCluster
from dist_logreg.cli.formatting import (
    format_fit_metadata,
    format_inference,
    format_scores,
    print_fields,
)
from dist_logreg.cli.summary import print_terms
from dist_logreg.report.specification import describe_specification
from dist_logreg.tabular.file_source import FileSource
from dist_logreg.tabular.memory_estimate import estimate_training_memory
from dist_logreg.tabular.model import Model
from dist_logreg.tabular.training import TrainingJob

_MAX_LISTED_CLASSES = 30


def run_train(
    cluster: CommandCluster,
    model_path: str | None = None,
    report: str | None = None,
    *,
    data: list[str],
    **options: Any,
) -> None:
    defer_pandas_import()
    job = TrainingJob(data, **options)
    job.check_outputs(model_path, report)
    if not cluster.is_selected:
        source = job.data.source
        assert isinstance(source, FileSource)
        required_bytes = estimate_training_memory(
            source, job.data.initial_roles, job.config.fold_count, job.data.has_auto_features
        )
        choice = cluster.select_by_memory(required_bytes)
        if job.config.verbose:
            print_progress(choice)
    cluster.connect_client()
    save = partial(Model.save, path=model_path or "", storage_options=job.storage_options)
    trained_model = job.run(None if model_path is None else save)
    print_fields(_describe_model(trained_model))
    if report is not None:
        job.write_report(trained_model, report)
    if trained_model.state.inference:
        print()
        print_terms(trained_model.summary())
    if model_path is None:
        log_warning("the model is not saved; set --model FILE to save it")


def _describe_model(model: Model) -> dict[str, Any]:
    classes = list(map(str, model.classes_))
    fields = {
        "rows": model.rows_["training"],
        "features": model.coef_.shape[1],
        "classes": ", ".join(classes)
        if len(classes) <= _MAX_LISTED_CLASSES
        else f"{len(classes)} of them",
        **({"positive class": classes[1]} if len(classes) == 2 else {}),
        **format_fit_metadata(model, model.state.history[-1]),
        "converged": "yes" if model.converged_ else "no",
    }
    if model.scores_ is not None:
        scoring, best_score = (
            model.settings_["scoring"] or "accuracy",
            model.scores_.mean(axis=0).max(),
        )
        fields |= {
            "C": f"{model.C_:.6g}",
            "alpha": f"{model.alpha_:.6g}",
            "l1 ratio": model.l1_ratio_,
        }
        fields |= format_scores({scoring.removeprefix("neg_"): abs(best_score)}, "cv ")
    if model.settings_.get("features"):
        fields |= {"C": f"{model.C_:.6g}", "formula": model.formula_}
    fields |= describe_specification(model.settings_, model.state.metadata | {"formula": None})
    fields |= format_inference(model)
    if threshold_rates := dict(model.threshold_choice_ or {}):
        fields["threshold"] = f"{model.threshold_:.6g}, for {threshold_rates.pop('rule')}"
        fields |= format_scores(threshold_rates, "held-out ")
    elif model.threshold_ not in (None, 0.5):
        fields["threshold"] = model.threshold_
    if scores := model.test_scores_:
        fields |= {"test rows": model.rows_["test"]} | format_scores(scores, "test ")
    return fields
