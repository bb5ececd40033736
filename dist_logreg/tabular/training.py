"""`train`: validates the options, calls `run_fit`, and builds the `Model`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from dist_logreg._utils.options import (
    build_parameter,
    document_options,
    expand_options,
    get_option_fields,
    validate_choice,
)
from dist_logreg._utils.progress import track_progress
from dist_logreg.evaluation.results import replace_non_finite
from dist_logreg.evaluation.scores import SCORES
from dist_logreg.evaluation.thresholds import parse_threshold
from dist_logreg.fitting.config import (
    FitConfig,
    build_fit_config,
    build_search_config,
    validate_constraint_support,
)
from dist_logreg.fitting.fit import run_fit
from dist_logreg.fitting.options import ESTIMATOR_OPTIONS, FitOptions, SearchOptions
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.fitting.result import FitResult, SearchResult, serialize_history
from dist_logreg.io.frames import buffer_stream
from dist_logreg.io.options import ReadOptions
from dist_logreg.report.coefficient_table import extract_leading_path
from dist_logreg.tabular.auto.options import build_auto_config
from dist_logreg.tabular.destinations import select_read_options, validate_output_path
from dist_logreg.tabular.evaluation import EvaluationJob
from dist_logreg.tabular.formula.parsing import parse_formula
from dist_logreg.tabular.model import Model, load
from dist_logreg.tabular.model_file import ModelState, to_json_value
from dist_logreg.tabular.options import TRAIN_OPTIONS, ConstraintOptions, TableOptions
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.roles import to_column_list
from dist_logreg.tabular.training_data import TableData
from dist_logreg.tabular.updating.data import UpdateData
from dist_logreg.tabular.updating.options import load_prior

# A model file omits these options: they describe one run, and an address can contain a secret.
_UNSTORED_OPTIONS = "scheduler", "verbose", "n_jobs", "warm_start", "checkpoint"
_ESTIMATOR_ONLY_OPTIONS = "lower_bounds", "upper_bounds"


@document_options(TRAIN_OPTIONS)
@expand_options(map(build_parameter, TRAIN_OPTIONS.values()))
def train(data: Any, label: str | int | None = None, **options: Any) -> Model:
    """Train a model on a raw table or on LIBSVM files.

    Parameters
    ----------
    data : str, path, list of these, or a table
        Files, globs, directories or URLs (CSV, Parquet, Arrow IPC, JSON Lines, workbooks, LIBSVM,
        Delta Lake), or a pandas, Dask or Polars frame, an Arrow table or dataset, or a DuckDB
        relation.
    {options}

    Returns
    -------
    Model
        The coefficients, with the encoding that maps new rows to their terms.
    """
    # Passing the signature's default is the same as omitting the option, unless a formula
    # can contradict it.
    options = {
        name: value
        for name, value in options.items()
        if name not in TRAIN_OPTIONS
        or name == "fit_intercept"
        or value is not TRAIN_OPTIONS[name].default
    }
    report = options.pop("report", None)
    job = TrainingJob(data, [report], label=label, **options)
    job.check_outputs(report=report)
    return job.run(save=None if report is None else partial(job.write_report, path=report))


class TrainingJob:
    """The stages of `train`, which the command line calls separately.

    The constructor takes the options that the caller passed, apart from `report`. It validates all
    that it can before a cluster is started or contacted. `output_paths` are those that the caller
    will write, which may be the only URLs that `storage_options` applies to.
    """

    def __init__(
        self,
        data: Any,
        output_paths: Sequence[Any] = (),
        /,
        cv: int | None = None,
        init: Model | str | os.PathLike[str] | None = None,
        threshold: float | str | None = None,
        test: Any = None,
        **options: Any,
    ) -> None:
        if np.ndim(options.get("label", "")):
            raise ValueError(
                "`label` must name a column of the data. To pass X and y, use LogisticRegression"
            )
        old_model = options.get("prior") or init
        if prior := load_prior(options):
            options = prior.inherit_options(options | {"threshold": threshold}, cv=cv, init=init)
            threshold = options.pop("threshold")
        self._table_settings = _pop_options(options, TableOptions)
        table_options = TableOptions(**self._table_settings)
        self._constraint_settings = _pop_options(options, ConstraintOptions)
        constraints = ConstraintOptions(**self._constraint_settings)
        formula = None if table_options.formula is None else parse_formula(table_options.formula)
        if formula and formula.label is not None and table_options.label is None:
            table_options = replace(table_options, label=formula.label)
        if formula and not formula.has_intercept:
            if options.get("fit_intercept"):
                raise ValueError("`fit_intercept=True` contradicts the 0 or - 1 in `formula`")
            options["fit_intercept"] = False
        elif formula and formula.names_intercept and not options.get("fit_intercept", True):
            raise ValueError("`fit_intercept=False` contradicts the 1 in `formula`")
        read_options = ReadOptions(**_pop_options(options, ReadOptions))
        self.storage_options = storage_options = read_options.storage_options
        paths = old_model, options.get("checkpoint"), *output_paths
        test_paths = test if isinstance(test, list | tuple) else [test]
        self._read_options = select_read_options(read_options, data, *paths, *test_paths)
        self._input, self._init = (data := buffer_stream(data)), old_model
        has_clusters = bool(to_column_list(table_options.cluster_by))
        config = _build_train_config(options, cv, threshold, has_clusters)
        self.config = replace(config, cluster_column=table_options.cluster_by)
        validate_constraint_support(self.config, self._constraint_settings | {"prior": prior})
        if init is not None and cv is not None:
            raise ValueError(
                "`init` has no effect with `cv`, whose fits start from each other. Omit one of them"
            )
        if not isinstance(init, Model | str | os.PathLike | None):
            raise ValueError(f"`init` must be a Model or its path, not {type(init).__name__}")
        init_model = (
            init if isinstance(init, Model | None) else load(init, storage_options=storage_options)
        )
        self.data = (partial(UpdateData, prior) if prior else TableData)(
            data,
            table_options,
            self._read_options,
            self.config,
            init_model,
            formula,
            test,
            read_options,
            build_auto_config(table_options, self.config, options),
            constraints,
        )
        for source in self.data.sources:
            checkpoint = self.config.options["checkpoint"]
            validate_output_path(checkpoint, source, storage_options, model=old_model)
        self.recovery = RecoveryManager(
            self._table_settings
            | self.config.get_checkpoint_settings()
            | self._constraint_settings
            | {"threshold": threshold, "prior": None}
            | (prior.get_checkpoint_settings() if prior else {}),
            storage_options,
        )

    def check_outputs(self, model: Any = None, report: Any = None) -> None:
        """Reject output paths that would overwrite an input. `model` may replace `init`."""
        checkpoint = self.config.options["checkpoint"]
        for source in self.data.sources:
            validate_output_path(model, source, self.storage_options, checkpoint=checkpoint)
            for model_path in model, self._init:
                validate_output_path(
                    report, source, self.storage_options, model=model_path, checkpoint=checkpoint
                )

    def run(self, save: Callable[[Model], Any] | None = None) -> Model:
        """Fit the model and pass it to `save`. A checkpoint is kept until `save` has returned."""
        # The tasks of `run_fit` replace this one in the bar until the fit has ended.
        with track_progress("writing", self.config.verbose), self.recovery.manage_checkpoint():
            result = run_fit(self.data, self.config, recovery=self.recovery)
            result.emit_warnings(stacklevel=3)
            model = self._build_model(result)
            if save:
                save(model)
        return model

    def write_report(self, model: Model, path: str | os.PathLike[str]) -> None:
        """Write the report on the test rows or, if there are none, on the training rows."""
        report = partial(model.report, path, storage_options=self.storage_options)
        with track_progress("writing the report", self.config.verbose):
            if model.test_evaluation_:
                return report()
            job = EvaluationJob(model.state, self._input, None, None, self._read_options)
            evaluation = job.run(self.config.scheduler, self.config.verbose)
            return report(evaluation, "the training data, so the scores are optimistic")

    def _build_model(self, result: FitResult) -> Model:
        options = self._table_settings | self.config.options | self._constraint_settings
        options |= self.data.get_inherited_settings()
        settings = {
            name: value
            for name, value in options.items()
            if name not in _UNSTORED_OPTIONS + _ESTIMATOR_ONLY_OPTIONS
        }
        formula = {"formula": text} if (text := self.data.formula_text) else {}
        bounds = self.data.term_bounds.serialize_metadata() if self.data.term_bounds else {}
        state = ModelState(
            TablePredictor(self.data.schema, result.predictor),
            to_json_value(settings),
            to_json_value(_serialize_result(result) | self.data.row_counts | formula | bounds),
            serialize_history(result.history),
            result.inference,
            result.training_summary,
            self.data.curvature,
        )
        return Model(state, result.test_evaluation)


def _pop_options(options: dict[str, Any], option_class: type) -> dict[str, Any]:
    """Remove the public options that `option_class` declares, and return them with defaults."""
    return {
        name: options.pop(name, option.default)
        for name, option in get_option_fields(option_class).items()
    }


def _serialize_result(result: FitResult) -> dict[str, Any]:
    """Return the `fit` member of a model file's header, apart from the row counts."""
    evaluation = result.test_evaluation
    return {
        "C": result.penalty.C,
        "l1_ratio": result.penalty.l1_ratio,
        "converged": result.converged,
        "solver": result.solver,
        "partition": result.partition,
        "partition_reason": result.partition_reason,
        "warnings": result.list_warnings(),
        "search": result.search and _serialize_search(result.search),
        "threshold_choice": result.threshold_choice,
        "test_scores": evaluation and replace_non_finite(evaluation.get_metrics()),
    }


def _serialize_search(search: SearchResult) -> dict[str, Any]:
    return {
        "Cs": search.Cs,
        "l1_ratios": search.l1_ratios,
        "scores": search.path.scores,
        "path": extract_leading_path(search.path.coefficients[..., :-1], *search.best_indices),
    }


def _build_train_config(
    options: dict[str, Any], cv: int | None, threshold: float | str | None, has_clusters: bool
) -> FitConfig:
    """`options` holds only the estimators' parameters that the caller passed."""
    parsed_threshold = None if threshold is None else parse_threshold(threshold)
    if array_names := [name for name in _ESTIMATOR_ONLY_OPTIONS if name in options]:
        raise ValueError(
            f"`{array_names[0]}` is for the estimators. Set `bounds` by column instead"
        )
    if unknown_names := [name for name in options if name not in ESTIMATOR_OPTIONS]:
        raise TypeError(f"train has no option {unknown_names[0]!r}; help(train) lists them")
    if options.get("warm_start"):
        raise ValueError("`warm_start` needs an earlier model. Pass one as `init`")
    if options.get("max_iter") == 0:
        raise ValueError("`max_iter` must be at least 1 to train a model, not 0")
    if cv is not None:
        return replace(
            _build_cv_config(options | {"cluster_by": has_clusters}, cv), threshold=parsed_threshold
        )
    defaults = vars(FitOptions())
    if search_names := [name for name in options if name not in defaults]:
        raise ValueError(f"`{search_names[0]}` has no effect without `cv`")
    if list_names := [name for name in ("C", "alpha", "l1_ratio") if np.ndim(options.get(name, 0))]:
        raise ValueError(f"a list of values for `{list_names[0]}` needs `cv`")
    return replace(build_fit_config(defaults | options, has_clusters), threshold=parsed_threshold)


def _build_cv_config(options: dict[str, Any], cv: int) -> FitConfig:
    if not isinstance(cv, Integral):
        raise ValueError(
            f"`cv` must be a number of folds, not {cv!r}. Use `group` to keep rows together"
        )
    options = options | {"cv": cv}
    for name in "standard_errors", "firth", "weight_type", "cluster_by":
        if options.pop(name, False):
            raise ValueError(
                f"`{name}` needs `C=inf`, but `cv` chooses a penalty. Set only one of them"
            )
    options.pop("warm_start", None)
    for singular, plural in ("C", "Cs"), ("alpha", "alphas"), ("l1_ratio", "l1_ratios"):
        if singular in options and plural in options:
            raise ValueError(f"`{singular}` and `{plural}` are mutually exclusive")
        if singular in options:
            value = options.pop(singular)
            options[plural] = [value] if isinstance(value, Real) else value
    config = build_search_config(vars(SearchOptions()) | options)
    if not config.options["refit"]:
        raise ValueError("train always refits; `refit=False` is only for LogisticRegressionCV")
    validate_choice("scoring", config.options["scoring"] or "accuracy", tuple(SCORES))
    return config
