"""Snapshots of a fit's solves, from which a later attempt or a later run continues.

A fit requests the same solves in the same order on every attempt. A solve that had ended is
restored without iterating, and the one that was running continues from its last θ.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dist_logreg._utils.atomic import exit_on_signals
from dist_logreg._utils.messages import log_warning
from dist_logreg._utils.urls import (
    StorageOptions,
)
from dist_logreg.distributed.backend import Backend, SchedulerLostError, WorkersJoinedError
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.fitting.config import FitConfig
from dist_logreg.fitting.recovery.checkpoint import (
    Checkpoint,
    CheckpointState,
    FitSnapshot,
    Termination,
)
from dist_logreg.fitting.recovery.snapshots import (
    estimate_snapshot_seconds,
    get_coef_shape,
    replicate_theta,
    restore_theta,
)
from dist_logreg.optimize.callbacks import Callback, SolveTask, ThetaGetter
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.problem import Solution
from dist_logreg.optimize.solvers.loop import IterationRecord, OptimizeResult

# These options affect where and how a fit runs, but not its optimum.
_IGNORED_SETTINGS = "partition", "scheduler", "n_jobs", "verbose", "checkpoint", "warm_start"
# Relative. Each attempt recomputes the grid of C, and another layout rounds differently.
_PENALTY_TOLERANCE = 1e-5
_OBJECTIVE_TOLERANCE = 2 * _PENALTY_TOLERANCE
# Minimum intervals in seconds. Without a checkpoint, a short fit takes no snapshot at all.
_SNAPSHOT_INTERVAL, _FIRST_SNAPSHOT_DELAY, _SAVE_INTERVAL = 0.25, 0.5, 1.0
_INTERVAL_PER_DURATION = 50  # limits snapshots and saves to 2% of the time each
# The iterations that precede the first snapshot and a deferred fingerprint. These cost up to one
# and four passes over X, and each iteration takes at least one.
_FIRST_SNAPSHOT_ITERATIONS, _FINGERPRINT_ITERATIONS = 5, 100


@dataclass(frozen=True)
class RestoredState:
    """Where a solve starts. With a `solution`, it has already ended."""

    theta: DistributedValue | None
    history: list[IterationRecord]
    solution: Solution | None = None


class _RateLimiter:
    """Is due `min_interval` seconds after a run, or later if that run was slow."""

    def __init__(self, min_interval: float, initial_delay: float) -> None:
        self._min_interval, self._due_time = min_interval, time.monotonic() + initial_delay

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    def postpone_run(self, estimated_duration: float) -> None:
        earliest_time = time.monotonic() + _INTERVAL_PER_DURATION * estimated_duration
        self._due_time = max(self._due_time, earliest_time)

    @contextmanager
    def measure_run(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._due_time = end + max(self._min_interval, _INTERVAL_PER_DURATION * (end - start))


class RecoveryManager(Callback):
    """Takes snapshots as a callback, restores them, and mirrors them in the checkpoint file.

    `settings` holds the fit's public options by name, among them `checkpoint`. An existing
    checkpoint is read at once, and is rejected if it was written with other settings.
    """

    def __init__(
        self, settings: Mapping[str, Any] | None = None, storage_options: StorageOptions = None
    ) -> None:
        settings = settings or {}
        path = settings.get("checkpoint")
        self.checkpoint = None if path is None else Checkpoint(path, storage_options)
        compared = {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}
        new_state = CheckpointState.from_settings(compared)
        saved_state = self.checkpoint and self.checkpoint.read_state()
        # `_is_from_disk` stays true until the first solve resumes from the checkpoint.
        self._state, self._is_from_disk = saved_state or new_state, bool(saved_state)
        if difference := self._state.describe_difference(new_state):
            raise self._build_mismatch_error(f"was made {difference}")
        first_delay = 0 if path else _FIRST_SNAPSHOT_DELAY
        self._snapshot_limiter = _RateLimiter(_SNAPSHOT_INTERVAL, first_delay)
        self._save_limiter = _RateLimiter(_SAVE_INTERVAL, 0)
        self._is_saved, self._has_failed_to_save, self._is_enabled = True, False, False
        self._solve_index = self._iteration_count = 0  # the count includes all solves and attempts
        self._max_stored_iterations = 0
        self._deferred_check: Callable[[], None] | None = None
        self._objective: Objective | None = None  # of the running solve, if it needs snapshots

    @contextmanager
    def manage_checkpoint(self) -> Iterator[Self]:
        """Remove the checkpoint if the block succeeds; save it on an error or a signal."""
        try:
            with exit_on_signals() if self.checkpoint else nullcontext():
                yield self
        except BaseException as error:
            self._save_checkpoint()
            if isinstance(error, SchedulerLostError):
                raise SchedulerLostError(f"{error}. {self._describe_resumption()}") from error
            if self.checkpoint and self.checkpoint.exists and not self._is_from_disk:
                log_warning(self._describe_resumption())
            raise
        if self.checkpoint:
            self.checkpoint.remove_file()

    def begin_attempt(self, backend: Backend, config: FitConfig) -> None:
        snapshots = self._state.snapshots
        # Without a fingerprint, a solution may be of other data, but any θ is a valid start.
        if self._deferred_check and any(snapshot.termination for snapshot in snapshots):
            snapshots.clear()
        coef = snapshots[-1].coef if snapshots else None
        if not (coef is None or isinstance(coef, np.ndarray) or coef.drop_lost_copies()):
            log_warning("lost both copies of a part of the snapshot; restarting the current fit")
            snapshots.pop()
        self._backend = backend
        self._solve_index, self._deferred_check, self._objective = 0, None, None
        self._is_enabled = bool(self.checkpoint) or backend.is_remote
        self._max_iter, shape = config.stopping.max_iter, config.partition
        is_grid_full = isinstance(shape, tuple) and np.prod(shape) <= len(backend.workers)
        self._should_rebalance = None if is_grid_full else backend.should_rebalance

    def count_iterations(self) -> int:
        """Return the most iterations that the snapshots have held, which measures progress.

        Repeating the iterations of a lost snapshot is no progress, or retries might never end.
        """
        count = sum(len(snapshot.history) for snapshot in self._state.snapshots)
        self._max_stored_iterations = max(self._max_stored_iterations, count)
        return self._max_stored_iterations

    def verify_fingerprint(
        self, name: str, compute_fingerprint: Callable[[], str], can_defer: bool = False
    ) -> None:
        """Raise if an earlier attempt or run recorded another fingerprint for `name`.

        With `can_defer`, it is computed after `_FINGERPRINT_ITERATIONS`: a short fit skips it.
        """
        if can_defer and not self.checkpoint and name not in self._state.digests:
            self._deferred_check = partial(self.verify_fingerprint, name, compute_fingerprint)
            return
        fingerprint = compute_fingerprint()
        if self._state.digests.setdefault(name, fingerprint) != fingerprint:
            if self._is_from_disk:
                raise self._build_mismatch_error(f"was made from other {name}")
            raise ValueError(
                f"the {name} changed, in values or in order, before the fit could reload it"
            )

    def restore_state(self, task: SolveTask) -> RestoredState:
        """Return where the next solve starts, and take snapshots of it from now on."""
        if self._is_from_disk and (snapshots := self._state.snapshots):
            self._is_from_disk = False
            position = f" of fit {len(snapshots)}" if len(snapshots) > 1 else ""
            log_warning(f"resuming after iteration {len(snapshots[-1].history):,}{position}")
        if snapshot := self._find_snapshot(task.objective):
            state = _restore_snapshot(snapshot, task.objective)
        else:
            state = RestoredState(task.initial_theta, [])
        if self._is_enabled and not state.solution:
            self._objective, self._history = task.objective, list(state.history)
            if not (self.checkpoint or self._iteration_count):
                self._snapshot_limiter.postpone_run(estimate_snapshot_seconds(task.objective))
            if snapshot and state.theta and not isinstance(snapshot.coef, np.ndarray):
                self._take_snapshot(task.objective, state.theta)  # replaces the lost copies
        return state

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        if self._objective is None or record.iteration >= self._max_iter:
            return False
        self._history.append(record)
        self._iteration_count += 1
        should_rebalance = self._should_rebalance and self._should_rebalance()
        is_allowed = self.checkpoint or self._iteration_count >= _FIRST_SNAPSHOT_ITERATIONS
        is_due = is_allowed and self._snapshot_limiter.is_due
        if should_rebalance or (is_due and self._iteration_count >= _FINGERPRINT_ITERATIONS):
            self._run_deferred_check()
        if should_rebalance or is_due:
            self._take_snapshot(self._objective, get_theta())
        if should_rebalance:
            raise WorkersJoinedError
        return False

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        if self._objective is not None:
            result, penalty = solution.result, _get_penalty(task.objective)
            termination = Termination(solution.solver, result.status, result.separating_columns)
            self._store_snapshot(
                FitSnapshot(penalty, solution.coef, solution.intercept, result.history, termination)
            )
        self._solve_index, self._objective = self._solve_index + 1, None

    def _find_snapshot(self, objective: Objective) -> FitSnapshot | None:
        """Return the next snapshot if it is of `objective`; else discard it and all later ones."""
        if self._solve_index >= len(self._state.snapshots):
            return None
        snapshot = self._state.snapshots[self._solve_index]
        has_penalty = np.allclose(snapshot.penalty, _get_penalty(objective), _PENALTY_TOLERANCE, 0)
        if has_penalty and snapshot.coef.shape == get_coef_shape(objective):
            return snapshot
        del self._state.snapshots[self._solve_index :]
        return None

    def _run_deferred_check(self) -> None:
        if self._deferred_check:
            self._deferred_check()
            self._deferred_check = None  # stays set if a fault interrupts the check

    def _take_snapshot(self, objective: Objective, theta: DistributedValue) -> None:
        """The previous snapshot is replaced only once this one is complete."""
        with self._snapshot_limiter.measure_run():
            if self.checkpoint:
                stored: tuple[Any, np.ndarray] = objective.gather_theta(theta)
            else:
                stored = replicate_theta(objective, theta, self._backend)
        self._store_snapshot(FitSnapshot(_get_penalty(objective), *stored, list(self._history)))

    def _store_snapshot(self, snapshot: FitSnapshot) -> None:
        self._state.snapshots[self._solve_index :] = [snapshot]
        self._is_saved = False
        if self._save_limiter.is_due:
            with self._save_limiter.measure_run():
                self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if not self.checkpoint or self._is_saved:
            return
        try:
            self.checkpoint.write_state(self._state)
            self._is_saved = True
        except OSError as error:  # the fit itself can still succeed
            if not self._has_failed_to_save:
                log_warning(f"{error}. The fit continues, but may not be able to resume")
            self._has_failed_to_save = True

    def _describe_resumption(self) -> str:
        if not (self.checkpoint and self.checkpoint.exists):
            return "Run the fit again; with `checkpoint`, it would resume from its last snapshot"
        return f"To resume from the checkpoint {self.checkpoint.name}, run the same job again"

    def _build_mismatch_error(self, cause: str) -> ValueError:
        assert self.checkpoint
        name = self.checkpoint.name
        return ValueError(
            f"the checkpoint {name} {cause}. Delete it, or set another `checkpoint` path"
        )


def _get_penalty(objective: Objective) -> tuple[float, float]:
    l1, l2 = objective.config.penalty.strengths
    return float(l1), float(l2)


def _restore_snapshot(snapshot: FitSnapshot, objective: Objective) -> RestoredState:
    theta, history = restore_theta(objective, snapshot.coef, snapshot.intercept), snapshot.history
    if not snapshot.termination:
        return RestoredState(theta, history)
    point = objective.evaluate_point(theta)
    # The same data can be encoded differently, for example with another reference level.
    value = objective.scale * point.value
    if history and not math.isclose(value, history[-1].objective, rel_tol=_OBJECTIVE_TOLERANCE):
        return RestoredState(None, [])
    assert isinstance(snapshot.coef, np.ndarray)
    solver, status, separating_columns = snapshot.termination
    result = OptimizeResult(theta, point.logits, status, history, separating_columns)
    solution = Solution(solver, result, snapshot.coef, snapshot.intercept, history)
    return RestoredState(theta, history, solution)
