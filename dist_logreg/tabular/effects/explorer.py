"""`EffectExplorer`: the importances and effects of a fitted model, which need no data."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.report.effect import Effect, TermAxis
from dist_logreg.tabular.effects import groups
from dist_logreg.tabular.effects.grids import build_axis, build_grid_columns
from dist_logreg.tabular.effects.groups import AdditiveModel, FeatureGroup
from dist_logreg.tabular.effects.statistics import EffectStatistics
from dist_logreg.tabular.encoding.factors.categorical import DistinctValues
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.formula.terms import Factor
from dist_logreg.tabular.model_file import ModelState

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd

_MAX_PLOTTED_CLASSES, _MAX_PLOTTED_TERMS = 5, 20


@dataclass(frozen=True, repr=False)
class EffectExplorer:
    schema: TableSchema
    model: AdditiveModel
    statistics: EffectStatistics

    @classmethod
    def from_state(cls, state: ModelState) -> Self:
        schema = state.predictor.schema
        if schema.is_libsvm:
            raise ValueError(
                "a model of LIBSVM files has no columns to group its terms by. "
                "Use largest_coefficients"
            )
        if state.effects is None:
            raise ValueError(
                "the model file predates importances and effects, which need statistics of the "
                "training rows. Retrain the model, or use largest_coefficients"
            )
        return cls(schema, AdditiveModel(schema.features, state.predictor.linear), state.effects)

    @cached_property
    def _column_groups(self) -> list[FeatureGroup[str]]:
        return groups.group_by_columns(self.model.features)

    @cached_property
    def _variable_groups(self) -> list[FeatureGroup[Factor]]:
        """In decreasing order of the importance of their columns."""
        variable_groups = groups.group_by_variables(self.model.features)
        importances = self.statistics.importances[self._feature_groups]
        return sorted(variable_groups, key=lambda group: -importances[group.feature_indices[0]])

    @cached_property
    def _feature_groups(self) -> np.ndarray:
        """Each feature's index in `_column_groups`."""
        indices = np.empty(len(self.model.features), int)
        for index, group in enumerate(self._column_groups):
            indices[group.feature_indices] = index
        return indices

    @property
    def _term_groups(self) -> np.ndarray:
        return self._feature_groups.repeat([feature.term_count for feature in self.model.features])

    def build_importance_table(self) -> pd.DataFrame:
        import pandas as pd

        columns = {
            "column": [group.name for group in self._column_groups],
            "importance": self.statistics.importances,
            "terms": np.bincount(self._term_groups),
        }
        return pd.DataFrame(columns).sort_values(
            "importance", ascending=False, kind="stable", ignore_index=True
        )

    def group_summary(self, table: pd.DataFrame, has_intercept: bool) -> pd.DataFrame:
        """Add each term's column and importance to a coefficient table, and sort it by column."""
        import pandas as pd

        names = pd.Index(["Intercept", *(group.name for group in self._column_groups)])
        indices = np.concatenate([np.zeros(int(has_intercept), int), self._term_groups + 1])
        order = indices.argsort(kind="stable")
        rows = (np.arange(0, len(table), len(order))[:, None] + order).ravel()
        indices = np.resize(indices[order], len(table))
        importances = np.append(0, self.statistics.importances)[indices]
        table = table.take(rows).reset_index(drop=True)
        return table.assign(column=names.take(indices), importance=importances)

    def iterate_effects(self) -> Iterator[Effect]:
        """Yield the effect of each group with a nonzero coefficient, the most important first."""
        coef, slices = self.model.linear.coef, self.model.term_slices
        for group in self._variable_groups:
            if any(coef[:, slices[index]].any() for index in group.feature_indices):
                yield self._compute_group_effect(group, None)

    def compute_effect(self, column: Any, label: Any = None) -> Effect:
        """`column` is as for `Model.effect`, and `label` restricts a plot to one class."""
        classes = self.model.linear.classes[-len(self.model.linear.coef) :].tolist()
        if label is not None and label not in classes:
            raise ValueError(
                f"`label` must be one of {format_list(classes)}, not {format_value(label)}"
            )
        output = None if label is None else classes.index(label)
        return self._compute_group_effect(self._find_group(column), output)

    def _find_group(self, column: Any) -> FeatureGroup[Factor]:
        names = list(column) if isinstance(column, list | tuple) else [column]
        if not (names and all(isinstance(name, str) for name in names)):
            raise ValueError(
                f"`column` must be a column's name or a list of names, not {format_value(column)}"
            )
        text = ":".join(names)
        # A column that has only date parts also selects the first of them.
        for get_name in str, lambda variable: variable.column:
            keys = [list(map(get_name, group.keys)) for group in self._variable_groups]
            for is_match in (
                lambda group_keys: set(group_keys) == set(names),
                lambda group_keys: text in (":".join(group_keys), ":".join(group_keys[::-1])),
            ):
                for group, group_keys in zip(self._variable_groups, keys, strict=True):
                    if is_match(list(dict.fromkeys(group_keys))):
                        return group
        hint = self._format_hint(text)
        raise ValueError(f"the model has no effect of {format_value(text)}{hint}")

    def _format_hint(self, name: str) -> str:
        if reason := self.schema.excluded_columns.get(name):
            return f", which was left out because {reason}"
        names = {group.name.casefold(): group.name for group in self._variable_groups}
        matches = [
            group.name
            for group in self._variable_groups
            if any(variable.column == name for variable in group.keys)
        ] or [names[key] for key in difflib.get_close_matches(name.casefold(), names, n=1)]
        if matches:
            return f". Did you mean {format_value(matches[0])}?"
        return f". It has {format_list(list(names.values()))}"

    def _compute_group_effect(self, group: FeatureGroup[Factor], output: int | None) -> Effect:
        model, variables, stored = self.model, group.keys, self.statistics.distributions
        # Two variables of one column are independent only if both are date parts.
        is_dependent = len({variable.column for variable in variables}) < len(variables) and any(
            variable.function in (None, "C") for variable in variables
        )
        if len(variables) > 2 or is_dependent or not stored.keys() >= set(variables):
            return self._select_terms(group, output)
        distributions = {variable: stored[variable] for variable in variables}
        encodings = groups.get_variables(model.features[group.feature_indices[0]]).values()
        date_columns = {
            encoding.source.name
            for encoding in encodings
            if isinstance(encoding, DistinctValues) and encoding.source.parser.is_date
        }
        axes = [
            build_axis(variable, item, len(variables) == 2, variable.column in date_columns)
            for variable, item in distributions.items()
        ]
        shape = [len(axis) for axis in axes]
        columns = build_grid_columns(distributions, axes, date_columns)
        batch = groups.create_batch(columns, math.prod(shape))
        values: Any = sum(
            model.compute_contribution(index, batch) - self.statistics.means[index, :, None]
            for index in group.feature_indices
        )
        outputs = _select_outputs(np.ptp(values, axis=1), output)
        return Effect(group.name, axes, values.reshape(-1, *shape), model.linear.classes, outputs)

    def _select_terms(self, group: FeatureGroup[Factor], output: int | None) -> Effect:
        """Return the largest coefficients of a group that has no grid, such as a text's words."""
        model, indices = self.model, group.feature_indices
        coef = model.center_outputs(
            np.hstack([model.linear.coef[:, model.term_slices[index]] for index in indices])
        )
        outputs = _select_outputs(coef.max(axis=1), output)
        if len(outputs) > 1:
            count = _MAX_PLOTTED_TERMS // len(outputs)
            selections = [np.argsort(-coef[index], kind="stable")[:count] for index in outputs]
        else:
            order, count = np.argsort(-coef[outputs[0]], kind="stable"), _MAX_PLOTTED_TERMS // 2
            selections = [order[:count], order[-count:]]
        terms = np.array(list(dict.fromkeys(np.concatenate(selections))))
        terms = terms[coef[:, terms].any(axis=0)]
        names = pa.concat_arrays([model.features[index].get_term_names() for index in indices])
        prefix = f"{model.features[indices[0]].name}=" * (len(indices) == 1)
        labels = [name.removeprefix(prefix) for name in pc.take(names, terms).to_pylist()]
        axis = TermAxis(group.name, labels, len(names))
        return Effect(group.name, [axis], coef[:, terms], model.linear.classes, outputs)


def _select_outputs(magnitudes: np.ndarray, output: int | None) -> list[int]:
    """Return `output`, or else the outputs of the largest `magnitudes`, in decreasing order."""
    if output is not None:
        return [output]
    return np.argsort(-magnitudes, kind="stable")[:_MAX_PLOTTED_CLASSES].tolist()
