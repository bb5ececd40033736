"""`run_fit` as the one path of every fit: its callbacks, its output and the keys that it stores."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression, LogisticRegressionCV, train
from dist_logreg.evaluation.thresholds import parse_threshold
from dist_logreg.fitting.config import build_fit_config, build_search_config
from dist_logreg.fitting.data import ArrayData
from dist_logreg.fitting.fit import run_fit
from dist_logreg.optimize.callbacks import Callback, Stage
from tests.fitting.test_checkpoints import FIXTURE_DIRECTORY, interrupt_after_snapshots
from tests.support import make_binary_data


class EventRecorder(Callback):
    def __init__(self):
        self.events, self.records = [], []

    def on_solve_begin(self, task):
        self.events.append(task.stage)
        self.records = []

    def on_iteration(self, record, get_theta):
        self.records.append(record)
        return False

    def on_solve_end(self, task, solution):
        assert self.events[-1] is task.stage
        assert self.records == solution.result.history


def make_frame():
    X, y = make_binary_data(200)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def read_header(path):
    with np.load(path) as archive:
        return json.loads(archive["header"].tobytes())


@pytest.mark.parametrize(
    ("is_search", "threshold", "stages"),
    [
        (False, 0.3, [Stage.FIT]),
        (False, "f1", [Stage.THRESHOLD, Stage.FIT]),
        (True, "f1", [Stage.PATH, Stage.PATH, Stage.REFIT]),
    ],
)
def test_a_callback_observes_every_solve(is_search, threshold, stages):
    if is_search:
        config = build_search_config(LogisticRegressionCV(Cs=2, cv=2).get_params())
    else:
        config = build_fit_config(LogisticRegression().get_params())
    (X, y), recorder = make_binary_data(200), EventRecorder()
    config = replace(config, threshold=parse_threshold(threshold))
    result = run_fit(ArrayData({"X": X, "y": y}, None), config, [recorder])
    assert recorder.events == stages
    assert recorder.records == result.history
    assert result.converged
    assert (result.search is not None) == is_search
    assert (result.threshold_choice is None) == (result.predictor.threshold == threshold)


def test_warnings_point_at_the_caller():
    frame = make_frame()
    with pytest.warns(ConvergenceWarning) as estimator_warnings:
        LogisticRegression(max_iter=1).fit(frame[["x0", "x1"]], frame["y"])
    with pytest.warns(ConvergenceWarning) as table_warnings:
        train(frame, "y", max_iter=1)
    assert estimator_warnings[0].filename == table_warnings[0].filename == __file__


def test_progress_prints_column_names_literally(capsys):
    names = {"x0": "[bold]a[/bold]", "x1": "[/]", "x2": ":smile:"}
    train(make_frame().rename(columns=names), "y", verbose=1)
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in names.values())


def test_a_checkpoint_keeps_every_key_of_format_1(working_directory):
    """A renamed setting would no longer be compared when a stored checkpoint resumes."""
    with interrupt_after_snapshots(1):
        train(make_frame(), "y", checkpoint="progress")
    header = read_header("progress")
    released_header = read_header(FIXTURE_DIRECTORY / "version-1-table.checkpoint")
    assert header.keys() == released_header.keys()
    assert header["settings"].keys() >= released_header["settings"].keys()
    assert header["fits"][0].keys() == released_header["fits"][0].keys()
