import warnings
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

from dist_logreg import LogisticRegression, LogisticRegressionCV
from dist_logreg.distributed.backend import WorkerLostError
from dist_logreg.optimize.minimize import minimize_objective
from tests.support import assert_same_fit, make_binary_data, make_problem


class Recorder(FitCallback):
    """Records every hook, and stops the fit after `stop_after` iterations."""

    def __init__(self, stop_after=None):
        self.stop_after, self.begun, self.ended, self.models = stop_after, [], [], []
        self.teardown_count = 0

    def on_fit_task_begin(self, estimator, context):
        self.begun.append(context)

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.ended.append(context)
        if context.task_name == "iteration" and fitted_estimator is not None:
            self.models.append(fitted_estimator)
        return len(self.models) == self.stop_after

    def teardown(self, estimator, context):
        self.teardown_count += 1

    def assert_balanced(self):
        assert sorted(map(id, self.begun)) == sorted(map(id, self.ended))
        assert self.teardown_count == 1


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cluster", {"partition": "column", "solver": "lbfgs"}),
        ("threads", {"l1_ratio": 1, "C": 0.1}),
        ("threads", {"solver": "gd", "resample": "over"}),
    ],
    indirect=["backend"],
)
def test_a_stopped_fit_equals_one_with_that_many_iterations(backend, options):
    X, y = make_problem(200, 8, class_count=3)
    recorder = Recorder(stop_after=2)
    model = LogisticRegression(tol=1e-9, **options).set_callbacks(recorder).fit(X, y)
    with pytest.warns(ConvergenceWarning):
        expected = LogisticRegression(tol=1e-9, max_iter=2, **options).fit(X, y)
    assert (model.n_iter_[0], model.converged_) == (2, False)
    assert_same_fit(model, expected, atol=1e-12)
    assert_allclose(recorder.models[-1].predict_proba(X), expected.predict_proba(X), atol=1e-12)
    recorder.assert_balanced()


@pytest.mark.parametrize(
    ("backend", "container"),
    [("threads", "pandas"), ("threads", "dask frame"), ("cluster", "dask array")],
    indirect=["backend"],
)
def test_a_scoring_monitor_follows_the_objective(backend, container):
    X, y = make_binary_data(200)
    weights = np.random.default_rng(0).exponential(size=len(y))
    frame = pd.DataFrame(X).add_prefix("x")
    inputs = {
        "pandas": (frame, y),
        "dask array": (da.from_array(X, 100), da.from_array(y, 100)),
        "dask frame": (dd.from_pandas(frame, 2), dd.from_pandas(pd.Series(y), 2)),
    }[container]
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = LogisticRegression(alpha=0).set_callbacks(monitor).fit(*inputs, weights)
    logs = monitor.get_logs().train_scores
    scores = [row["neg_log_loss"] for row in logs if row["task_name"] == "iteration"]
    assert_allclose(scores, -model.history_["objective"] / weights.sum())


@config_context(enable_metadata_routing=True)
def test_validation_rows_are_routed_to_a_monitor():
    (X, y), (X_val, y_val) = make_binary_data(200), make_binary_data(50, seed=1)
    monitor = ScoringMonitor(scoring_val="neg_log_loss")
    model = LogisticRegression().set_callbacks(monitor).fit(X, y, X_val=X_val, y_val=y_val)
    expected = -log_loss(y_val, model.predict_proba(X_val))
    assert monitor.get_logs().val_scores[-1]["neg_log_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("model", [LogisticRegression(), LogisticRegressionCV(Cs=[1.0], cv=2)])
def test_iterations_repeated_after_a_lost_worker_are_reported_once(monkeypatch, model):
    attempts = []

    def solve_with_lost_worker(objective, method, stopping, theta, callback):
        def on_iteration(record, get_theta):
            if len(attempts) == 1 and record.iteration == 3:
                raise WorkerLostError("lost")
            return callback.on_iteration(record, get_theta)

        attempts.append(objective)
        return minimize_objective(
            objective, method, stopping, theta, SimpleNamespace(on_iteration=on_iteration)
        )

    monkeypatch.setattr("dist_logreg.fitting.solve.minimize_objective", solve_with_lost_worker)
    recorder = Recorder()
    model = clone(model).set_params(solver="lbfgs").set_callbacks(recorder).fit(*make_problem())
    assert len(attempts) == 2 + hasattr(model, "cv")  # a search also refits
    assert len(recorder.models) == len(model.history_)
    if not hasattr(model, "cv"):
        assert len(recorder.models) == model.n_iter_[0]
    recorder.assert_balanced()


def test_a_search_reports_its_path_and_its_refit():
    recorder = Recorder()
    model = (
        LogisticRegressionCV(Cs=2, cv=3).set_callbacks(recorder).fit(*make_problem(class_count=3))
    )
    assert [context.task_name for context in recorder.ended].count("path-fit") == 2 * 3
    assert len(recorder.models) == len(model.history_)
    assert_same_fit(recorder.models[-1], model, atol=1e-12)
    recorder.assert_balanced()


def test_a_progress_bar_propagates_from_a_meta_estimator(capsys):
    search = GridSearchCV(LogisticRegressionCV(Cs=2, cv=2), {"fit_intercept": [True]}, cv=2)
    search.set_callbacks(ProgressBar(max_propagation_depth=None)).fit(*make_binary_data(100))
    assert "LogisticRegressionCV" in capsys.readouterr().out


def test_a_stopped_fit_has_no_standard_errors():
    model = LogisticRegression(alpha=0, standard_errors=True).set_callbacks(Recorder(stop_after=1))
    with pytest.warns(UserWarning, match="a callback ended the fit"):
        assert "std_error" not in model.fit(*make_binary_data()).summary()


def test_callbacks_are_torn_down_after_a_failed_fit():
    (X, y), recorder = make_binary_data(50), Recorder()
    with pytest.raises(ValueError, match="only one class"):
        LogisticRegression().set_callbacks(recorder).fit(X, 0 * y)
    assert recorder.teardown_count == 1
