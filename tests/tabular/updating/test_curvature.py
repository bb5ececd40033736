"""The curvature that a model stores. The fixture is never rewritten."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_logreg import load, train
from dist_logreg.io.labels import get_output_count
from dist_logreg.tabular.encoding.schema import TableSchema
from dist_logreg.tabular.updating.curvature import Curvature, pool_moments, sum_curvatures
from tests.table_support import assert_same_model

FIXTURE = Path(__file__).parents[1] / "version-1-curvature.model"
FIXTURE_OPTIONS = {"l1_ratio": 0.5, "class_weight": "balanced", "tol": 1e-8}
INDICES = np.arange(120)
TABLE = pd.DataFrame(
    {
        "age": 20 + INDICES * 7 % 50,
        "plan": np.array(["basic", "café", "pro"])[INDICES % 3],
        "left": INDICES * 7 % 50 / 25 + np.cos(7 * INDICES) + (INDICES % 3 == 0) > 1.6,
    }
)


def expand_curvature(curvature):
    """Return the Hessian for (x, 1), whose index is term · K + output."""
    term_count = len(curvature.centers)
    return curvature.compute_block(np.zeros(term_count), np.arange(term_count))


def make_numbers(row_count, column_count, class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) + rng.normal(3, 1, (row_count, 1))
    y = np.argmax(X[:, :class_count] + rng.gumbel(size=(row_count, class_count)), axis=1)
    return X, pd.DataFrame(X).add_prefix("x").assign(y=y, weight=rng.exponential(size=row_count))


@pytest.mark.parametrize(("row_count", "tolerance"), [(500, 1e-5), (30_000, 0.03)])
@pytest.mark.parametrize(("class_count", "is_softmax"), [(2, False), (3, False), (3, True)])
def test_curvature_is_the_hessian(row_count, tolerance, class_count, is_softmax):
    X, frame = make_numbers(row_count, 4, class_count)
    multi_class = "multinomial" if is_softmax else "ovr"
    offsets = {
        f"offset{index}": np.cos(X[:, index]) for index in range(get_output_count(class_count))
    }
    frame = frame.assign(**offsets)
    model = train(
        frame, "y", weight="weight", offset=list(offsets), scale="none", multi_class=multi_class
    )
    logits = model.decision_function(frame).reshape(row_count, -1)
    h = model.predict_proba(frame) if is_softmax else 1 / (1 + np.exp(-logits))
    identity = np.eye(h.shape[1])
    hessians = h[:, :, None] * (identity - h[:, None] * (1 if is_softmax else identity))
    U = np.column_stack([X, np.ones(row_count)])
    expected = np.einsum("n,ni,nkl,nj->ikjl", frame.weight, U, hessians, U)
    expected = expected.reshape(5 * len(identity), -1)
    scales = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    actual = expand_curvature(model.state.curvature)
    np.testing.assert_allclose(actual / scales, expected / scales, atol=tolerance)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=3))
def test_sum_of_curvatures_is_the_sum_of_their_matrices(output_count, term_sets):
    rng, parts = np.random.default_rng(0), []
    for terms in term_sets:
        factor = rng.normal(size=(4, (len(terms) + 1) * output_count))
        diagonal_root, terms = rng.random((5, output_count)), np.array(list(terms), int)
        parts.append(
            Curvature.from_block(rng.normal(size=5), diagonal_root, terms, factor.T @ factor)
        )
    expected, (centers, _) = sum(map(expand_curvature, parts)), pool_moments(parts)
    total = sum_curvatures(parts, centers, np.arange(5))
    np.testing.assert_allclose(expand_curvature(total), expected, atol=1e-4)
    # Leaving terms out of the block keeps their second moments.
    reduced = sum_curvatures(parts, centers, np.array([3, 1]))
    np.testing.assert_allclose(
        reduced.compute_moments(centers), total.compute_moments(centers), atol=1e-4
    )


@pytest.mark.parametrize("formula", ["left ~ age + plan + tag", "left ~ age:tag + text(note)"])
def test_sparse_curvature_is_that_of_the_dense_terms(formula, monkeypatch):
    frame = TABLE.assign(tag=[f"t{index % 11}" for index in INDICES])
    frame["note"] = frame.plan + " " + frame.tag
    curvatures = []
    for is_dense in False, True:
        monkeypatch.setattr(TableSchema, "is_dense", is_dense)
        model = train(frame, formula=formula, tol=1e-8)
        curvatures.append(expand_curvature(model.state.curvature))
    np.testing.assert_allclose(*curvatures, atol=1e-4)


def test_level_of_one_row_is_uncorrelated_with_that_rows_values():
    frame = TABLE.assign(plan=TABLE.plan.where(INDICES != 7, "unique"))
    model = train(frame, "left")
    row = model.state.curvature.block[model.terms_.index("plan=unique")]
    assert np.count_nonzero(row) == 1


def test_rare_level_adds_four_bytes(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"ad": rng.integers(9000, size=20_000), "y": rng.integers(2, size=20_000)})
    model = train(frame, "y", categorical="ad")
    model.save(tmp_path / "with")
    type(model)(replace(model.state, curvature=None)).save(tmp_path / "without")
    added_size = (tmp_path / "with").stat().st_size - (tmp_path / "without").stat().st_size
    assert added_size < 4 * len(model.terms_) + 2500


def test_stored_curvature_gives_the_same_update():
    prior = train(TABLE[:80], "left", **FIXTURE_OPTIONS)
    model, expected = (train(TABLE[80:], prior=item, tol=1e-8) for item in (FIXTURE, prior))
    assert_same_model(model, expected, 1e-5)


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("curvature", []),
        ("curvature", {"has_gradient": 1, "class_totals": None}),
        ("curvature", {"has_gradient": True, "class_totals": [1]}),
        ("curvature", {"has_gradient": True, "class_totals": [1, -1]}),
        ("curvature_centred_terms", lambda terms: terms + 4),
        ("curvature_centres", lambda centers: centers * np.nan),
        ("curvature_diagonal", lambda diagonal: diagonal - 1),
        ("curvature_diagonal", lambda diagonal: diagonal[1:]),
        ("curvature_block_terms", lambda terms: terms * 0),
        ("curvature_block_terms", lambda terms: terms - 1),
        ("curvature_block", lambda block: block + np.inf),
        ("curvature_block", lambda block: block.astype(float) * 1e200),
        ("curvature_block", lambda block: -block),
        ("curvature_block", lambda block: block[1:]),
        ("curvature_pivots", lambda pivots: pivots[1:]),
        ("curvature_pivots", lambda pivots: pivots * 1.0),
        ("curvature_gradient", lambda gradient: gradient.T),
    ],
)
def test_damaged_curvature_is_refused(member, value, tmp_path):
    with np.load(FIXTURE) as archive:
        arrays = dict(archive)
    if member in arrays:
        arrays[member] = value(arrays[member])
    else:
        header = json.loads(arrays["header"].tobytes()) | {member: value}
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(tmp_path / "damaged.npz", **arrays)
    with pytest.raises(ValueError, match=f"is damaged: {member}"):
        load(tmp_path / "damaged.npz")
