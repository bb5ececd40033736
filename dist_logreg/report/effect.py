"""`Effect`: the contribution of one column or interaction to the logits, on a grid of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd

_MILLISECONDS_PER_DAY = 86_400_000


def convert_days(days: np.ndarray) -> np.ndarray:
    """Return days since 1970 as times."""
    return np.rint(days * _MILLISECONDS_PER_DAY).astype("datetime64[ms]")


@dataclass(frozen=True)
class NumberAxis:
    name: str
    values: np.ndarray  # increasing, and followed by NaN if `missing_fraction` is positive
    edges: np.ndarray  # of the histogram's bins
    fractions: np.ndarray  # of the training rows, in each bin
    missing_fraction: float
    is_date: bool  # whether `values` and `edges` are days since 1970

    def __len__(self) -> int:
        return len(self.values)

    @property
    def labels(self) -> np.ndarray:
        return convert_days(self.values) if self.is_date else self.values


@dataclass(frozen=True)
class LevelAxis:
    name: str
    labels: list[str]
    fractions: np.ndarray  # of the training rows
    is_date_part: bool = False

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class TermAxis:
    """The terms with the largest coefficients. The effect's values are those coefficients."""

    name: str
    labels: list[str]
    term_count: int  # of all terms, from which these were selected

    def __len__(self) -> int:
        return len(self.labels)


type Axis = NumberAxis | LevelAxis | TermAxis


@dataclass(frozen=True)
class Effect:
    name: str
    axes: list[Axis]  # one or two
    values: np.ndarray  # of shape (outputs, *axes), relative to the mean over the training rows
    classes: np.ndarray
    plotted_outputs: list[int]  # the strongest first

    @property
    def output_classes(self) -> np.ndarray:
        return self.classes[-len(self.values) :]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        indexes = [pd.Index(axis.labels, name=axis.name) for axis in self.axes]
        return pd.DataFrame(
            self.values.reshape(len(self.values), -1).T,
            pd.MultiIndex.from_product(indexes) if len(indexes) > 1 else indexes[0],
            pd.Index(self.output_classes, name="class"),
        )
