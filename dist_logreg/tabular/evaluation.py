"""Evaluate a table model on labeled rows. The tasks that run on workers are in `scoring`.

`Evaluation` computes its metrics through a `Reducer`, which it calls more than once. The first
call reads the data and caches the scores on the workers. Later calls use that cache, or read the
data again if the scores were too large to cache.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.backend import Backend, WorkerFuture, group_by_thread
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.evaluation import sums
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.io.header import Header
from dist_logreg.io.options import ReadOptions
from dist_logreg.io.text import libsvm
from dist_logreg.tabular import scoring
from dist_logreg.tabular.model_file import ModelState
from dist_logreg.tabular.model_input import ModelInput
from dist_logreg.tabular.predictor import TablePredictor

_MAX_CACHE_BYTES = 1 << 27  # of scores, per worker


def evaluate_batches(
    backend: Backend,
    test_batches: Sequence[Sequence[WorkerFuture]],
    predictor: TablePredictor,
    weight: str | None,
    has_trials: bool,
) -> Evaluation | None:
    """Evaluate the test batches from `split_table`. Return None if their weights sum to zero."""
    predictors = backend.broadcast_value(predictor)
    inputs = [(row[0].worker, (predictors[row[0].worker], row, weight)) for row in test_batches]
    scores = backend.map_tasks(scoring.score_column_groups, inputs)
    reducer = partial(_reduce_cached, backend, scores)
    if (weight or has_trials) and not reducer(sums.sum_log_loss)[1]:
        return None
    return Evaluation(reducer, predictor.linear.classes, predictor.linear.threshold)


def find_weight_column(header: Header, name: str | None) -> str | None:
    """Return the training rows' weight column `name`, or warn if `header` lacks it."""
    if name and not header.find_matches(name):
        log_warning(f"the data has no column {name!r}, so each row has weight 1")
        return None
    return name


class EvaluationJob:
    """One call of `Model.evaluate`. The constructor validates it without a cluster."""

    def __init__(
        self, state: ModelState, data: Any, label: Any, weight: Any, options: ReadOptions
    ) -> None:
        label_columns = list(filter(None, [state.predictor.schema.label, state.weight_column]))
        self._input = ModelInput(state.predictor, data, options, label_columns)
        self.source = self._input.source
        header, schema = self.source.headers[0], state.predictor.schema
        if schema.is_libsvm:
            if label is not None or weight is not None:
                raise ValueError("`label` and `weight` do not apply to LIBSVM files")
            label = libsvm.LABEL_COLUMN
        else:
            if weight is None:
                weight = find_weight_column(header, state.weight_column)
            if label is None:
                header.get_indices([label := schema.label])  # raises if the column is absent
            else:
                label = header.resolve_column(label)
            weight = None if weight is None else header.resolve_column(weight)
        if trials := state.metadata.get("trials_column"):
            header.get_indices([trials])
        self._targets = scoring.TargetColumns(
            label,
            weight,
            bool(state.settings["exact_labels"]),
            trials,
            bool(state.metadata.get("has_proportions")),
        )

    @retry_on_worker_loss
    def run(self, scheduler: str | None, verbose: int) -> Evaluation:
        linear = self._input.predictor.linear
        self._cached_scores: list[WorkerFuture] = []
        with self._input.open_stream(
            scheduler,
            self._targets.names,
            use_client=not self.source.is_in_memory,
            action="evaluating",
            verbose=verbose,
        ):
            return Evaluation(self._reduce_scores, linear.classes, linear.threshold)

    def _reduce_scores(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._cached_scores:
            return _reduce_cached(self._input.backend, self._cached_scores, function, *arguments)
        if self._input.row_count is None:
            return reduce(add, self._run_first_pass(function, arguments))
        results = self._input.run_pass(
            scoring.score_without_caching, self._targets, function, arguments
        )
        return reduce(add, (value for _, value in results))

    def _run_first_pass(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Iterator[Any]:
        """Yield each task's reduced scores, and cache the scores unless they are too large."""
        free_bytes = _MAX_CACHE_BYTES * len(self._input.backend.workers)
        results = self._input.run_pass(scoring.score_and_cache, self._targets, function, arguments)
        for scores, (value, score_bytes) in results:
            free_bytes -= score_bytes
            self._cached_scores = [*self._cached_scores, scores] if free_bytes >= 0 else []
            yield value
        if not self._input.row_count:
            raise ValueError("there is no row with a label to evaluate")


def _reduce_cached(
    backend: Backend, scores: Sequence[WorkerFuture], function: Callable[..., Any], *arguments: Any
) -> Any:
    """Sum `function` over `scores`, on the workers that hold them, with one task per thread."""
    inputs = [
        (worker, (futures, function, *arguments))
        for worker, futures in group_by_thread(backend, scores)
    ]
    results = backend.stream_results(scoring.reduce_cached_scores, inputs)
    return reduce(add, (value for _, value in results))
