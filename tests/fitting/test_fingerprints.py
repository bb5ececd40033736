"""Values that are equal as float64, or in their CRC-32, must not share a checkpoint."""

import json
import zlib
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from dist_logreg import LogisticRegression, train
from dist_logreg.distributed.chunked_array import load_chunked_arrays
from dist_logreg.distributed.threads import ThreadBackend
from dist_logreg.fitting.recovery import fingerprints
from tests.fitting.test_checkpoints import interrupt_after_snapshots
from tests.support import assert_same_fit, make_problem

CRC_COLLISION = "plumless", "buckeroo"


def compute_fingerprint(**inputs):
    backend = ThreadBackend(1)
    return fingerprints.fingerprint_arrays(backend, load_chunked_arrays(backend, inputs))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([2**53, 2**53 + 1]),
        np.array([2**63 - 2, 2**63 - 1]),
        np.array([-(2**63), -(2**63) + 1]),
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
        np.array(CRC_COLLISION),
        np.array(CRC_COLLISION, object),
    ],
)
def test_swapped_labels_are_rejected_and_the_original_resumes(working_directory, caplog, classes):
    X, codes = make_problem()
    model = LogisticRegression(checkpoint="progress", tol=1e-10)
    with interrupt_after_snapshots(1):
        model.fit(X, classes[codes])
    with pytest.raises(ValueError, match="made from other data"):
        model.fit(X, classes[1 - codes])
    model.fit(X, da.from_array(classes[codes], chunks=70))
    assert "resuming after iteration" in caplog.text
    assert_same_fit(model, LogisticRegression(tol=1e-10).fit(X, classes[codes]))


def test_stored_fingerprint_of_exact_labels_does_not_match_labels_that_round_to_them():
    stored = json.loads(json.dumps(compute_fingerprint(y=np.array([0, 2**53]))))
    assert stored == compute_fingerprint(y=np.array([0.0, 2.0**53]))
    assert stored != compute_fingerprint(y=np.array([0, 2**53 + 1]))


def test_text_label_differs_from_the_number_that_is_its_crc():
    number = zlib.crc32(b"yes")
    assert compute_fingerprint(y=np.array(["yes"])) != compute_fingerprint(y=np.array([number]))


def test_released_digest_of_large_labels_still_matches():
    released_digest = "8b0d22134ddbd30638d55c1ede3167e0e3a5dc1736b02a1246ab6e50b8bd2c42"
    assert released_digest == compute_fingerprint(y=np.array([0, 2**53 + 1]))


@pytest.mark.parametrize("dtype", [str, object, "M8[D]"])
def test_clusters_are_not_restricted_like_labels(dtype):
    clusters = np.arange(10_001).astype(dtype)
    fingerprint = compute_fingerprint(clusters=clusters)
    assert fingerprint == compute_fingerprint(clusters=da.from_array(clusters, chunks=4000))
    assert fingerprint != compute_fingerprint(clusters=clusters[::-1])


def test_weights_in_an_object_array_are_numbers():
    weights = np.array([0.5, 2.0])
    expected = compute_fingerprint(sample_weight=weights)
    assert compute_fingerprint(sample_weight=weights.astype(object)) == expected


@pytest.mark.parametrize("change", ["columns", "labels"])
def test_changed_table_is_rejected(working_directory, change):
    X, codes = make_problem()
    frame = pd.DataFrame(X[:, :2], columns=CRC_COLLISION).assign(y=2**53 + codes.astype(np.int64))
    with interrupt_after_snapshots(1):
        train(frame, "y", checkpoint="progress")
    if change == "columns":
        frame[list(CRC_COLLISION)] = X[:, [1, 0]]
    else:
        frame["y"] = 2**53 + 1 - codes.astype(np.int64)
    with pytest.raises(ValueError, match="made from other data"):
        train(frame, "y", checkpoint="progress")
    assert Path("progress").exists()
