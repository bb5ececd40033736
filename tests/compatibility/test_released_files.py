"""Model files, pickles and checkpoints that a release wrote; see fixtures.py."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load
from tests.compatibility import fixtures

DIRECTORY = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def assert_contains(actual, expected):
    """Compare JSON values. A later release may add keys, and round differently."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-11, abs=1e-14, nan_ok=True)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", fixtures.MODELS)
def test_model_file_loads_completely_and_survives_another_save(tmp_path, name):
    data, model = fixtures.get_training_path(DIRECTORY, name), load(DIRECTORY / f"{name}.model")
    model.save(tmp_path / "model")
    for loaded_model in model, load(tmp_path / "model"):
        assert_contains(fixtures.describe_model(loaded_model, data), EXPECTED[f"{name}.model"])


@pytest.mark.parametrize("name", fixtures.ESTIMATORS)
def test_pickle_loads_completely_and_can_be_fitted_again(name):
    frame = pd.read_csv(DIRECTORY / "table.csv").fillna(0)
    X, y = frame[fixtures.NUMBER_COLUMNS], frame[fixtures.ESTIMATORS[name][2]]
    model = pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())
    for loaded_model in model, pickle.loads(pickle.dumps(model)):
        assert_contains(fixtures.describe_model(loaded_model, X), EXPECTED[f"{name}.pickle"])
    probabilities = model.predict_proba(X)
    assert_allclose(model.to_sklearn().predict_proba(X), probabilities)
    assert_allclose(model.fit(X, y).predict_proba(X), probabilities, atol=1e-2)


@pytest.mark.parametrize("name", fixtures.CHECKPOINTS)
def test_checkpoint_resumes(tmp_path, caplog, name):
    path = Path(shutil.copy(DIRECTORY / f"{name}.checkpoint", tmp_path))
    with np.load(path) as archive:
        saved_history = archive["history_0"]
    model = fixtures.run_job(DIRECTORY, name, checkpoint=path)
    assert "resuming after iteration" in caplog.text
    assert_allclose(model.coef_, EXPECTED[f"{name}.checkpoint"]["coef_"], atol=1e-7)
    assert not path.exists()
    if not name.endswith("search"):
        assert model.history_.seconds[: len(saved_history)].tolist() == [*saved_history["seconds"]]
