"""`run_fit`, the one path from data to a fitted model. Start here to follow a fit.

    run_fit                 retries each attempt that loses a worker
      load_dataset          reads arrays or a table into chunks; after a fault, only the lost ones
      scatter_arrays        partitions the chunks over the workers as an R × C grid
      build_problem         encodes the labels, and chooses the loss and the weights
      fit_problem           calls `fit_penalty`, or `run_search`, which ends with `fit_penalty`
        run_solver          resumes from a snapshot, and calls `minimize_objective`

The solvers in `optimize` then compute the gradient Σ(h − y)x through `Objective`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dist_logreg._utils.progress import track_progress
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.backend_selection import connect_backend
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.distributed.retry import run_with_retries
from dist_logreg.distributed.scatter import scatter_arrays
from dist_logreg.evaluation.thresholds import ThresholdRule
from dist_logreg.fitting.config import FitConfig, SearchConfig
from dist_logreg.fitting.data import TrainingData, build_problem
from dist_logreg.fitting.progress import ProgressPrinter, count_solves, print_layout
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.fitting.reloading import DatasetLoader
from dist_logreg.fitting.result import FitResult
from dist_logreg.fitting.search import fit_with_threshold, run_search
from dist_logreg.fitting.solve import FitContext, fit_penalty
from dist_logreg.optimize.callbacks import Callback, CallbackList, SolveTask, Stage
from dist_logreg.optimize.problem import Problem, Solution


def run_fit(
    data: TrainingData,
    config: FitConfig,
    callbacks: Sequence[Callback] = (),
    recovery: RecoveryManager | None = None,
) -> FitResult:
    """Fit a model, and continue from the last snapshot whenever the workers change.

    Parameters
    ----------
    data : TrainingData
        An estimator's arrays, or a table.
    config : FitConfig
    callbacks : sequence of Callback
        Observers in addition to the progress output and the snapshots.
    recovery : RecoveryManager, optional
        By default the checkpoint is removed when the fit returns. To keep it until the result is
        saved, pass a manager whose `manage_checkpoint` context encloses both steps.

    Returns
    -------
    FitResult
        Its warnings have not been emitted.
    """
    if recovery is None:
        has_checkpoint = config.options.get("checkpoint") is not None
        settings = config.get_checkpoint_settings() if has_checkpoint else None
        with RecoveryManager(settings).manage_checkpoint() as recovery:
            return run_fit(data, config, callbacks, recovery)
    with (
        track_progress("preparing", config.verbose),
        connect_backend(config.scheduler, config.n_jobs) as backend,
    ):
        loader = DatasetLoader(data, backend, recovery)
        attempt = partial(_run_attempt, backend, loader, config, callbacks, recovery)
        return run_with_retries(attempt, recovery.count_iterations)


def _run_attempt(
    backend: Backend,
    loader: DatasetLoader,
    config: FitConfig,
    callbacks: Sequence[Callback],
    recovery: RecoveryManager,
) -> FitResult:
    with backend.open_attempt():
        recovery.begin_attempt(backend, config)
        dataset = loader.load_dataset()
        coordinator = scatter_arrays(
            backend,
            dataset.arrays,
            config.partition,
            dataset.is_resident,
            loader.shard_cache,
            not config.has_l1,
        )
        with track_progress("fitting", config.verbose, partial(count_solves, config)) as progress:
            if config.verbose:
                print_layout(coordinator.layout, backend)
                callbacks = [ProgressPrinter(config.verbose, progress), *callbacks]
            problem = build_problem(coordinator, dataset, config)
            recorder = _LogitRecorder(problem.X)
            callback = CallbackList([*callbacks, recovery, recorder])
            context = FitContext(config, dataset, callback, recovery)
            result = fit_problem(problem, context)
        if problem.has_proportions is not None:
            result = replace(result, has_proportions=problem.has_proportions)
        dataset.on_fit_end(problem, result, recorder.logits)
        if summarize_rows := dataset.summarize_training_rows:
            result = replace(result, training_summary=summarize_rows(result.predictor))
        if result.inference and (add_effects := dataset.add_sample_effects):
            result = replace(result, inference=add_effects(result.predictor, result.inference))
        if dataset.evaluate_test_rows:
            return replace(result, test_evaluation=dataset.evaluate_test_rows(result.predictor))
        return result


class _LogitRecorder(Callback):
    """Keeps the logits of the final solve, if it ran on all rows of `X`, which saves a pass."""

    def __init__(self, X: DistributedValue) -> None:
        self._X = X
        self.logits: DistributedValue | None = None

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        if task.stage in (Stage.FIT, Stage.REFIT) and task.objective.X is self._X:
            self.logits = solution.result.logits


def fit_problem(problem: Problem, context: FitContext) -> FitResult:
    """Fit data that is already on the workers: by a search, or with the configured penalty."""
    penalty, threshold = context.config.penalty, context.config.threshold
    if isinstance(penalty, SearchConfig):
        return run_search(problem, penalty, context)
    penalty = penalty._replace(C=context.dataset.C or penalty.C)
    if isinstance(threshold, ThresholdRule):
        return fit_with_threshold(problem, penalty, context)
    return fit_penalty(problem, penalty, context.dataset.warm_start, Stage.FIT, context)
