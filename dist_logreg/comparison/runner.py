"""`compare`: distribute the data in each layout, and time each solver on it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from math import isqrt
from typing import Any

from dist_logreg._utils.options import validate_value
from dist_logreg._utils.progress import print_progress, track_progress
from dist_logreg.comparison.results import AUTO_METHOD, BenchmarkResult, Comparison
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.backend_selection import open_backend
from dist_logreg.distributed.layout import Partition, Shape, get_grid_shape
from dist_logreg.distributed.partitioning import build_data_profile
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.distributed.scatter import scatter_arrays
from dist_logreg.estimator.classifier import LogisticRegression
from dist_logreg.estimator.inputs import validate_fit_inputs
from dist_logreg.fitting.config import FitConfig, build_fit_config
from dist_logreg.fitting.data import Dataset, TrainingData, build_problem
from dist_logreg.fitting.fit import fit_problem
from dist_logreg.fitting.option_rules import check_solver
from dist_logreg.fitting.recovery.manager import RecoveryManager
from dist_logreg.fitting.result import FitResult
from dist_logreg.fitting.solve import FitContext
from dist_logreg.optimize.cache import DataCache
from dist_logreg.optimize.problem import Problem
from dist_logreg.optimize.solvers.loop import StoppingCriteria
from dist_logreg.tabular.training import TrainingJob

DEFAULT_MAX_ITER = 100
_UNSUPPORTED_OPTIONS = (
    "partition", "solver", "warm_start", "standard_errors", "cv", "init", "threshold", "test_size",
    "time", "test", "checkpoint", "features", "cluster_by", "weight_type", "prior"
)  # fmt: skip
_LAYOUT_COUNT, _WARM_UP_ITERATIONS = 3, 2
_OPTIMUM_TOL_FACTOR = 0.03  # multiplies `tol` in the fit that determines the optimum


def compare(data: Any, y: Any = None, **options: Any) -> Comparison:
    """Benchmark one problem in the row, column and grid layouts, on the same workers.

    Each of `methods` takes the same steps in every layout, so its costs differ only by the
    partitioning. `solver="auto"` also runs in every layout, until it converges, and its times
    determine the recommendation. The fits run on the cluster or threads that `train` and
    `LogisticRegression` would use.

    Parameters
    ----------
    data : array-like, sparse matrix, Dask collection, DataFrame or path
        With `y`, the matrix X of shape (n_samples, n_features). Otherwise any input of `train`.
    y : array-like or Dask collection of shape (n_samples,), optional
        Labels. For a table, omit it and set `label`.
    methods : str or sequence of str, default="lbfgs"
        The solvers to run in every layout. `learning_rate` applies to `"gd"` only.
    max_iter : int, default=100
        Maximum number of iterations of `methods`. It does not limit `"auto"`.
    grid : tuple of (int, int), optional
        The shape (row partitions, column partitions) of the grid layout. By default, the most
        nearly square factorization of the worker count.
    **options
        With `y`, the parameters of `LogisticRegression`, `sample_weight`, `offset` and `trials`.
        Otherwise the options of `train`. `partition`, `solver`, `warm_start`, `standard_errors`,
        `cv`, `init`, `threshold`, `test_size`, `time`, `test`, `checkpoint`, `features`,
        `cluster_by`, `weight_type`, `firth` and `prior` are not supported.

    Returns
    -------
    Comparison
        The costs of every fit, and the recommended `partition`.
    """
    return ComparisonJob(data, y, **options).run_benchmarks()


class ComparisonJob:
    """The stages of `compare`. The constructor validates the arguments without a cluster."""

    def __init__(
        self,
        data: Any,
        y: Any = None,
        methods: str | Sequence[str] = ("lbfgs",),
        max_iter: int = DEFAULT_MAX_ITER,
        grid: Shape | None = None,
        **options: Any,
    ) -> None:
        if unsupported := [name for name in _UNSUPPORTED_OPTIONS if name in options]:
            raise ValueError(
                f"compare does not support `{unsupported[0]}`: it times one plain fit per layout "
                "and method"
            )
        if options.get("firth"):
            raise ValueError(
                "compare does not support `firth=True`: its solver needs complete rows, so train "
                "with `partition='row'`"
            )
        if max_iter == 0:
            raise ValueError("`max_iter` must be at least 1 to compare fits; got 0")
        if not isinstance(grid, tuple | list | None):
            raise ValueError(f"`grid` must be (rows, columns), as in `grid=(2, 2)`; got {grid!r}")
        learning_rate, self._grid_shape = options.pop("learning_rate", None), grid
        methods = [methods] if isinstance(methods, str) else list(methods)
        for method in methods:
            validate_value("methods", method, check_solver)
        if learning_rate is not None and "gd" not in methods:
            raise ValueError(
                f"`learning_rate` applies only to 'gd', which is not among `methods={methods}`"
            )
        if y is None:
            self.table = TrainingJob(data, **options)
            self._data: TrainingData = self.table.data
            parameters = self.table.config.options
        else:
            sample_arrays = options.pop("sample_weight", None), options.pop("offset", None)
            trials = options.pop("trials", None)
            model = LogisticRegression(**options)
            self._data = validate_fit_inputs(model, data, y, *sample_arrays, trials)
            parameters = model.get_params()
        self._config, self._recovery = build_fit_config(parameters), RecoveryManager()
        if y is not None and trials is not None:
            self._config.validate_trials()
        # A solver that is valid on a grid is valid in every layout.
        overrides = {"max_iter": max_iter, "partition": (2, 2) if grid is None else grid}
        self._config_by_method: dict[str, FitConfig] = {
            method: build_fit_config(
                parameters
                | overrides
                | {"solver": method, "learning_rate": learning_rate if method == "gd" else None}
            )
            for method in [*methods, AUTO_METHOD]
        } | {AUTO_METHOD: self._config}

    @retry_on_worker_loss
    def run_benchmarks(self) -> Comparison:
        fit_count = _LAYOUT_COUNT * len(self._config_by_method) + 1  # the last finds the optimum
        with (
            track_progress("comparing", self._config.verbose, lambda: fit_count) as progress,
            open_backend(self._config.scheduler, self._config.n_jobs) as backend,
        ):
            dataset = self._data.load_dataset(backend, self._recovery)
            worker_count, results = len(backend.workers), list[BenchmarkResult]()
            # An untimed warm-up, so that no layout's time includes the workers' imports.
            with self._scatter_problem(backend, dataset, "row"):
                pass
            shapes = {name: get_grid_shape(name, worker_count) for name in ("row", "column")}
            shapes["grid"] = self._grid_shape or _get_default_grid_shape(worker_count)
            for layout, shape in shapes.items():
                for result in self._benchmark_layout(backend, dataset, layout, shape):
                    results.append(result)
                    progress.completed = len(results)
            optimum = self._compute_optimum(backend, dataset, results)
            assert callable(self._config.partition)
            profile = build_data_profile(dataset.arrays)
            auto_selection = self._config.partition(profile, backend.get_network())
            X, unit = dataset.arrays["X"], "workers" if backend.is_remote else "threads"
            title = f"{X.get_length(0):,} × {X.get_length(1):,} on {worker_count} {unit}"
        return Comparison(results, optimum, title, auto_selection)

    @contextmanager
    def _scatter_problem(
        self, backend: Backend, dataset: Dataset, partition: Partition
    ) -> Iterator[Problem]:
        """Yield the problem, and then free its shards: the workers hold one layout at a time."""
        coordinator = scatter_arrays(
            backend, dict(dataset.arrays), partition, is_theta_dense=not self._config.has_l1
        )
        with closing(coordinator):
            yield build_problem(coordinator, dataset, self._config)

    def _benchmark_layout(
        self, backend: Backend, dataset: Dataset, layout: str, shape: Shape
    ) -> Iterator[BenchmarkResult]:
        start_time = time.perf_counter()
        with self._scatter_problem(backend, dataset, (shape[0], shape[1])) as problem:
            scatter_seconds = time.perf_counter() - start_time
            for method, config in self._config_by_method.items():
                if config.verbose:
                    print_progress(f"{method} by {layout}")
                # An untimed warm-up, so that no layout's time includes loading the kernels.
                warm_up = StoppingCriteria(config.stopping.tol, _WARM_UP_ITERATIONS)
                _fit_uncached(problem, replace(config, stopping=warm_up), dataset)
                initial_traffic, start_time = problem.coordinator.traffic, time.perf_counter()
                fit = _fit_uncached(problem, config, dataset)
                seconds = time.perf_counter() - start_time
                traffic = fit.traffic.subtract_counts(initial_traffic)
                yield BenchmarkResult(layout, method, fit, seconds, traffic, scatter_seconds)

    def _compute_optimum(
        self, backend: Backend, dataset: Dataset, results: list[BenchmarkResult]
    ) -> float:
        """Return the minimum objective, by continuing the fastest "auto" fit at a tighter `tol`."""
        auto_results = (result for result in results if result.method == AUTO_METHOD)
        fastest = min(auto_results, key=lambda result: result.seconds).fit
        stopping = self._config.stopping
        config = replace(
            self._config, stopping=replace(stopping, tol=stopping.tol * _OPTIMUM_TOL_FACTOR)
        )
        with self._scatter_problem(backend, dataset, fastest.partition) as problem:
            fit = _fit_uncached(problem, config, replace(dataset, warm_start=fastest.predictor))
        return float(min(record.objective for record in fit.history))


def _fit_uncached(problem: Problem, config: FitConfig, dataset: Dataset) -> FitResult:
    """Fit with an empty cache, so that no fit benefits from the sums of an earlier one."""
    return fit_problem(replace(problem, cache=DataCache()), FitContext(config, dataset))


def _get_default_grid_shape(worker_count: int) -> Shape:
    """Return the most nearly square shape. With a prime `worker_count`, each has two blocks."""
    divisor = max(n for n in range(1, isqrt(worker_count) + 1) if worker_count % n == 0)
    return (divisor, worker_count // divisor) if divisor > 1 else (2, max(worker_count, 2))
