"""The data of a fit: `TrainingData` loads a `Dataset`, which is scattered to form a `Problem`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.distributed.chunked_array import ChunkedArray, load_chunked_arrays
from dist_logreg.distributed.coordinator import Coordinator
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.shard import PartitionAxis
from dist_logreg.evaluation.inference import Inference, validate_inference
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting.coefficient_arrays import build_coefficient_options
from dist_logreg.fitting.config import FitConfig
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.fitting.recovery.fingerprints import fingerprint_arrays
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.fitting.result import FitResult
from dist_logreg.fitting.sample_arrays import encode_sample_arrays
from dist_logreg.io import labels
from dist_logreg.model_selection.resampling import resample_problem
from dist_logreg.optimize.coefficient_options import CoefficientOptions
from dist_logreg.optimize.column_statistics import compute_shift
from dist_logreg.optimize.losses import LogisticLoss, Loss, SoftmaxLoss
from dist_logreg.optimize.one_hot import OneHotSets
from dist_logreg.optimize.problem import Problem, require_two_classes

type FeatureNames = Any  # the names of the columns of X, as a NumPy or Arrow array, or None


@dataclass(frozen=True, repr=False)
class Dataset:
    """Numeric training data as chunks on one backend, before it is partitioned."""

    # "X" and "y", and other fields of `SampleArrays`. Scattering empties the dict.
    arrays: dict[str, ChunkedArray]
    feature_names: FeatureNames
    warm_start: LinearPredictor | None  # the coefficients to start from
    is_resident: bool = False  # X was persisted, so Dask already accounts for its memory
    input_names: tuple[str, ...] = ()  # the keys that an estimator's `arrays` had

    # The remaining fields describe an encoded table.
    classes: np.ndarray | None = None  # "y" then holds indices into this array
    class_weight: dict[int, float] | None = None  # by index; replaces `FitConfig.class_weight`
    scaling: tuple[np.ndarray, np.ndarray] | None = None  # the columns' centers and scales
    # The indicator columns of each category, and their sum in every row.
    one_hot_ranges: dict[range, float] = field(default_factory=dict)
    C: float | None = None  # chosen together with the terms; replaces that of a fixed penalty
    coefficient_options: CoefficientOptions | None = None  # replaces the estimators' arrays
    # Set in an update, whose rows may lack any class: the earlier rows' sums of sample weights.
    prior_class_totals: np.ndarray | None = None
    has_folds: bool = False  # "fold" assigns the rows to folds
    has_chained_folds: bool = False  # each of those folds trains only on the earlier ones
    evaluate_test_rows: Callable[[LinearPredictor], Evaluation | None] | None = None
    summarize_training_rows: Callable[[LinearPredictor], Any] | None = None  # after the fit
    # Runs while the shards exist. It also receives the rows' logits, if the solver left them.
    on_fit_end: Callable[[Problem, FitResult, DistributedValue | None], None] = lambda *_: None
    add_sample_effects: Callable[[LinearPredictor, Inference], Inference] | None = None
    # Values other than `arrays` that later attempts need. A lost one is replaced within its list.
    retained_futures: Sequence[list[WorkerFuture]] = ()
    validate_source: Callable[[], None] = lambda: None  # raises if a file has changed


class TrainingData(Protocol):
    """Data that can be loaded repeatedly, in full or, after a fault, from its chunks' lineage."""

    def load_dataset(self, backend: Backend, recovery: RecoveryManager) -> Dataset:
        """Load the data, and pass a fingerprint to `recovery` if it can differ between loads."""

    def prepare_reload(self, backend: Backend, recovery: RecoveryManager) -> bool:
        """Raise if the data has changed. Return whether the current workers can recompute it."""


@dataclass(frozen=True, repr=False)
class ArrayData:
    """The validated inputs of an estimator: arrays in memory or Dask collections, by name."""

    inputs: dict[str, Any]
    feature_names: FeatureNames
    warm_start: LinearPredictor | None = None

    def load_dataset(self, backend: Backend, recovery: RecoveryManager) -> Dataset:
        arrays = load_chunked_arrays(backend, self.inputs)
        collections = list(filter(is_dask_collection, self.inputs.values()))
        # Within one run, only the inputs that Dask recomputes can change.
        if recovery.checkpoint or (backend.is_remote and collections):
            compute_fingerprint = partial(fingerprint_arrays, backend, dict(arrays))
            can_defer = all(map(backend.is_resident, collections))
            recovery.verify_fingerprint("data", compute_fingerprint, can_defer)
        is_resident = backend.is_resident(self.inputs["X"])
        return Dataset(arrays, self.feature_names, self.warm_start, is_resident, tuple(arrays))

    def prepare_reload(self, backend: Backend, recovery: RecoveryManager) -> bool:
        # Persisted chunks may have no checksums yet. Loading checks them, and moves no data.
        if all(map(backend.is_resident, filter(is_dask_collection, self.inputs.values()))):
            self.load_dataset(backend, recovery)
        return True


def build_problem(coordinator: Coordinator, dataset: Dataset, config: FitConfig) -> Problem:
    """Find the classes in one round, and encode the labels on the workers that hold them."""
    X, sample_arrays = coordinator.get_inputs()
    shift = compute_shift(X, config.fit_intercept)  # queued now, to share the round
    # A table has no `input_names`, because it has been encoded already.
    sample_arrays, has_proportions = encode_sample_arrays(sample_arrays, dataset.input_names)
    axes = PartitionAxis.SAMPLES, PartitionAxis.REDUCED
    codes, reduced = coordinator.apply(labels.compute_class_totals, sample_arrays, into=axes)
    observed = accumulated = reduced.get()
    if (totals := dataset.prior_class_totals) is not None:
        observed += labels.ClassTotals(np.arange(len(totals)), np.zeros(len(totals)))
        accumulated = replace(observed, totals=observed.totals + totals)
    classes = observed.classes if dataset.classes is None else dataset.classes[observed.classes]
    _validate_weight_sums(classes, observed.totals, totals is not None)
    class_weight = dataset.class_weight or config.class_weight
    loss, class_weights = choose_loss(accumulated, class_weight, config.one_vs_rest)
    weight_sums = observed.totals * class_weights
    _validate_weight_sums(classes, weight_sums, totals is not None)
    if config.covariance_type:
        validate_inference(coordinator.layout.column_count, len(classes), config.one_vs_rest)
        if not weight_sums.all():
            label = classes.tolist()[weight_sums.argmin()]
            raise ValueError(f"`standard_errors` needs every class, but {label!r} has no weight")
    targets = coordinator.apply(
        labels.encode_targets,
        sample_arrays,
        codes,
        observed.classes,
        class_weights,
        loss.output_count,
    )
    ranges, coef_shape = dataset.one_hot_ranges, (loss.output_count, X.layout.column_count)
    problem = Problem(
        coordinator,
        X,
        sample_arrays,
        targets,
        classes,
        weight_sums,
        loss,
        config.fit_intercept,
        config.penalty_name,
        one_hot_sets=OneHotSets.from_ranges(coordinator, ranges) if ranges else None,
        scaling=dataset.scaling,
        shift=shift,
        has_proportions=has_proportions,
        coefficient_options=dataset.coefficient_options
        or build_coefficient_options(config.options, coef_shape, dataset.feature_names),
    )
    if config.resampling and np.count_nonzero(weight_sums) > 1:
        return _add_bias_to_prior(resample_problem(problem, config.resampling, config.solver.seed))
    return problem


def _validate_weight_sums(classes: np.ndarray, weight_sums: np.ndarray, is_update: bool) -> None:
    if not (is_update and weight_sums.any()):
        subject = "y holds" if len(classes) == 1 else "the rows with a weight above zero hold"
        require_two_classes(classes, weight_sums, subject)


def _add_bias_to_prior(problem: Problem) -> Problem:
    """A prior describes the corrected intercept, but the solver fits that of the resampled rows."""
    if not ((options := problem.coefficient_options) and (prior := options.prior)):
        return problem
    mean = np.vstack([prior.mean[:-1], prior.mean[-1] + problem.sampling_bias])
    return replace(problem, coefficient_options=replace(options, prior=replace(prior, mean=mean)))


def choose_loss(
    observed: labels.ClassTotals, class_weight: dict[Any, float] | str | None, one_vs_rest: bool
) -> tuple[Loss, np.ndarray]:
    """Return the loss, and each class's factor for the weights of its rows."""
    classes, totals, class_count = observed.classes, observed.totals, len(observed.classes)
    if class_count > 2 and one_vs_rest and class_weight == "balanced":
        # Each class is balanced against the rest, as in OneVsRestClassifier.
        negative_and_positive = np.stack(
            [totals.sum() - totals, np.where(totals > 0, totals, np.inf)]
        )
        return LogisticLoss(totals.sum() / 2 / negative_and_positive), np.ones(class_count)
    if class_weight == "balanced":
        weights = labels.compute_balanced_weights(totals)
    elif class_weight:
        # Importing scikit-learn would take a third of a short command's time.
        from sklearn.utils.class_weight import compute_class_weight

        weights = compute_class_weight(class_weight, classes=classes, y=classes)
    else:
        weights = np.ones(class_count)
    if class_count > 2 and not one_vs_rest:
        return SoftmaxLoss(class_count), weights
    return LogisticLoss(np.ones((2, labels.get_output_count(class_count)))), weights
