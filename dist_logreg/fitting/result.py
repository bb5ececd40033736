"""`FitResult` and its history, from which estimators, table models and files are filled."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg.distributed.traffic import Traffic
from dist_logreg.evaluation.inference import Inference
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting.config import FixedPenalty
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.model_selection.path import PathResult
from dist_logreg.optimize.solvers.loop import IterationRecord

# The columns of `history_`, of model files and of checkpoints. Stored files depend on the names.
# The order is that of the fields of `IterationRecord`.
HISTORY_DTYPE = [
    ("iteration", int),
    ("objective", float),
    ("gradient_norm", float),
    ("seconds", float),
    ("rounds", int),
    ("bytes", int),
    ("coordinator_bytes", int),
]


@dataclass(frozen=True)
class SearchResult:
    Cs: np.ndarray
    l1_ratios: list[float]
    path: PathResult
    best_indices: tuple[int, int]  # into `l1_ratios` and `Cs`, of the best mean score


@dataclass(frozen=True)
class FitResult:
    """The model and the record of its fit. Nothing in it refers to the workers."""

    predictor: LinearPredictor  # for the columns as they were fitted, which a table scales
    penalty: FixedPenalty  # as configured, or with the best mean score of `search`
    solver: str
    partition: tuple[int, int]
    partition_reason: str | None  # why "auto" chose `partition`
    history: list[IterationRecord]  # of the final solve, including earlier attempts
    traffic: Traffic  # of `history`, plus all other rounds of the last attempt
    convergence_warning: str | None = None
    is_interrupted: bool = False  # a callback ended the fit, which causes no warning
    inference: Inference | None = None  # for the unscaled columns
    inference_warning: str | None = None  # why some standard errors are missing
    # For a fit with bounds, of the shape of `coef`: −1 at a lower bound, 1 at an upper one, else 0.
    active_bounds: np.ndarray | None = None
    search: SearchResult | None = None
    # The rule that chose the threshold, and its precision, recall and F1 on the held-out rows.
    threshold_choice: dict[str, Any] | None = None
    test_evaluation: Evaluation | None = None
    has_proportions: bool | None = None  # see `Problem`
    training_summary: Any = None  # from `Dataset.summarize_training_rows`

    @property
    def converged(self) -> bool:
        return not (self.convergence_warning or self.is_interrupted)

    @property
    def setup_traffic(self) -> Traffic:
        return self.traffic.subtract_counts(get_history_traffic(self.history))

    def list_warnings(self) -> list[str]:
        return list(filter(None, [self.convergence_warning, self.inference_warning]))

    def emit_warnings(self, stacklevel: int) -> None:
        """`stacklevel` counts from the caller, as in `warnings.warn`."""
        if self.convergence_warning:
            # Importing scikit-learn would take a third of a short command's time.
            from sklearn.exceptions import ConvergenceWarning

            warnings.warn(self.convergence_warning, ConvergenceWarning, stacklevel=stacklevel + 1)
        if self.inference_warning:
            warnings.warn(self.inference_warning, stacklevel=stacklevel + 1)


def serialize_history(history: list[IterationRecord]) -> np.ndarray:
    """Return a structured array with one element for each iteration."""
    return np.array(history, HISTORY_DTYPE)


def deserialize_history(array: np.ndarray) -> list[IterationRecord]:
    records = array[[name for name, _ in HISTORY_DTYPE]].astype(HISTORY_DTYPE).tolist()
    return [IterationRecord(*record) for record in records]


def continue_record(history: list[IterationRecord], record: IterationRecord) -> IterationRecord:
    """Return `record` with its cumulative counts continuing from the end of `history`."""
    if not history:
        return record
    last = history[-1]
    return record._replace(
        iteration=last.iteration + record.iteration,
        seconds=last.seconds + record.seconds,
        rounds=last.rounds + record.rounds,
        bytes=last.bytes + record.bytes,
        coordinator_bytes=last.coordinator_bytes + record.coordinator_bytes,
    )


def get_history_traffic(history: list[IterationRecord]) -> Traffic:
    """Return the traffic of all the iterations in `history`."""
    last = history[-1] if history else None
    return Traffic(last.rounds, last.bytes, last.coordinator_bytes) if last else Traffic()
