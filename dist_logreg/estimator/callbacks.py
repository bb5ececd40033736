"""Reports a fit to scikit-learn's callbacks, as the tree of tasks that they expect.

fit                 fit
└── iteration       ├── path-fit    (one for each solve of the search)
                    └── refit
                        └── iteration
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from sklearn.callback import CallbackContext

from dist_logreg.optimize.callbacks import Callback, SolveTask, Stage, ThetaGetter
from dist_logreg.optimize.problem import Solution
from dist_logreg.optimize.solvers.loop import IterationRecord

# The fitted attributes of a hook's `fitted_estimator`, or a function that returns them.
type Attributes = dict[str, Any] | Callable[[], dict[str, Any]] | None


@dataclass(frozen=True)
class _Task:
    """One node of the tree."""

    context: CallbackContext
    arguments: dict[str, Any]  # estimator, X and y
    metadata: Any  # the routed keyword arguments, by hook name

    def begin_subtask(self, name: str, attributes: Attributes = None, is_leaf: bool = True) -> Self:
        context = self.context.subcontext(task_name=name, max_subtasks=0 if is_leaf else None)
        return replace(self, context=context).begin_task(attributes)

    def begin_task(self, attributes: Attributes = None) -> Self:
        self.context.call_on_fit_task_begin(
            **self.arguments,
            metadata=self.metadata["on_fit_task_begin"],
            reconstruction_attributes=attributes,
        )
        return self

    def end_task(self, attributes: Attributes = None) -> bool:
        """Return whether a callback requests to stop."""
        return self.context.call_on_fit_task_end(
            **self.arguments,
            metadata=self.metadata["on_fit_task_end"],
            reconstruction_attributes=attributes,
        )


class SklearnCallback(Callback):
    """Calls the hooks of the estimator's callbacks. The constructor begins the root task."""

    def __init__(
        self, estimator: Any, X: Any, y: Any, metadata: Any, feature_names: np.ndarray | None
    ) -> None:
        # The iteration count is unknown, and `max_iter` would keep a progress bar at 0%.
        context = estimator._init_callback_context(max_subtasks=None)
        arguments = {"estimator": estimator, "X": X, "y": y}
        self._root = self._parent = _Task(context, arguments, metadata["callback"]).begin_task()
        self._estimator, self._feature_names = estimator, feature_names
        self._path_fit: _Task | None = None
        self._iteration: _Task | None = None
        self._last_iteration, self._is_stopped = 0, False

    def on_solve_begin(self, task: SolveTask) -> None:
        self._solve = task
        if task.stage is Stage.PATH:  # after a lost worker, the previous task is still open
            self._path_fit = self._path_fit or self._root.begin_subtask("path-fit")
            return
        if task.stage is Stage.REFIT and self._parent is self._root:
            self._parent = self._root.begin_subtask("refit", is_leaf=False)
        if not (self._iteration or self._is_stopped):
            attributes = self._defer_attributes(lambda: task.initial_theta)
            self._iteration = self._parent.begin_subtask("iteration", attributes)

    def on_iteration(self, record: IterationRecord, get_theta: ThetaGetter) -> bool:
        if self._path_fit:
            return False
        # After a lost worker, the fit repeats the iterations since its last snapshot.
        if self._iteration and record.iteration > self._last_iteration:
            attributes = self._defer_attributes(get_theta)
            self._is_stopped = self._iteration.end_task(attributes)
            self._last_iteration, self._iteration = record.iteration, None
            if not self._is_stopped:
                self._iteration = self._parent.begin_subtask("iteration", attributes)
        return self._is_stopped and record.iteration >= self._last_iteration

    def on_solve_end(self, task: SolveTask, solution: Solution) -> None:
        if self._path_fit:
            self._path_fit.end_task()
            self._path_fit = None

    def end_fit(self) -> None:
        """End the open tasks. Call this once the estimator has its fitted attributes."""
        if self._iteration:
            # The solver tests for convergence after the hooks, so the last iteration is empty.
            self._iteration.context.call_on_fit_task_end(estimator=self._estimator)
        if self._parent is not self._root:
            self._parent.end_task({})
        self._root.end_task({})

    def _defer_attributes(self, get_theta: Callable[[], Any]) -> Attributes:
        """θ is gathered from the workers only if a hook takes `fitted_estimator`."""
        problem, objective = self._solve.problem, self._solve.objective

        @cache
        def get_attributes() -> dict[str, Any]:
            theta = get_theta()
            theta = objective.build_constant_theta() if theta is None else theta
            coef, intercept = objective.gather_theta(theta)
            attributes = {
                "classes_": problem.classes,
                "coef_": np.ascontiguousarray(coef.T),
                "intercept_": intercept - problem.sampling_bias,
                "n_features_in_": len(coef),
                "_inference": None,
            }
            if hasattr(self._estimator, "feature_names_in_") or self._feature_names is not None:
                attributes["feature_names_in_"] = self._feature_names
            return attributes

        return get_attributes
