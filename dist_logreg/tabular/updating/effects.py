"""The importances and distributions of an updated model, whose earlier rows are gone."""

import numpy as np

from dist_logreg.tabular.effects.groups import group_by_columns
from dist_logreg.tabular.effects.statistics import EffectStatistics
from dist_logreg.tabular.encoding.features.base import Feature

# With this many rows, or this fraction of the curvature, the new rows alone describe the model.
_MIN_ROW_COUNT, _MIN_FRACTION = 1000, 0.1


def pool_effects(
    old: EffectStatistics, new: EffectStatistics, fraction: float, features: list[Feature]
) -> EffectStatistics:
    """Return the statistics to store, if the `new` rows have `fraction` of the curvature.

    A small batch moves the coefficients little, so the `old` statistics keep the remaining weight.
    As a running average, they follow a drift over many such batches.
    """
    if new.row_count >= _MIN_ROW_COUNT or fraction >= _MIN_FRACTION:
        return new
    change = new.means - old.means
    squared_changes = np.array(
        [
            np.mean(change[group.feature_indices].sum(axis=0) ** 2)
            for group in group_by_columns(features)
        ]
    )
    variances = fraction * new.importances**2
    variances += (1 - fraction) * (old.importances**2 + fraction * squared_changes)
    means = old.means + fraction * change
    return EffectStatistics(old.row_count, np.sqrt(variances), means, old.distributions)
