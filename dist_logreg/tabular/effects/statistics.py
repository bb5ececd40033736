"""What a model file stores about its training rows, for importances and for plots of effects."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.tabular.effects.distributions import (
    Distribution,
    compute_distribution,
    get_distribution_class,
)
from dist_logreg.tabular.effects.groups import AdditiveModel, collect_variables, group_by_columns
from dist_logreg.tabular.effects.sampling import RowSample, SampleLayout
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.formula.terms import Factor

# Only the variables of this many groups, the most important ones, get a distribution.
_MAX_DESCRIBED_GROUPS = 300


@dataclass(frozen=True, repr=False)
class EffectStatistics:
    row_count: int  # of the sample
    importances: np.ndarray  # for each group of `group_by_columns`
    means: np.ndarray  # of each feature's contribution, of shape (features, outputs)
    distributions: dict[Factor, Distribution]

    @classmethod
    def from_sample(cls, model: AdditiveModel, sample: RowSample) -> Self:
        """An importance is the root of the mean, over the outputs, of the weighted variance."""
        groups, weights = group_by_columns(model.features), sample.weights
        importances = np.zeros(len(groups))
        means = np.zeros((len(model.features), len(model.linear.coef)))
        for group_index, group in enumerate(groups):
            deviations: Any = 0
            for index in group.feature_indices:
                logits = model.compute_contribution(index, sample.batch)
                means[index] = np.einsum("kn,n->k", logits, weights)  # BLAS would start threads
                deviations += logits - means[index, :, None]
            variance = np.einsum("kn,kn,n->", deviations, deviations, weights) / len(deviations)
            importances[group_index] = np.sqrt(variance)
        described_groups = np.argsort(-importances, kind="stable")[:_MAX_DESCRIBED_GROUPS]
        columns = {column for index in described_groups for column in groups[index].keys}
        distributions = {
            variable: distribution
            for variable, encoding in collect_variables(model.features).items()
            if variable.column in columns
            and (distribution := compute_distribution(variable, encoding, sample))
        }
        return cls(len(weights), importances, means, distributions)

    def serialize_members(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON fields and the arrays for the model file."""
        records = [
            {"column": variable.column, "function": variable.function} | item.serialize_fields()
            for variable, item in self.distributions.items()
        ]
        arrays = {"importances": self.importances, "mean_effects": self.means}
        return {"rows": self.row_count, "distributions": records}, arrays

    @classmethod
    def deserialize_members(cls, fields: Any, arrays: Any, model: AdditiveModel) -> Self:
        """Read and validate what `serialize_members` returned."""
        rules.require_member(rules.OBJECT.predicate(fields), "effects", rules.OBJECT.description)
        reader, features = rules.FieldReader(fields, "effects"), model.features
        importances = rules.read_finite_array(
            arrays, "importances", (len(group_by_columns(features)),)
        )
        rules.require_member((importances >= 0).all(), "importances", "non-negative")
        means = rules.read_finite_array(
            arrays, "mean_effects", (len(features), len(model.linear.coef))
        )
        encodings = collect_variables(features)
        distributions = {}
        records = reader.read_field("distributions", rules.match_list(rules.OBJECT))
        for index, record in enumerate(records):
            item = rules.FieldReader(record, f"effects.distributions[{index}]")
            variable = Factor(
                item.read_field("column", rules.STRING),
                item.read_field("function", rules.allow_null(rules.STRING)),
            )
            item.require_field(variable in encodings, "column", "an input of some feature")
            encoding = encodings[variable]
            distribution_class = get_distribution_class(encoding)
            distributions[variable] = distribution_class.deserialize_fields(item, encoding)
        return cls(reader.read_field("rows", rules.COUNT), importances, means, distributions)


def compute_effect_statistics(
    backend: Backend,
    model: AdditiveModel,
    layout: SampleLayout,
    group_parts: list[list[WorkerFuture]],
) -> EffectStatistics:
    """Assemble the result of `draw_row_sample` on one worker, and summarize it there."""
    model_future = backend.scatter_value(group_parts[0][0].worker, model)
    return backend.run_tasks(_summarize_sample, [model_future.build_input(layout, group_parts)])[0]


def _summarize_sample(
    model: AdditiveModel, layout: SampleLayout, group_parts: list[list[Any]]
) -> EffectStatistics:
    return EffectStatistics.from_sample(model, layout.assemble_sample(group_parts))
