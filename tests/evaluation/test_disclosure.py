"""A saved covariance does not disclose the rows of a rare level."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dist_logreg import load, train


def make_patients(rare_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(50, 10, 400), "site": rng.choice(["a", "b"], 400)})
    frame.loc[: rare_count - 1, "site"] = "rare"
    return frame.assign(y=np.arange(400) % 2, frequency=5)


def recover_rare_age(model):
    """The information's row for a level is the weighted sum of that level's rows."""
    covariance, schema = model.state.inference.covariance, model.state.predictor.schema
    row = np.linalg.inv(covariance.matrix)[index := model.terms_.index("site=rare")]
    centers, scales = schema.get_scaling()
    return (row[0] / row[index] + covariance.shift[0]) * scales[0] + centers[0]


@pytest.mark.parametrize("partition", ["row", "column"])
def test_file_withholds_the_covariances_of_a_level_with_one_row(tmp_path, partition):
    frame = make_patients(1)
    model = train(
        frame, "y", drop="frequency", alpha=0, firth=True, standard_errors=True, partition=partition
    )
    assert recover_rare_age(model) == pytest.approx(frame.age[0])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert abs(recover_rare_age(loaded) - frame.age[0]) > 0.5
    expected = model.cov_params()
    is_other = expected.index != "site=rare"
    expected.loc["site=rare", is_other] = expected.loc[is_other, "site=rare"] = np.nan
    assert_allclose(loaded.cov_params(), expected)
    assert_allclose(loaded.wald_tests().statistic, [model.wald_tests().statistic[0], np.nan])
    # Only the change from a to b does not involve the rare level.
    errors = model.marginal_effects(frame).std_error * [np.nan, 1, np.nan]
    assert_allclose(loaded.marginal_effects(frame).std_error, errors)


@pytest.mark.parametrize(
    ("rare_count", "options"), [(3, {"drop": "frequency"}), (2, {"weight": "frequency"})]
)
def test_level_with_three_observations_is_saved_whole(tmp_path, rare_count, options):
    model = train(make_patients(rare_count), "y", alpha=0, standard_errors=True, **options)
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").cov_params(), model.cov_params(), equal_nan=False)
