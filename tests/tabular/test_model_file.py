"""Saving and loading model files, including fixtures of format version 1."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load, train
from tests.support import assert_same_fit, fit_reference
from tests.table_support import assert_same_model, make_customers

FIXTURE_DIRECTORY = Path(__file__).parent
# The training data of the fixtures, which must never be rewritten.
X, Y = np.array([[1, 0], [2, 1], [0, 1], [1, 3], [3, 0], [2, 2.0]]), [3, 3, 7, 7, 20, 20]
TABLE = pd.DataFrame(
    {
        "size": [1, 2, None, 4, 5, 6, 7, 8],
        "day": [f"{day}/01/2024" for day in (3, 30, 9, 14, 2, 21, 8, 5)],
        "颜色": ["红", "红", "蓝", "蓝", "", "", "绿", "红"],
        "site": list("abcdabcd"),
        "key": list("stuvwxyz"),
        "base": np.arange(8) / 10,
        "left": ["yes", "no", "no", "yes", "no", "yes", "no", "no"],
    }
)
OPTIONS = {
    "offset": "base",
    "positive": "no",
    "min_count": 2,
    "hash_buckets": 3,
    "reference": {"颜色": "蓝"},
    "threshold": 0.6,
    "tol": 1e-10,
}


def test_version_1_libsvm_model_loads_completely():
    model, reference = (
        load(FIXTURE_DIRECTORY / "version-1-libsvm.model"),
        fit_reference(X, Y, C=2, multi_class="ovr"),
    )
    assert_same_fit(model, reference)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-8)
    assert model.classes_.tolist() == [3, 7, 20]
    assert (model.C_, model.settings_["tol"], model.converged_) == (2, 1e-10, True)
    assert model.history_["iteration"].tolist() == [*range(1, model.n_iter_[0] + 1)]


def test_version_1_table_model_loads_completely():
    model, retrained = (
        load(FIXTURE_DIRECTORY / "version-1-table.model"),
        train(TABLE, "left", **OPTIONS),
    )
    assert_same_model(model, retrained, 1e-5)
    assert_allclose(model.predict_proba(TABLE), retrained.predict_proba(TABLE), atol=1e-8)
    assert model.threshold_ == 0.6
    assert model.columns().equals(retrained.columns())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("errors", {"C": np.inf, "standard_errors": "robust"}),
        ("search", {"cv": 2, "C": [0.1, 1], "threshold": "f1"}),
    ],
)
def test_version_1_optional_members_load(name, options):
    row_indices = np.arange(60)
    frame = pd.DataFrame(
        {"x": np.sin(row_indices), "left": np.sin(row_indices) + np.cos(7 * row_indices) > 0}
    )
    model, retrained = (
        load(FIXTURE_DIRECTORY / f"version-1-{name}.model"),
        train(frame, "left", tol=1e-10, **options),
    )
    expected = retrained.summary().drop(columns=["column", "importance"])  # these files lack them
    pd.testing.assert_frame_equal(model.summary(), expected, atol=1e-7)
    assert (model.aic_, model.threshold_) == pytest.approx((retrained.aic_, retrained.threshold_))
    if model.scores_ is not None:
        pd.testing.assert_frame_equal(model.leading_path(), retrained.leading_path(), atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"C": np.inf},
        {"hash_buckets": np.int64(4)},
        {"cv": 3, "C": [1, np.inf], "test_size": 0.2},
        {"class_weight": {"no": np.float32(2)}, "partition": (2, 1)},
    ],
)
def test_round_trip_preserves_all_attributes(tmp_path, options):
    model = train(frame := make_customers(), "left", **options)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert np.array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    assert loaded.history_.equals(model.history_)
    for name in vars(model).keys() - {"state", "history_", "test_evaluation_"}:
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name))


def test_corrupted_file_is_rejected_or_loads_unchanged(tmp_path):
    content, path, rejected_count = (
        (FIXTURE_DIRECTORY / "version-1-table.model").read_bytes(),
        tmp_path / "model",
        0,
    )
    expected = load(FIXTURE_DIRECTORY / "version-1-table.model").summary()
    for index in range(0, len(content), 11):
        for corrupted in (
            content[:index],
            content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :],
        ):
            path.write_bytes(corrupted)
            try:
                assert load(path).summary().equals(expected)
            except ValueError as error:
                rejected_count += "is not a dist-logreg model, or is damaged" in str(error)
    assert rejected_count > 1.8 * len(content) / 11


def test_newer_or_foreign_file_is_rejected(tmp_path):
    header = json.dumps({"format": "dist-logreg model", "version": 99}).encode()
    np.savez(tmp_path / "newer.npz", header=np.frombuffer(header, np.uint8))
    with pytest.raises(ValueError, match="version 99: upgrade"):
        load(tmp_path / "newer.npz")
    np.savez(tmp_path / "pickled.npz", header=np.array([print], object))
    with pytest.raises(ValueError, match="not a dist-logreg model"):
        load(tmp_path / "pickled.npz")


def read_members(path):
    """Return the JSON header and the arrays of a model file."""
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("header").tobytes()), arrays


@pytest.mark.parametrize(
    "path",
    [
        *sorted(FIXTURE_DIRECTORY.glob("*.model")),
        *sorted(FIXTURE_DIRECTORY.parent.glob("compatibility/*/*.model")),
    ],
    ids=lambda path: path.stem,
)
def test_saving_a_loaded_fixture_reproduces_its_members(tmp_path, path):
    load(path).save(tmp_path / "model")
    header, arrays = read_members(tmp_path / "model")
    expected_header, expected_arrays = read_members(path)
    for fields in expected_header["schema"].get("features", []):
        if fields.get("is_date") and "century_start" not in fields:  # saving upgrades to version 2
            fields |= {"century_start": 1969, "has_two_digit_years": False, "is_month": False}
            expected_header["version"] = 2
    assert header == expected_header
    np.testing.assert_equal(arrays, expected_arrays)


def write_edited_model(source, destination, member, value):
    """Copy a model file, replacing an array or the header entry at a dotted path."""
    header, arrays = read_members(source)
    if member in arrays:
        arrays[member] = value(arrays[member])
    else:
        *parents, key = (int(name) if name.isdigit() else name for name in member.split("."))
        reduce(getitem, parents, header)[key] = value
    np.savez(destination, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.mark.parametrize(
    ("name", "member", "value"),
    [
        *(("table", "threshold", value) for value in (70, 0, 1, None, np.nan, "0.5", True)),
        ("libsvm", "threshold", 0.5),
        *(("table", "classes", value) for value in (["a", "a"], ["a", 1], ["a"], "ab", [0.5, 1.5])),
        ("table", "version", 0),
        ("table", "one_vs_rest", "no"),
        ("table", "coef", lambda coef: coef * np.nan),
        ("table", "coef", lambda coef: coef.astype(str)),
        ("table", "coef", lambda coef: coef[:, 1:]),
        ("table", "intercept", lambda intercept: intercept + np.inf),
        ("table", "history", lambda history: history["objective"]),
        ("table", "level_ends", lambda ends: np.append(ends, ends[-1])),
        ("table", "schema.kind", "tree"),
        ("table", "schema.missing", "ignore"),
        ("table", "schema.decimal", ";"),
        ("table", "schema.offset", ["base", "site"]),
        ("table", "schema.label", "size"),
        ("table", "schema.features.0.scale", 0),
        ("table", "schema.features.0.mean", np.nan),
        ("table", "schema.features.0.centre", None),
        ("table", "schema.features.1.date_order", "ymd"),
        ("table", "schema.features.1.century_start", 1950.5),
        ("table", "schema.features.2.reference", "红"),
        ("table", "schema.features.2.levels", -1),
        ("table", "schema.features.3.buckets", -3),
        ("table", "schema.features.0.kind", "spline"),
        ("table", "schema.features.0.unknown_field", 1),
        ("table", "schema.features.2.buckets", 4),
        ("errors", "schema.features", []),
        ("table", "schema.unknown_field", 1),
        ("table", "settings.fit_intercept", "no"),
        ("table", "fit.C", -1),
        ("table", "fit.converged", "no"),
        ("libsvm", "schema.first_index", 2),
        ("errors", "std_errors", lambda errors: -errors),
        ("errors", "inference.aic", "low"),
        ("search", "fit.search.scores", [0.5]),
        ("search", "fit.search.path.terms", [9]),
    ],
)
def test_invalid_member_is_named_in_the_error(tmp_path, name, member, value):
    write_edited_model(
        FIXTURE_DIRECTORY / f"version-1-{name}.model", tmp_path / "model.npz", member, value
    )
    with pytest.raises(ValueError, match=rf"is damaged: \S*{member.split('.')[-1]} must be"):
        load(tmp_path / "model.npz")


def test_version_1_keeps_its_century_and_address_parsing():
    model, frame = load(FIXTURE_DIRECTORY / "version-1-table.model"), TABLE[:2]
    text = frame.assign(day=["13/01/68", "13/01/69"], size="1.200.100.150")
    typed = frame.assign(day=pd.to_datetime(["2068-01-13", "1969-01-13"]), size=1_200_100_150)
    assert model.decision_function(text).tolist() == model.decision_function(typed).tolist()


@pytest.mark.parametrize(("dropped", "version"), [("day", 1), ("size", 2)])
def test_only_a_model_with_dates_needs_version_2(tmp_path, dropped, version):
    train(TABLE, "left", drop=dropped).save(tmp_path / "model")
    header, _ = read_members(tmp_path / "model")
    assert header["version"] == version
    assert ("century_start" in header["schema"]["features"][0]) == (version == 2)
