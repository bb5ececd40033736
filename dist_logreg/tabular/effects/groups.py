"""Group a model's features by the columns that they read, and sum their parts of the logits."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.batches import RowLocations
from dist_logreg.linalg.coded_matrix import CodedTerms, count_terms
from dist_logreg.tabular.encoding.columns import Column, ParsedBatch
from dist_logreg.tabular.encoding.factors.categorical import DatePart, DistinctValues
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, Feature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.formula.terms import Factor


@dataclass(frozen=True)
class FeatureGroup[Key]:
    """The features that depend on the same set of `keys`: column names, or variables."""

    keys: list[Key]
    feature_indices: list[int]

    @property
    def name(self) -> str:
        return ":".join(map(str, self.keys))


def get_variables(feature: Feature) -> dict[Factor, object]:
    """Return the axes of a plot of `feature`, each with the factor or feature that encodes it.

    A variable is a column, a date part, or C(x) of a number. Splines and bins of x share x.
    """
    if not isinstance(feature, ProductFeature):
        return dict.fromkeys(map(Factor, feature.input_columns), feature)
    variables: dict[Factor, object] = {}
    for factor in feature.factors:
        if isinstance(factor, DatePart):
            variables[Factor(factor.source.name, factor.part)] = factor
        elif isinstance(factor, DistinctValues):
            variables[Factor(factor.source.name, "C")] = factor
        else:
            variables[Factor(factor.source.name)] = factor.source
    return variables


def collect_variables(features: Sequence[Feature]) -> dict[Factor, object]:
    return dict(item for feature in features for item in get_variables(feature).items())


def group_by_columns(features: Sequence[Feature]) -> list[FeatureGroup[str]]:
    """Return a group for each set of input columns, in the order of their first features."""
    return _group_features(features, lambda feature: feature.input_columns)


def group_by_variables(features: Sequence[Feature]) -> list[FeatureGroup[Factor]]:
    """Return a group for each plot. These subdivide the groups of `group_by_columns`."""
    return _group_features(features, lambda feature: list(get_variables(feature)))


def _group_features[Key: Hashable](
    features: Sequence[Feature], get_keys: Callable[[Feature], list[Key]]
) -> list[FeatureGroup[Key]]:
    groups: dict[frozenset[Key], FeatureGroup[Key]] = {}
    for index, keys in enumerate(map(get_keys, features)):
        groups.setdefault(frozenset(keys), FeatureGroup(keys, [])).feature_indices.append(index)
    return list(groups.values())


def create_batch(columns: dict[str, Column], row_count: int) -> ParsedBatch:
    return ParsedBatch(columns, RowLocations.from_range("row", range(row_count)), ".")


@dataclass(frozen=True)
class AdditiveModel:
    """A model of a table, as the sum of its features' contributions to the logits."""

    features: list[Feature]
    linear: LinearPredictor

    @cached_property
    def term_slices(self) -> list[slice]:
        ends = accumulate((feature.term_count for feature in self.features), initial=0)
        return [slice(*bounds) for bounds in pairwise(ends)]

    def compute_contribution(self, feature_index: int, batch: ParsedBatch) -> np.ndarray:
        """Return one feature's part of the logits, of shape (outputs, rows)."""
        coef = self.linear.coef[:, self.term_slices[feature_index]]
        logits, start = np.zeros((len(coef), len(batch))), 0
        for group in self.features[feature_index].encode_batch(batch, DataWarningCounts(), True):
            group_coef = coef[:, start : (start := start + count_terms(group))]
            if isinstance(group, CodedTerms):
                terms = group.code_terms[group.codes]
                logits += group_coef[:, terms] * np.where(terms < 0, 0, group.values)
            elif isinstance(group, np.ndarray):
                logits += group_coef * group
            else:
                logits += (group @ group_coef.T).T
        return self.center_outputs(logits)

    def center_outputs(self, logits: np.ndarray) -> np.ndarray:
        """Subtract the mean over the classes, which softmax ignores."""
        is_softmax = len(logits) > 1 and not self.linear.one_vs_rest
        return logits - logits.mean(axis=0) if is_softmax else logits
