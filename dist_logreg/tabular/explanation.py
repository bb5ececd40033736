"""Split each row's logits into the contributions of its columns.

Workers import this module, so it must not import pandas at the top level.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dist_logreg._utils.jit import jit_kernel
from dist_logreg._utils.messages import log_warning
from dist_logreg.io.batches import InputSplit
from dist_logreg.linalg.coded_matrix import TermGroup, count_terms
from dist_logreg.tabular.effects.groups import group_by_columns
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, multiply_terms
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.predictor import PassResult, TablePredictor

if TYPE_CHECKING:
    import pandas as pd

    from dist_logreg.tabular.model_file import ModelState

INTERCEPT_NAME = "Intercept"


@dataclass(frozen=True, repr=False)
class Explainer:
    """Sums contributions by group: an input column, or the columns of an interaction.

    It holds no coefficients, so it is small enough to send with each task.

    Attributes
    ----------
    names : list of str
        The names of the groups that have features, then of the other offset columns.
    group_indices : dict
        The group of each feature of the predictor, by the feature's name.
    offset_indices : list of int
        The group of each offset column.
    means : ndarray of shape (n_groups, n_outputs)
        The mean contributions in training, of the groups that have features. For a softmax, each
        row is centered over the outputs.
    """

    names: list[str]
    group_indices: dict[str, int]
    offset_indices: list[int]
    means: np.ndarray

    @classmethod
    def from_state(cls, state: ModelState, requires_means: bool = False) -> Self:
        schema = state.predictor.schema
        if schema.is_libsvm:
            raise ValueError("a model of LIBSVM files has no columns to explain its predictions by")
        groups = group_by_columns(schema.features)
        means = np.zeros((len(groups), len(state.predictor.linear.coef)))
        problem = "the model file predates the training means that {} relative to. Retrain it"
        if state.effects is not None:
            for mean, group in zip(means, groups, strict=True):
                mean += state.effects.means[group.feature_indices].sum(axis=0)
        elif requires_means:
            raise ValueError(problem.format("`reasons` are"))
        else:
            log_warning(problem.format("contributions are") + ", or center the result")
        keys = [tuple(group.keys) for group in groups]
        keys = list(dict.fromkeys([*keys, *((name,) for name in schema.offset_columns)]))
        group_indices = {
            schema.features[feature_index].name: index
            for index, group in enumerate(groups)
            for feature_index in group.feature_indices
        }
        offset_indices = [keys.index((name,)) for name in schema.offset_columns]
        return cls(_build_group_names(keys), group_indices, offset_indices, means)

    def create_empty_result(self) -> np.ndarray:
        return np.empty((len(self.names) + 1, 0, self.means.shape[1]))

    def build_frame(self, parts: list[np.ndarray], index: pd.Index | None, classes: Any) -> Any:
        """Concatenate results of `explain_splits` as the result of `Model.explain`."""
        import pandas as pd

        values = np.concatenate([self.create_empty_result(), *parts], axis=1)
        _, row_count, output_count = values.shape
        index = pd.RangeIndex(row_count) if index is None else index
        if output_count > 1:
            rows = index.to_flat_index()
            index = pd.MultiIndex.from_product([rows, classes], names=[rows.name or "row", "class"])
        columns = [*self.names, INTERCEPT_NAME]
        return pd.DataFrame(values.reshape(len(columns), -1).T, index, columns, copy=False)

    def find_reasons(
        self,
        predictor: TablePredictor,
        feature_terms: list[list[TermGroup]],
        class_indices: np.ndarray,
        reason_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups and values of the largest contributions, each (rows, `reason_count`).

        They are those to the only logit, or else to that of the row's class. A contribution of
        zero is no reason, so a row may end with the group −1.
        """
        outputs = class_indices if len(predictor.linear.coef) > 1 else 0
        indices = np.full((len(class_indices), reason_count), -1, np.int32)
        values = np.zeros(indices.shape)
        coef = predictor.centered_coef
        for index, logits in self._iterate_contributions(predictor, feature_terms, coef, outputs):
            _insert_reasons(logits, index, indices, values)
        return indices, values

    def compute_contributions(
        self, predictor: TablePredictor, feature_terms: list[list[TermGroup]], out: np.ndarray
    ) -> None:
        """Fill in the features and the intercept in `out`, of shape (groups + 1, rows, outputs)."""
        coef, intercept = predictor.linear.coef, predictor.linear.intercept
        outputs = np.arange(len(coef))[:, None]
        for index, logits in self._iterate_contributions(predictor, feature_terms, coef, outputs):
            out[index] = logits.T
        out[-1] = intercept + self.means.sum(axis=0)

    def _iterate_contributions(
        self,
        predictor: TablePredictor,
        feature_terms: list[list[TermGroup]],
        coef: np.ndarray,
        outputs: Any,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each group that has terms, with its contribution minus its mean."""
        members: dict[int, list[tuple[TermGroup, np.ndarray]]] = {}
        start = 0
        for feature, groups in zip(_get_schema(predictor).features, feature_terms, strict=True):
            for terms in filter(count_terms, groups):
                term_coef = coef[:, start : (start := start + count_terms(terms))]
                members.setdefault(self.group_indices[feature.name], []).append((terms, term_coef))
        for index, pairs in sorted(members.items()):
            logits = multiply_terms(*pairs[0], outputs)
            for pair in pairs[1:]:
                logits += multiply_terms(*pair, outputs)
            logits -= self.means[index, outputs]
            yield index, logits


def explain_splits(
    predictor: TablePredictor, splits: Iterable[InputSplit], explainer: Explainer
) -> PassResult[None, np.ndarray]:
    """Compute contributions of shape (groups + 1, rows, outputs). The last is the intercept's."""
    schema, warning_counts = _get_schema(predictor), DataWarningCounts()
    parts = [template := explainer.create_empty_result()]
    for _, batch in predictor.iterate_parsed(splits, warning_counts):
        parts.append(part := np.zeros((len(template), len(batch), template.shape[2])))
        feature_terms = schema.encode_features(batch, warning_counts)
        with np.errstate(over="ignore", invalid="ignore"):
            explainer.compute_contributions(predictor, feature_terms, part)
        if not np.isfinite(part).all():
            raise ValueError("Input X contains NaN or infinity")
        if (offsets := schema.parse_offsets(batch)) is not None:
            for output, index in enumerate(explainer.offset_indices):
                part[index, :, output] += offsets[:, output]
    values = parts[1] if len(parts) == 2 else np.concatenate(parts, axis=1)
    return None, (values, values.shape[1], warning_counts)


def _get_schema(predictor: TablePredictor) -> TableSchema:
    assert not predictor.schema.is_libsvm
    return predictor.schema


def _build_group_names(keys: list[tuple[str, ...]]) -> list[str]:
    """Join each group's columns. Names that would be ambiguous get backticks, as in a formula."""
    counts = Counter([INTERCEPT_NAME, *map(":".join, keys)])
    return [
        ":".join(
            f"`{column}`"
            if counts[":".join(key)] > 1 and (":" in column or len(key) == 1)
            else column
            for column in key
        )
        for key in keys
    ]


@jit_kernel
def _insert_reasons(
    logits: np.ndarray, group_index: int, indices: np.ndarray, values: np.ndarray
) -> None:
    """Insert each of `logits` into its row of `values`, which is sorted by decreasing magnitude."""
    last = values.shape[1] - 1
    for row in range(len(logits)):
        magnitude = abs(logits[row])
        if magnitude > abs(values[row, last]):
            rank = last
            while rank and magnitude > abs(values[row, rank - 1]):
                values[row, rank] = values[row, rank - 1]
                indices[row, rank] = indices[row, rank - 1]
                rank -= 1
            values[row, rank] = logits[row]
            indices[row, rank] = group_index
