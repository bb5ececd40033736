"""The step between the two products of a fused pass, which maps logits to residuals row by row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# Called with (logits, residuals, row_slice). It fills `residuals` and returns a value to be summed.
ResidualFunction = Callable[[np.ndarray, np.ndarray, slice], float]


@dataclass(frozen=True)
class ResidualKernel:
    """A compiled `ResidualFunction`, which a storage type can call without holding the GIL.

    Attributes
    ----------
    function : callable
        A `jit_kernel` of (logits, residuals, first_row, *arguments) that neither allocates nor
        raises. `logits` and `residuals` are C-ordered, and hold the rows from `first_row` on.
    arguments : tuple of ndarrays
        Further inputs. Those with an entry for each row hold all rows.
    """

    function: Any
    arguments: tuple[np.ndarray, ...]

    def __call__(self, logits: np.ndarray, residuals: np.ndarray, row_slice: slice) -> float:
        return self.function(logits, residuals, row_slice.start, *self.arguments)
