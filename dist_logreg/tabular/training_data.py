"""`TableData`: reads, splits and encodes a table into the `Dataset` that `run_fit` needs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.messages import format_count, format_list, format_value, log_warning
from dist_logreg._utils.progress import print_progress
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.layout import get_grid_shape
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.inference import Inference, validate_inference
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting.config import FitConfig
from dist_logreg.fitting.data import Dataset
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.fitting.result import FitResult
from dist_logreg.io.labels import get_output_count
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.optimize.problem import Problem
from dist_logreg.tabular import design
from dist_logreg.tabular.auto.options import AutoConfig
from dist_logreg.tabular.constraints.coefficients import build_coefficient_options
from dist_logreg.tabular.constraints.names import resolve_constraints
from dist_logreg.tabular.data_source import DataSource, create_source
from dist_logreg.tabular.design_matrix import encode_table
from dist_logreg.tabular.effects.groups import AdditiveModel
from dist_logreg.tabular.effects.sampling import draw_row_sample
from dist_logreg.tabular.effects.statistics import EffectStatistics, compute_effect_statistics
from dist_logreg.tabular.encoding.classes import LabelEncoding
from dist_logreg.tabular.encoding.level_variants import log_level_variants
from dist_logreg.tabular.encoding.schema import Schema, TableSchema, format_column_lines
from dist_logreg.tabular.evaluation import evaluate_batches
from dist_logreg.tabular.fingerprints import fingerprint_table
from dist_logreg.tabular.formula.parsing import Formula
from dist_logreg.tabular.formula.terms import declare_categories, format_formula
from dist_logreg.tabular.inference.marginal_effects import add_sample_effects
from dist_logreg.tabular.loading import TableLoader
from dist_logreg.tabular.model import Model
from dist_logreg.tabular.model_file import to_class_array
from dist_logreg.tabular.options import ConstraintOptions, TableOptions
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.roles import ColumnRoles, resolve_libsvm_roles, resolve_table_roles
from dist_logreg.tabular.row_progress import track_rows
from dist_logreg.tabular.separate_test_set import SeparateTestSet
from dist_logreg.tabular.splitting import SplitConfig, split_table, validate_split_options
from dist_logreg.tabular.successes import SuccessEncoding
from dist_logreg.tabular.table import DistributedTable
from dist_logreg.tabular.updating.curvature import Curvature
from dist_logreg.tabular.updating.measurement import measure_curvature

MAX_COEFFICIENTS = 200_000_000


class TableData:
    """The `TrainingData` of `train`. The constructor checks the columns without a cluster.

    Attributes
    ----------
    source : DataSource
    initial_roles : ColumnRoles
        The roles according to the first file.
    schema : Schema
        The encoding that the last call of `load_dataset` derived.
    formula_text : str or None
        Its terms as a formula with no dot, if a formula defines them.
    term_bounds : TermBounds or None
        The bounds of those terms, from `bounds` and `monotone`.
    row_counts : dict
        Its counts of rows, under the model file's keys `rows` and `class_rows`. With `trials`,
        `trials_column` and `has_proportions` replace the second.
    curvature : Curvature or None
        What a later update needs, once the fit has ended.
    """

    _previous_curvature: Curvature | None = None  # of the earlier rows, in an update

    def __init__(
        self,
        data: Any,
        options: TableOptions,
        read_options: ReadOptions,
        config: FitConfig,
        init: Model | None,
        formula: Formula | None,
        test: Any,
        test_read_options: ReadOptions,
        auto: AutoConfig | None,
        constraints: ConstraintOptions,
    ) -> None:
        validate_split_options(options, config, test is not None)
        if options.trials is not None:
            config.validate_trials()
        self._options, self._read_options = options, read_options
        self._formula, self._auto, self._constraints = formula, auto, constraints
        self.has_auto_features = auto is not None
        self._chosen_C: float | None = None
        self.formula_text: str | None = None
        self._config, self._init, self._is_lazy = config, init, is_dask_collection(data)
        self.source = self._create_source(data)
        self.initial_roles = roles = self._resolve_roles(len(self.source.files) <= 1)
        self._test_set = (
            None
            if test is None
            else SeparateTestSet(test, test_read_options, self.source, roles, options.exact_labels)
        )

    @property
    def sources(self) -> list[DataSource]:
        """`source`, followed by that of `test` if there is one."""
        return [self.source, self._test_set.source] if self._test_set else [self.source]

    def load_dataset(self, backend: Backend, recovery: RecoveryManager) -> Dataset:
        config = self._config
        self.source.open_on_workers(backend)
        roles = self._resolve_roles(has_all_headers=True)
        # `partition="auto"` cannot choose before the schema is known, so it reads by row.
        grid_shape = get_grid_shape(config.partition, len(backend.workers))
        full_table = self._read_table(backend, roles, grid_shape if backend.is_remote else (1, 1))
        if recovery.checkpoint or (backend.is_remote and self._is_lazy):
            recovery.verify_fingerprint("data", partial(fingerprint_table, backend, full_table))
        split = SplitConfig.from_options(self._options, roles, config)
        table, test_batches = split_table(backend, full_table, split)
        self._validate_classes(table, roles)
        self.row_counts = _count_rows(full_table, table, roles)
        self.schema = schema = self._build_schema(backend, table, test_batches, roles)
        self._validate_size(len(table.classes.values))
        coefficient_options, self.term_bounds = build_coefficient_options(
            roles.constraints, schema, len(table.classes.values)
        )
        if config.verbose:
            _print_encoding(schema, roles, table.classes.values)
        has_folds, test_weight = bool(split.fold_count), roles.weight
        has_proportions = isinstance(table.classes, SuccessEncoding) and table.classes.is_proportion
        sample_parts: list[list[WorkerFuture]] = []
        if not schema.is_libsvm:  # which has no columns to describe
            sample_layout, sample_parts = draw_row_sample(backend, table, schema, roles.weight)
        arrays = encode_table(backend, table, schema, roles, has_folds)
        classes = to_class_array(table.classes.values)
        if self._test_set:
            test_batches, count = self._test_set.load_batches(
                backend, schema, classes, has_proportions, config.verbose
            )
            self.row_counts["rows"]["test"], test_weight = count, self._test_set.weight

        def evaluate_test_rows(linear: LinearPredictor) -> Evaluation | None:
            return evaluate_batches(
                backend,
                test_batches,
                TablePredictor(schema, linear),
                test_weight,
                bool(roles.trials),
            )

        def summarize_training_rows(linear: LinearPredictor) -> EffectStatistics:
            assert not schema.is_libsvm
            model = AdditiveModel(schema.features, linear)
            return compute_effect_statistics(backend, model, sample_layout, sample_parts)

        def add_effects(linear: LinearPredictor, inference: Inference) -> Inference:
            sample = backend, sample_layout, sample_parts
            return add_sample_effects(TablePredictor(schema, linear), inference, *sample)

        return Dataset(
            arrays,
            feature_names=schema.get_term_names(),
            warm_start=_build_warm_start(self._init, schema, classes) if self._init else None,
            classes=classes,
            class_weight=_index_class_weight(config.class_weight, table.classes),
            scaling=schema.get_scaling(),
            one_hot_ranges=schema.get_one_hot_ranges(),
            C=self._chosen_C,
            coefficient_options=coefficient_options,
            has_folds=has_folds,
            has_chained_folds=bool(roles.time),
            evaluate_test_rows=evaluate_test_rows if test_batches else None,
            summarize_training_rows=summarize_training_rows if sample_parts else None,
            on_fit_end=self._store_curvature,
            add_sample_effects=add_effects if sample_parts else None,
            retained_futures=[*test_batches, *sample_parts, table.splitter_copies],
            validate_source=self._validate_sources,
        )

    def prepare_reload(self, backend: Backend, recovery: RecoveryManager) -> bool:
        self._validate_sources()
        return all(source.has_same_access(backend) for source in self.sources)

    def get_inherited_settings(self) -> dict[str, Any]:
        """Return the settings to store in place of those that the fit ran with."""
        return {}

    def _create_source(self, data: Any) -> DataSource:
        label = self._options.label
        is_name = isinstance(label, str) and not label.lstrip("-").isdigit()
        return create_source(data, self._read_options, SchemaHints((str(label),) * is_name))

    def _create_loader(self, *arguments: Any) -> TableLoader:
        return TableLoader(*arguments)

    def _store_curvature(
        self, problem: Problem, result: FitResult, logits: DistributedValue | None
    ) -> None:
        is_balanced = self._config.class_weight == "balanced"
        self.curvature = measure_curvature(
            problem, result, logits, self._previous_curvature, is_balanced
        )

    def _validate_sources(self) -> None:
        for source in self.sources:
            source.validate_unchanged()

    def _resolve_roles(self, has_all_headers: bool) -> ColumnRoles:
        if self.source.is_libsvm:
            roles, header = resolve_libsvm_roles(self._options), None
        else:
            headers = self.source.headers
            roles = resolve_table_roles(self._options, headers, has_all_headers, self._formula)
            header = headers[0]
        return replace(roles, constraints=resolve_constraints(self._constraints, roles, header))

    def _read_table(
        self, backend: Backend, roles: ColumnRoles, grid_shape: tuple[int, int]
    ) -> DistributedTable:
        if self._config.verbose:
            print_progress(f"reading {self.source.description}")
        roles = replace(roles, categorical=roles.categorical | roles.text)
        if roles.time:  # its type is inferred as a feature's is, and every batch needs it
            features = list(dict.fromkeys([*roles.features, roles.time]))
            roles, grid_shape = replace(roles, features=features), (grid_shape[0], 1)
        with track_rows("reading", self.source, self._config.verbose) as report_count:
            loader = self._create_loader(
                backend, self.source, roles, self._options, self._read_options, report_count
            )
            table = loader.load_table(grid_shape)
        for notice in table.classes.notices:
            log_warning(notice)
        dropped = {"no label": table.unlabeled_count, "a missing value": table.incomplete_count}
        for cause, count in dropped.items():
            if count:
                log_warning(f"dropped {format_count(count, 'row')} with {cause}")
        return table

    def _validate_classes(self, table: DistributedTable, roles: ColumnRoles) -> None:
        labels, counts = table.classes.values, table.class_counts.sum(axis=0)
        if len(labels) < 2:
            raise ValueError(
                f"a fit needs two classes, but the label {format_value(roles.label)} "
                f"has only {format_list(labels) or 'missing values'}"
            )
        if not (counts.all() or roles.trials):
            raise ValueError(
                f"the class {format_value(labels[counts.argmin()])} has no training rows"
            )
        if len(labels) > 2 and self._config.threshold:
            raise ValueError(f"`threshold` needs two classes, but the label has {len(labels)}")
        if roles.offset and len(roles.offset) != (expected := get_output_count(len(labels))):
            raise ValueError(
                f"with {len(labels)} classes, `offset` needs "
                f"{format_count(expected, 'column')}, not {len(roles.offset)}"
            )

    def _build_schema(
        self,
        backend: Backend,
        table: DistributedTable,
        test_batches: list[list[WorkerFuture]],
        roles: ColumnRoles,
    ) -> Schema:
        source, options, config = self.source, self._options, self._config
        if source.is_libsvm:
            batches = [*table.column_groups[0].batches, *(groups[0] for groups in test_batches)]
            return design.build_libsvm_schema(backend, batches)
        builder = design.FeatureBuilder(
            backend, table, roles, options, config.fit_intercept, config.is_penalized
        )
        features, excluded_columns = builder.build_features(terms := roles.terms)
        if self._auto:
            from dist_logreg.tabular.auto.selection import select_terms

            class_weight = _index_class_weight(config.class_weight, table.classes)
            terms, self._chosen_C = select_terms(
                builder, features, config, class_weight, self._auto.C
            )
            features, excluded_terms = builder.build_features(terms)
            excluded_columns |= excluded_terms
        if terms:
            terms = builder.text_builder.resolve_terms(terms)
            self.formula_text = format_formula(
                roles.label, declare_categories(terms, roles.categorical), config.fit_intercept
            )
        for reason in dict.fromkeys(excluded_columns.values()):
            names = [name for name in excluded_columns if excluded_columns[name] == reason]
            log_warning(f"left out {format_list(names)}: {reason}")
        log_level_variants(features)
        return TableSchema(
            features,
            roles.label,
            source.columns,
            source.has_header,
            source.decimal,
            roles.offset,
            options.missing,
            excluded_columns,
            self._read_options.na_strings,
        )

    def _validate_size(self, class_count: int) -> None:
        """Reject a model that is too large before the table is encoded."""
        term_count = self.schema.term_count
        if (count := term_count * get_output_count(class_count)) > MAX_COEFFICIENTS:
            raise ValueError(
                f"{term_count:,} terms and {class_count:,} classes need {count:,} coefficients; "
                f"the limit is {MAX_COEFFICIENTS:,}. Use `hash_buckets`, `min_count` or `drop`"
            )
        if self._config.covariance_type:
            validate_inference(term_count, class_count, self._config.one_vs_rest)


def _count_rows(
    full_table: DistributedTable, training_table: DistributedTable, roles: ColumnRoles
) -> dict[str, Any]:
    class_counts = training_table.class_counts.sum(axis=0)
    counts = {
        "training": class_counts.sum(),
        "test": full_table.class_counts.sum() - class_counts.sum(),
        "unlabelled": training_table.unlabeled_count,
        "incomplete": training_table.incomplete_count,
    }
    if isinstance(classes := training_table.classes, SuccessEncoding):  # a row can hold both
        return {
            "rows": counts,
            "trials_column": roles.trials,
            "has_proportions": classes.is_proportion,
        }
    return {"rows": counts, "class_rows": class_counts}


def _index_class_weight(class_weight: Any, classes: LabelEncoding) -> dict[int, float] | None:
    if not isinstance(class_weight, dict):
        return None
    return {
        classes.find_class(label, "class_weight"): weight for label, weight in class_weight.items()
    }


def _print_encoding(schema: Schema, roles: ColumnRoles, labels: list[Any]) -> None:
    positive = f"; the positive class is {format_value(labels[1])}" if len(labels) == 2 else ""
    print_progress(f"  {'label':9} {format_value(roles.label):24} {format_list(labels)}{positive}")
    print_progress("\n".join(format_column_lines(schema)))


def _build_warm_start(init: Model, schema: Schema, classes: np.ndarray) -> LinearPredictor:
    """Map the coefficients of `init` to `schema` and `classes` by name. New terms start at 0."""
    init_classes, labels = init.classes_.tolist(), classes.tolist()
    class_order = [init_classes.index(label) for label in labels if label in init_classes]
    if not len(class_order) == len(init_classes) == len(labels):
        raise ValueError(
            f"`init` has the classes {format_list(init_classes)}, "
            f"but the data has {format_list(labels)}"
        )
    # The column of zeros, at index -2, serves the new terms.
    theta = np.column_stack([init.coef_, np.zeros(len(init.coef_)), init.intercept_])
    if len(labels) > 2:
        theta = theta[class_order]
    elif class_order[0]:  # the positive class has changed
        theta = -theta
    indices = pc.index_in(schema.get_term_names(), init.state.predictor.schema.get_term_names())
    if indices.null_count == len(indices):
        raise ValueError("`init` has no term in common with the data")
    coef, (centers, scales) = theta[:, indices.fill_null(-2).to_numpy()], schema.get_scaling()
    return LinearPredictor(classes, coef * scales, theta[:, -1] + coef @ centers)
