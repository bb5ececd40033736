"""The estimators' `history_`."""

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from dist_logreg.fitting.result import HISTORY_DTYPE
from dist_logreg.optimize.solvers.loop import IterationRecord

_HISTORY_COLUMNS = pd.Index([name for name, _ in HISTORY_DTYPE])
_HISTORY_BLOCKS = [
    (dtype, np.flatnonzero([column_type is dtype for _, column_type in HISTORY_DTYPE]))
    for dtype in (int, float)
]


def build_history_frame(history: list[IterationRecord]) -> pd.DataFrame:
    """The constructor of `DataFrame` would take a sixth of a small fit's time."""
    columns = np.array(history, float).reshape(-1, len(_HISTORY_COLUMNS)).T
    blocks = [
        (columns[indices].astype(type_), indices.copy()) for type_, indices in _HISTORY_BLOCKS
    ]
    index = pd.RangeIndex.from_range(range(len(history)))
    return create_dataframe_from_blocks(blocks, index, _HISTORY_COLUMNS.view())
