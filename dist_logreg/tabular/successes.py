"""The label column of a table with `trials`, which holds numbers of successes and not classes."""

from dataclasses import dataclass, replace

import numpy as np

from dist_logreg.io.trials import compute_proportions
from dist_logreg.tabular.encoding.classes import LabelEncoding
from dist_logreg.tabular.encoding.columns import NumericColumn, ParsedBatch
from dist_logreg.tabular.encoding.kinds import NumericParser
from dist_logreg.tabular.table import LabeledBatch


@dataclass(frozen=True)
class SuccessEncoding(LabelEncoding):
    """The classes 0 and 1. A row's label only stratifies: it is 1 if the row has a success."""

    is_proportion: bool

    def encode_labels(self, batch: ParsedBatch) -> np.ndarray:
        return (batch.get_values(self.label) > 0).astype(np.int16)


def parse_successes(batch: ParsedBatch, label: str) -> ParsedBatch:
    """Return the rows that have a value in column `label`, which is cast to numbers."""
    values = NumericParser().parse_column(batch, label)
    columns = batch.columns | {label: NumericColumn(values)}
    return replace(batch, columns=columns).filter_rows(~np.isnan(values))


def label_trials(
    batch: ParsedBatch, label: str, trials_column: str, is_proportion: bool
) -> LabeledBatch:
    """Validate the successes from `parse_successes` against their trials."""
    trials, names = NumericParser().parse_column(batch, trials_column), {"y": label}
    batch.reject_rows(trials_column, np.isnan(trials), "is missing, and `trials` are not imputed")

    def reject_rows(name: str, is_invalid: np.ndarray, problem: str) -> None:
        batch.reject_rows(names.get(name, trials_column), is_invalid, problem)

    proportions = compute_proportions(batch.get_values(label), trials, is_proportion, reject_rows)
    labels = (proportions > 0).astype(np.int16)
    return LabeledBatch(batch, labels, trials=trials, proportions=proportions)
