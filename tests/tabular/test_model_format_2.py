"""Format 2 adds how dates are read. The fixture is never rewritten."""

from pathlib import Path

import numpy as np
import pandas as pd

from dist_logreg import load, train
from tests.table_support import assert_same_model

INDICES = np.arange(60)
TABLE = pd.DataFrame(
    {
        "born": [f"{13 + index % 15}/03/{30 + index:02}" for index in INDICES],
        "joined": [f"{2001 + index % 20}-{1 + index % 12:02}" for index in INDICES],
        "left": INDICES / 30 + np.cos(7 * INDICES) > 1,
    }
)


def test_saved_model_keeps_its_century():
    model = load(Path(__file__).parent / "version-2-dates.model")
    assert_same_model(model, train(TABLE, "left", tol=1e-10))
    four_digits = TABLE.assign(born=TABLE["born"].str.replace("/03/", "/03/19"))
    np.testing.assert_array_equal(model.predict_proba(TABLE), model.predict_proba(four_digits))
