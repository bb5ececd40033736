"""`UpdateData`: reads new rows with the encoding of `prior`, and adds its `GaussianPrior`."""

from dataclasses import replace
from typing import Any

import numpy as np

from dist_logreg._utils.messages import format_list, format_value, log_warning
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.fitting.data import Dataset
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.io.header import Header
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.tabular.constraints.names import resolve_constraints
from dist_logreg.tabular.data_source import DataSource, create_source, is_path_input
from dist_logreg.tabular.effects.statistics import EffectStatistics
from dist_logreg.tabular.encoding.schema import Schema, TableSchema
from dist_logreg.tabular.formula.parsing import parse_formula
from dist_logreg.tabular.loading import TableLoader
from dist_logreg.tabular.model_input import find_used_vectors
from dist_logreg.tabular.roles import ColumnRoles, to_column_list
from dist_logreg.tabular.table import DistributedTable
from dist_logreg.tabular.training_data import TableData
from dist_logreg.tabular.updating.curvature import expand_rows
from dist_logreg.tabular.updating.effects import pool_effects
from dist_logreg.tabular.updating.levels import extend_libsvm_schema, extend_table_schema
from dist_logreg.tabular.updating.loading import UpdateLoader
from dist_logreg.tabular.updating.options import ENCODING_OPTIONS, PriorModel
from dist_logreg.tabular.updating.prior import build_prior


class UpdateData(TableData):
    """The `TrainingData` of `train(prior=...)`. The other arguments are those of `TableData`."""

    def __init__(self, prior: PriorModel, *arguments: Any) -> None:
        self._prior, self._old_schema = prior, prior.model.state.predictor.schema
        super().__init__(*arguments)
        self.formula_text = prior.model.formula_
        if self._config.threshold and len(prior.model.classes_) > 2:
            raise ValueError(
                f"`threshold` needs two classes, but `prior` has {len(prior.model.classes_)}"
            )
        self._warn_of_new_columns()

    def get_inherited_settings(self) -> dict[str, Any]:
        """Return the settings to store in place of those that the update ran with."""
        settings = {name: self._prior.get_setting(name) for name in ENCODING_OPTIONS}
        roles = self.initial_roles  # a stored position would refer to the first training table
        return settings | {"weight": roles.weight, "trials": roles.trials}

    def load_dataset(self, backend: Backend, recovery: RecoveryManager) -> Dataset:
        dataset, model = super().load_dataset(backend, recovery), self._prior.model
        self.row_counts["prior_weight"] = self._prior.weight  # of the rows that are not counted
        linear, term_count = model.state.predictor.linear, self.schema.term_count
        coef = expand_rows(linear.coef.T, self._term_indices, term_count)
        curvature = self._prior.curvature.scale_weights(self._prior.weight)
        self._previous_curvature = curvature = curvature.expand_terms(
            self._term_indices, term_count
        )
        gradient = curvature.gradient
        if gradient is None:
            gradient = coef * (-self._prior.weight / model.C_)
        is_softmax = len(linear.classes) > 2 and not linear.one_vs_rest
        theta = np.vstack([coef, linear.intercept])
        prior = build_prior(curvature, theta, gradient, model.C_, is_softmax)
        if summarize_rows := dataset.summarize_training_rows:
            dataset = replace(
                dataset, summarize_training_rows=lambda fit: self._pool_effects(summarize_rows(fit))
            )
        totals = curvature.class_totals
        return replace(
            dataset,
            warm_start=LinearPredictor(linear.classes, coef.T, linear.intercept),
            coefficient_options=replace(
                dataset.coefficient_options or CoefficientOptions(), prior=prior
            ),
            prior_class_totals=np.zeros(len(linear.classes)) if totals is None else totals,
        )

    def _pool_effects(self, effects: EffectStatistics) -> EffectStatistics:
        old_effects, previous = self._prior.model.state.effects, self._previous_curvature
        if self.schema.is_libsvm or not (old_effects and previous and self.curvature):
            return effects
        old_sum, total = (item.intercept_curvature.sum() for item in (previous, self.curvature))
        fraction = 1 - old_sum / max(total, old_sum, np.finfo(float).tiny)
        return pool_effects(old_effects, effects, fraction, self.schema.features)

    def _create_source(self, data: Any) -> DataSource:
        schema, options = self._old_schema, self._read_options
        if schema.is_libsvm and is_path_input(data) and not options.format:
            options = replace(options, format="libsvm")
        hints = replace(schema.get_schema_hints(), vector_widths=find_used_vectors(schema))
        source = create_source(data, options, hints, is_model_input=True)
        if source.is_libsvm != schema.is_libsvm:
            formats = ("LIBSVM files", "a table")[:: 1 if schema.is_libsvm else -1]
            raise ValueError("`prior` was trained on {}, so it cannot read {}".format(*formats))
        return source

    def _resolve_roles(self, has_all_headers: bool) -> ColumnRoles:
        """Return the roles with the columns spelled as in the prior, which any header matches."""
        if (schema := self._old_schema).is_libsvm:
            return super()._resolve_roles(has_all_headers)
        features = list(dict.fromkeys(n for item in schema.features for n in item.input_columns))
        formula = self._prior.model.formula_
        terms = parse_formula(formula).expand_terms(lambda name: [name], []) if formula else None
        roles = ColumnRoles(
            schema.label,
            features,
            frozenset(schema.text_columns),
            offset=schema.offset_columns,
            terms=terms,
            **self._resolve_sample_columns(schema),
        )
        for header in {tuple(item.names): item for item in self.source.headers}.values():
            try:
                header.get_indices(dict.fromkeys([*features, *roles.sample_columns]))
            except ValueError as error:
                raise ValueError(
                    f"`prior` needs the columns of its training table: {error}"
                ) from None
        if roles.trials and self._prior.model.classes_.tolist() != [0, 1]:
            raise ValueError(
                "`trials` gives the classes 0 and 1, but `prior` has the classes "
                + format_list(self._prior.model.classes_.tolist())
            )
        # A constraint can name a struct, or a column that the prior has left out.
        names = [name for mapping in vars(self._constraints).values() for name in mapping or ()]
        groups = {str(name): self.source.headers[0].find_group(name) for name in names}
        known = self._prior.header
        header = Header(
            known.column_names,
            known.source_name,
            known.index_names,
            {name: members for name, members in groups.items() if members},
        )
        named_roles = replace(roles, features=[*features, *schema.excluded_columns])
        return replace(
            roles, constraints=resolve_constraints(self._constraints, named_roles, header)
        )

    def _resolve_sample_columns(self, schema: TableSchema) -> dict[str, Any]:
        """Return the columns of `weight`, `trials`, `group` and `time`."""
        header, columns = self.source.headers[0], dict[str, str]()
        used_header = Header([schema.label, *schema.input_columns], "`prior`")
        for option in "weight", "trials", "group", "time":
            for column in to_column_list(getattr(self._options, option)):
                try:
                    name = header.resolve_column(column)
                except ValueError as error:
                    raise ValueError(f"`{option}`, with `prior`: {error}") from None
                if used_header.find_matches(name):
                    name = used_header.resolve_column(name)
                    is_text = name in schema.text_columns
                    can_share = {"group": is_text, "time": not is_text and name != schema.label}
                    can_share["trials"] = name not in (schema.label, *schema.offset_columns)
                    if not can_share.get(option):
                        raise ValueError(
                            f"`{option}` names {format_value(name)}, which has another role in "
                            "`prior`"
                        )
                if name in columns.values():
                    raise ValueError(f"`{option}` names {format_value(name)}, which has two roles")
                columns[option] = name
        return columns

    def _warn_of_new_columns(self) -> None:
        if self._old_schema.is_libsvm:
            return
        known = Header([*self._prior.header.names, *self.initial_roles.sample_columns], "")
        source = self.source
        if names := [name for name in source.columns if name and not known.find_matches(name)]:
            log_warning(f"ignored {format_list(names)}: `prior` has no such column")

    def _create_loader(self, *arguments: Any) -> TableLoader:
        return UpdateLoader.from_loader(super()._create_loader(*arguments), self._prior)

    def _validate_classes(self, table: DistributedTable, roles: ColumnRoles) -> None:
        """Any class may be absent from the new rows."""
        if not table.class_counts.any():
            raise ValueError("no row with a label is left to update `prior` with")

    def _build_schema(
        self,
        backend: Backend,
        table: DistributedTable,
        test_batches: list[list[WorkerFuture]],
        roles: ColumnRoles,
    ) -> Schema:
        schema: Schema
        if self._old_schema.is_libsvm:
            batch_schema = super()._build_schema(backend, table, test_batches, roles)
            assert batch_schema.is_libsvm
            schema, self._term_indices = extend_libsvm_schema(self._old_schema, batch_schema)
            return schema
        schema, self._term_indices = extend_table_schema(
            backend, table, self._old_schema, self._options.min_count
        )
        na_values = {*schema.na_values, *self._read_options.na_strings}
        return replace(schema, na_values=tuple(sorted(na_values)))
