"""The estimate of `train`'s memory follows what each column and term adds to a row."""

import numpy as np
import pandas as pd
import pytest

from dist_logreg.tabular.memory_estimate import estimate_training_memory
from dist_logreg.tabular.training import TrainingJob

ROW_COUNT = 2000

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("extension", ["csv", "parquet", "feather"])
def test_estimate_counts_distinct_text_and_terms(extension):
    def estimate_row_bytes(values, **options):
        frame = pd.DataFrame({"y": np.arange(ROW_COUNT) % 2, "x": values})
        getattr(frame, f"to_{extension}")(f"a.{extension}")
        data = TrainingJob(f"a.{extension}", label="y", **options).data
        arguments = data.source, data.initial_roles, 0, data.has_auto_features
        return estimate_training_memory(*arguments) / ROW_COUNT

    numbers = np.random.default_rng(0).random(ROW_COUNT)
    ids = [f"id{index:048}" for index in range(ROW_COUNT)]
    documents = [f"{'word ' * 9}{index}" for index in range(ROW_COUNT)]
    baseline = estimate_row_bytes(numbers)
    assert estimate_row_bytes(numbers.round(1)) == pytest.approx(baseline, abs=1)
    assert estimate_row_bytes(ids[:2] * (ROW_COUNT // 2)) < baseline + 1
    assert estimate_row_bytes(ids) > baseline + 2 * 50
    assert estimate_row_bytes(documents) > estimate_row_bytes(documents, categorical="x") + 12 * 19
    for options in {"formula": "y ~ bs(x, df=40)"}, {"features": "auto"}:
        assert estimate_row_bytes(numbers, **options) > baseline + 8 * 39
