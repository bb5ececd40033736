"""Batches are bounded by rows × classes, and slicing them changes no result."""

import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

from dist_logreg import train
from dist_logreg.io.frames import FrameSplit
from dist_logreg.tabular import output, predictor, scoring

CLASS_COUNT, ROW_COUNT, MAX_ROWS = 20, 400, 100
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)), columns=["a", "b"])
FRAME["y"] = np.arange(ROW_COUNT) % CLASS_COUNT


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """For each kind of input, a model and its data."""
    directory = tmp_path_factory.mktemp("inputs")
    FRAME.to_csv(directory / "csv", index=False)
    FRAME.to_parquet(directory / "parquet")
    dump_svmlight_file(FRAME[["a", "b"]], FRAME.y, str(directory / "libsvm"))
    model = train(FRAME, "y")
    return {
        "csv": (model, directory / "csv"),
        "parquet": (model, directory / "parquet"),
        "libsvm": (train(directory / "libsvm"), directory / "libsvm"),
        "pandas": (model, FRAME),
        "dask": (model, dd.from_pandas(FRAME, npartitions=1)),
    }


def limit_batches(monkeypatch):
    """Return a list that receives the row count of each batch scored in this process."""
    row_counts, compute_logits = [], predictor.TablePredictor.compute_logits

    def record_batch(self, parsed, warning_counts):
        row_counts.append(len(parsed))
        return compute_logits(self, parsed, warning_counts)

    monkeypatch.setattr(predictor, "MAX_BATCH_PROBABILITIES", MAX_ROWS * CLASS_COUNT)
    monkeypatch.setattr(predictor.TablePredictor, "compute_logits", record_batch)
    return row_counts


@pytest.mark.parametrize("kind", ["csv", "parquet", "libsvm", "pandas", "dask"])
def test_every_method_scores_bounded_batches(inputs, kind, monkeypatch, tmp_path):
    model, data = inputs[kind]
    expected, expected_metrics = np.asarray(model.predict_proba(data)), model.evaluate(data)
    row_counts = limit_batches(monkeypatch)
    assert_allclose(np.asarray(model.predict_proba(data)), expected)
    assert model.write_predictions(data, tmp_path / "out.csv") == ROW_COUNT
    assert_allclose(pd.read_csv(tmp_path / "out.csv").iloc[:, 1:], expected)
    assert model.evaluate(data).get_metrics() == pytest.approx(expected_metrics.get_metrics())
    assert row_counts == [MAX_ROWS] * (3 * ROW_COUNT // MAX_ROWS)


@pytest.mark.usefixtures("backend", "working_directory")
def test_each_task_returns_bounded_rows_in_order(inputs, monkeypatch):
    model, data = inputs["parquet"]
    limit_batches(monkeypatch)
    model.write_predictions(data, "out/", id="a")
    tables = [pd.read_csv(path) for path in sorted(Path("out").iterdir())]
    assert [len(table) for table in tables] == [MAX_ROWS] * (ROW_COUNT // MAX_ROWS)
    assert_allclose(pd.concat(tables).a, FRAME.a)


def test_evaluation_does_not_hold_the_scores_of_a_whole_task(inputs, monkeypatch):
    model, data = inputs["csv"]
    expected, row_counts = model.evaluate(data), limit_batches(monkeypatch)
    monkeypatch.setattr(scoring, "_GROUP_BYTES", 1)
    monkeypatch.delattr("dist_logreg.tabular.evaluation._reduce_cached")
    evaluation = model.evaluate(data)
    assert row_counts == [MAX_ROWS] * (2 * ROW_COUNT // MAX_ROWS)
    assert evaluation.get_metrics() == pytest.approx(expected.get_metrics())
    assert_array_equal(evaluation.confusion_matrix, expected.confusion_matrix)


def test_parquet_row_groups_span_batches(inputs, monkeypatch, tmp_path):
    model, data = inputs["csv"]
    limit_batches(monkeypatch)
    monkeypatch.setattr(output, "_ROW_GROUP_BYTES", 2 * MAX_ROWS * CLASS_COUNT * 8)
    model.write_predictions(data, path := tmp_path / "out.parquet")
    assert pq.read_metadata(path).num_row_groups == ROW_COUNT // (2 * MAX_ROWS)
    assert_allclose(pd.read_parquet(path).iloc[:, 1:], model.predict_proba(data))


def test_error_in_a_later_slice_names_its_line(inputs, monkeypatch, tmp_path):
    FRAME.assign(a=FRAME.a.astype(str).mask(FRAME.index == 333, "x")).to_csv(tmp_path / "in.csv")
    limit_batches(monkeypatch)
    with pytest.raises(ValueError, match="line 335, column 'a'"):
        inputs["csv"][0].write_predictions(tmp_path / "in.csv", tmp_path / "out.csv")


def test_a_pickled_slice_contains_only_its_own_rows():
    split = FrameSplit(FRAME, "row", ".", list(FRAME))
    [batch], first_slice = split.read_batches(), next(predictor.read_slices([split], 10))
    assert len(pickle.dumps(first_slice.table)) < len(pickle.dumps(batch.table)) / 4


def test_narrow_files_are_read_in_smaller_splits(inputs, monkeypatch, tmp_path):
    model, data = inputs["csv"]
    for name in "_MIN_SPLIT_BYTES", "_STREAMED_BYTES_PER_COLUMN":
        monkeypatch.setattr(f"dist_logreg.tabular.file_source.{name}", 1000)
    assert model.write_predictions(data, f"{tmp_path}/") == ROW_COUNT
    assert len(list(tmp_path.iterdir())) >= data.stat().st_size / (1000 * FRAME.shape[1])
