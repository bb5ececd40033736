import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.callback import FitCallback
from sklearn.model_selection import KFold

from dist_logreg import LogisticRegression, LogisticRegressionCV, load, train
from dist_logreg._utils import archive
from dist_logreg.distributed.chunked_array import load_chunked_arrays
from dist_logreg.distributed.threads import ThreadBackend
from dist_logreg.fitting import solve
from dist_logreg.fitting.recovery import fingerprints, manager
from dist_logreg.fitting.recovery.checkpoint import Checkpoint, CheckpointState
from tests.support import LAYOUTS, assert_same_fit, fit_reference, make_problem, wait_until
from tests.table_support import assert_same_model, make_customers

FIXTURE_DIRECTORY = Path(__file__).parent


@contextmanager
def interrupt_after_snapshots(count):
    """Raise `KeyboardInterrupt` after `count` snapshots, with one taken at every iteration."""
    store_snapshot, snapshots = manager.RecoveryManager._store_snapshot, []

    def store_and_interrupt(self, snapshot):
        store_snapshot(self, snapshot)
        snapshots.append(snapshot)
        if len(snapshots) == count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager.RecoveryManager, "_store_snapshot", store_and_interrupt)
        patch.setattr(manager._RateLimiter, "is_due", True)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.mark.parametrize(
    ("before", "after"), list(zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True))
)
def test_gradient_descent_resumes_exactly_in_another_layout(
    working_directory, caplog, before, after
):
    X, y = make_problem(class_count=3)
    options = {"solver": "gd", "learning_rate": 0.05, "C": 0.003, "tol": 0.02}
    expected = LogisticRegression(**options).fit(X, y)
    with interrupt_after_snapshots(7):
        LogisticRegression(checkpoint="progress", partition=before, **options).fit(X, y)
    assert os.listdir() == ["progress"]
    model = LogisticRegression(checkpoint="progress", partition=after, **options)
    model.fit(da.from_array(X, (90, 5)), y)
    assert "resuming after iteration 7" in caplog.text
    assert not os.listdir()
    common_length = min(len(model.history_), len(expected.history_))
    assert common_length > 12
    for column in "iteration", "objective":
        assert_allclose(
            model.history_[column][:common_length],
            expected.history_[column][:common_length],
            rtol=1e-10,
        )
    assert (model.history_.rounds.diff()[1:] > 0).all()


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("entries", [2, 15])
def test_a_resumed_search_skips_completed_solves(working_directory, monkeypatch, l1_ratio, entries):
    X, y = make_problem(100, 300)
    model = LogisticRegressionCV(Cs=4, l1_ratios=[l1_ratio], cv=KFold(3), tol=1e-8)
    scores, coef = model.fit(X, y).scores_, model.coef_
    with interrupt_after_snapshots(entries):
        model.set_params(checkpoint="progress").fit(X, y)
    completed_count = sum(
        bool(e.termination) for e in manager.Checkpoint("progress").read_state().snapshots
    )
    minimize = Mock(wraps=solve.minimize_objective)
    monkeypatch.setattr(solve, "minimize_objective", minimize)
    model.set_params(partition="column").fit(X, y)
    assert minimize.call_count == 5 - completed_count
    assert_allclose(model.scores_, scores, atol=1e-6)
    assert_allclose(model.coef_, coef, atol=1e-5)


def test_other_data_or_settings_are_rejected_and_the_checkpoint_is_kept(working_directory):
    (X, y), model = make_problem(), LogisticRegression(checkpoint="progress", tol=1e-10)
    with interrupt_after_snapshots(1):
        model.fit(X, y)
    saved, perturbed = Path("progress").read_bytes(), X.copy()
    perturbed[217, 5] = np.nextafter(X[217, 5], 0)
    for data in (perturbed, y), (X, np.roll(y, 1)), (X, y, np.ones(len(y))), (X[:, ::-1], y):
        with pytest.raises(ValueError, match="progress was made from other data"):
            model.fit(*data)
    with pytest.raises(ValueError, match=r"was made with `C=1`, not `C=2`"):
        LogisticRegression(checkpoint="progress", tol=1e-10, C=2).fit(X, y)
    assert Path("progress").read_bytes() == saved
    assert_same_fit(model.set_params(C=1, n_jobs=1).fit(X, y), fit_reference(X, y))


@pytest.mark.parametrize(
    ("estimator", "saved", "equivalent", "different"),
    [
        (LogisticRegression, {"alpha": 4}, {"C": 0.25}, {"alpha": 2}),
        (LogisticRegression, {}, {"alpha": 1}, {"alpha": 2}),
        (LogisticRegressionCV, {"Cs": [0.25, 1]}, {"alphas": [4, 1]}, {"alphas": [2, 1]}),
    ],
)
def test_either_spelling_of_the_strength_is_checked_and_resumes(
    tmp_path, caplog, estimator, saved, equivalent, different
):
    def fit_model(strength):
        return estimator(checkpoint=tmp_path / "progress", **strength).fit(*make_problem())

    with interrupt_after_snapshots(1):
        fit_model(saved)
    with pytest.raises(ValueError, match=r"was made with `Cs?="):
        fit_model(different)
    assert fit_model(equivalent).converged_
    assert "resuming after iteration 1" in caplog.text


def test_a_search_and_a_fit_reject_each_others_checkpoint(working_directory, caplog):
    shared_options = {"checkpoint": "progress", "tol": 1e-4}
    models = (
        LogisticRegressionCV(Cs=[1, 10], cv=2, **shared_options),
        LogisticRegression(**shared_options),
    )
    for first, second in models, models[::-1]:
        with interrupt_after_snapshots(2):
            first.fit(*make_problem(class_count=3))
        caplog.clear()
        with pytest.raises(ValueError, match=r"made with(out)? cross-validation"):
            second.fit(*make_problem(class_count=3))
        with pytest.raises(ValueError, match="from other data"):
            first.fit(*make_problem(row_count=301, class_count=3))
        assert "To resume" not in caplog.text
        os.remove("progress")


def test_a_set_is_the_same_setting_in_any_order():
    assert CheckpointState.from_settings({"drop": {"b", "a", "c"}}).settings == {
        "drop": "[a, b, c]"
    }


def test_a_checkpoint_write_error_does_not_fail_the_fit(working_directory, monkeypatch, caplog):
    def raise_disk_full(file, *_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(archive, "write_archive", raise_disk_full)
    monkeypatch.setattr(manager._RateLimiter, "is_due", True)
    model = LogisticRegression(checkpoint="progress", tol=1e-10).fit(*make_problem())
    assert_same_fit(model, fit_reference(*make_problem()))
    assert caplog.text.count("progress: No space") == 1
    assert not os.listdir()


def test_setup_rounds_count_only_the_last_attempt(working_directory):
    model = LogisticRegression(checkpoint="progress", solver="gd", C=0.01, partition="row")
    uninterrupted_rounds = model.fit(*make_problem()).setup_rounds_
    with interrupt_after_snapshots(30):
        model.fit(*make_problem())
    assert 0 < model.fit(*make_problem()).setup_rounds_ <= uninterrupted_rounds


def test_a_file_that_is_not_a_checkpoint_is_not_overwritten(working_directory):
    train(make_customers(), "left").save("model")
    with pytest.raises(ValueError, match="model is not a dist-logreg checkpoint"):
        LogisticRegression(checkpoint="model").fit(*make_problem())
    assert load("model").converged_
    with pytest.raises(OSError, match="cannot write no/folder"):
        LogisticRegression(checkpoint="no/folder").fit(*make_problem())


@given(st.integers(0, 99), st.integers(1, 30), st.integers(1, 7), st.integers(0, 209))
def test_a_digest_depends_on_every_value_but_not_on_chunking(seed, chunk_rows, chunk_columns, cell):
    def compute_fingerprint(X, y):
        return fingerprints.fingerprint_arrays(
            backend := ThreadBackend(2), load_chunked_arrays(backend, {"X": X, "y": y})
        )

    X, codes = make_problem(30, 7, density=0.5, seed=seed)
    y = np.array(["no", "yes"])[codes]
    expected = compute_fingerprint(X, y)
    assert (
        compute_fingerprint(
            da.from_array(X, (chunk_rows, chunk_columns)), da.from_array(y, chunk_columns)
        )
        == expected
    )
    assert (
        compute_fingerprint(scipy.sparse.csr_array(X), y)
        == compute_fingerprint(np.asfortranarray(X), y)
        == expected
    )
    X.flat[cell] += 1e-9
    assert compute_fingerprint(X, y) != expected


def test_a_table_resumes_with_other_batches_and_partitions(client, working_directory, monkeypatch):
    (frame := make_customers()).to_parquet("table.parquet", row_group_size=70)
    options = {"test_size": 0.2, "threshold": "f1", "solver": "lbfgs", "tol": 1e-9}
    with interrupt_after_snapshots(18):
        train("table.parquet", "left", checkpoint="progress", partition="column", **options)
    changed = frame.assign(town=frame.town.where(frame.index != 333, "t9"))
    with pytest.raises(ValueError, match="other data"):
        train(changed, "left", checkpoint="progress", **options)
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 3000)
    model = train("table.parquet", "left", checkpoint="progress", partition="row", **options)
    assert_same_model(model, expected := train(frame, "left", **options))
    assert model.threshold_ == pytest.approx(expected.threshold_)


def make_released_table():
    rows = np.arange(200)
    frame = pd.DataFrame({"x": rows * 37 % 101 / 8, "kind": [f"k{row % 3}" for row in rows]})
    return frame.assign(y=np.where(rows * 53 % 17 < frame.x, "yes", "no"))


@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_checkpoints_of_format_1_resume(working_directory, caplog, kind):
    shutil.copy(FIXTURE_DIRECTORY / f"version-1-{kind}.checkpoint", "progress")
    frame, options = make_released_table(), {"solver": "lbfgs", "tol": 1e-9}

    def fit_model(**extra_options):
        if kind == "table":
            return train(frame, "y", **options, **extra_options)
        return LogisticRegressionCV(Cs=[0.1, 1], **options, **extra_options).fit(
            frame[["x"]], frame.y
        )

    assert_same_fit(fit_model(checkpoint="progress"), fit_model())
    assert "resuming after iteration" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_checkpoint_and_exits_cleanly(working_directory, number):
    make_customers().to_csv("table.csv", index=False)
    options = "--solver=gd", "--learning-rate=1e-6", "--max-iter=99999999", "--workers=0", "--quiet"
    command = [sys.executable, "-m", "dist_logreg", "train", "table.csv", "--label=left", *options]
    with subprocess.Popen(
        [*command, "--model=out", "--checkpoint=progress"], stderr=subprocess.PIPE, text=True
    ) as process:
        assert wait_until(Path("progress").exists)
        process.send_signal(number)
        stderr = process.communicate()[1]
    assert process.returncode == 128 + number
    assert stderr == "notice: To resume from the checkpoint progress, run the same job again\n"
    assert sorted(os.listdir()) == ["progress", "table.csv"]


class InterruptAtTaskEnd(FitCallback):
    def on_fit_task_end(self, estimator, context):
        raise KeyboardInterrupt


def test_a_finished_path_fit_is_saved_before_a_callback_can_raise(tmp_path):
    X, y = make_problem()
    options = {"Cs": 3, "cv": 2, "checkpoint": tmp_path / "progress"}
    with pytest.raises(KeyboardInterrupt):
        LogisticRegressionCV(**options).set_callbacks(InterruptAtTaskEnd()).fit(X, y)
    [snapshot] = Checkpoint(options["checkpoint"]).read_state().snapshots
    assert snapshot.termination
