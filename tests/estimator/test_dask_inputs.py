import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import LogisticRegression
from tests.support import (
    LAYOUTS,
    assert_same_fit,
    fit_reference,
    make_binary_data,
    make_problem,
    parametrize_backends,
    parametrize_layouts,
)

FEATURES = [*"abcd"]


def make_precise_estimator(partition="auto"):
    return LogisticRegression(partition=partition, tol=1e-10)


def make_frame():
    X, y = make_binary_data()
    return pd.DataFrame(X, columns=FEATURES).assign(label=np.where(y, "yes", "no"))


@parametrize_backends(
    {"partition": LAYOUTS, "storage": [np.asarray, scipy.sparse.csr_matrix, sparse.COO.from_numpy]}
)
def test_misaligned_chunks_are_realigned(backend, partition, storage):
    X, y = make_problem(class_count=3, density=0.5)
    weights = np.random.default_rng(0).random(len(y))
    lazy = da.from_array(X, ((150, 0, 50, 200), (5, 7))).map_blocks(storage)
    model = make_precise_estimator(partition).fit(
        lazy, da.from_array(y, 70), da.from_array(weights, 333)
    )
    expected = fit_reference(X, y, weights)
    assert_same_fit(model, expected)
    assert_allclose(model.predict_proba(lazy).compute(), expected.predict_proba(X), atol=1e-6)
    assert model.score(lazy, da.from_array(y, 90), weights) == pytest.approx(
        expected.score(X, y, weights)
    )


@pytest.mark.parametrize("partition", LAYOUTS)
def test_unknown_sizes_and_empty_partitions(backend, partition):
    X, y = make_binary_data()
    mask = (np.arange(1000) // 250 != 1) & (X[:, 3] < 1)
    lazy_X = da.from_array(X, (250, 4))[da.from_array(mask, 250)]
    lazy_y = da.from_array(y, 400)[da.from_array(mask, 400)]
    model, expected = (
        make_precise_estimator(partition).fit(lazy_X, lazy_y),
        fit_reference(X[mask], y[mask]),
    )
    assert_same_fit(model, expected)
    predicted = model.predict(lazy_X)
    assert predicted.blocks[1].compute().shape == (0,)
    assert_array_equal(predicted.compute(), expected.predict(X[mask]))
    with pytest.raises(ValueError, match=f"X has {mask.sum()} rows, and y has 1000"):
        model.fit(lazy_X, da.from_array(y, 400))


def test_memory_and_dask_inputs_mix(backend):
    X, y = make_problem(class_count=3)
    offset = np.random.default_rng(0).standard_normal((len(y), 3))
    expected = make_precise_estimator().fit(X, y, offset=offset)
    lazy_X, lazy_offset = da.from_array(X, (90, 12)), da.from_array(offset, (70, 2))
    assert_same_fit(make_precise_estimator().fit(lazy_X, y, offset=lazy_offset), expected)
    assert_same_fit(make_precise_estimator().fit(X, da.from_array(y, 50), offset=offset), expected)
    for method in "predict", "predict_log_proba", "decision_function":
        predict = getattr(expected, method)
        assert_allclose(predict(lazy_X, offset=lazy_offset).compute(), predict(X, offset=offset))
    assert expected.score(lazy_X, y, offset=offset) == expected.score(X, y, offset=offset)


@parametrize_layouts("row")
def test_rows_from_one_parquet_frame_stay_paired(backend, partition, tmp_path):
    table = make_frame()
    dd.from_pandas(table, npartitions=12).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    model = make_precise_estimator(partition).fit(frame[FEATURES], frame["label"])
    expected = fit_reference(table[FEATURES], table["label"])
    assert_same_fit(model, expected)
    assert model.feature_names_in_.tolist() == FEATURES
    assert_array_equal(model.predict(frame[FEATURES]).compute(), expected.predict(table[FEATURES]))
    assert model.score(frame[FEATURES], frame["label"]) == expected.score(
        table[FEATURES], table["label"]
    )
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame[FEATURES[::-1]])


def test_rows_stay_paired_after_a_shuffle(client):
    table = make_frame().assign(key=np.arange(1000) % 7)
    frame = dd.from_pandas(table, npartitions=12).shuffle("key")
    model = make_precise_estimator().fit(frame[FEATURES], frame["label"])
    assert_same_fit(model, fit_reference(table[FEATURES], table["label"]))


def load_partition(index, directory):
    (directory / f"{index}-{uuid.uuid4().hex}").touch()
    return make_frame().iloc[250 * index : 250 * (index + 1)]


@parametrize_backends({"partition": LAYOUTS, "kind": ["from_map", "from_delayed", "array"]})
def test_each_partition_is_loaded_once(backend, partition, kind, tmp_path):
    table = make_frame()
    partitions = [dask.delayed(load_partition)(index, tmp_path) for index in range(4)]
    if kind == "array":
        chunks = [
            frame_partition.replace({"yes": 1, "no": 0}).to_numpy(float)
            for frame_partition in partitions
        ]
        array = da.concatenate([da.from_delayed(chunk, (250, 5), float) for chunk in chunks])
        X, y = array[:, :4], array[:, 4]
    else:
        frame = dd.from_delayed(partitions, meta=table[:0])
        if kind == "from_map":
            frame = dd.from_map(load_partition, range(4), args=[tmp_path], meta=table[:0])
        X, y = frame[FEATURES], frame["label"]
    assert_same_fit(make_precise_estimator(partition).fit(X, y), fit_reference(*make_binary_data()))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == [*"0123"]


def test_errors_in_dask_frames_name_the_column(client):
    table = make_frame().astype({"c": "Float64"})
    table.loc[700, "c"] = pd.NA
    frame = dd.from_pandas(table, npartitions=4)
    with pytest.raises(ValueError, match="NaN or infinity, in column 'c'"):
        make_precise_estimator().fit(frame[FEATURES], frame["label"])
    with pytest.raises(ValueError, match="column 'label'"):
        make_precise_estimator().fit(frame[["a", "label"]], frame["label"])
