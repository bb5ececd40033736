import re
import subprocess
import sys

import pandas as pd
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dist_logreg import train
from tests.support import ROOT, get_public_data_path


def run_script(script, *arguments):
    return subprocess.check_output(
        [sys.executable, ROOT / "scripts" / script, *arguments], encoding="utf-8"
    )


def test_heart_disease_gives_the_reference_accuracy():
    assert (
        run_script("heart_disease.py", get_public_data_path("heart/heart_disease_zh.csv")).count(
            "0.8182 (252 of 308)"
        )
        == 2
    )


@pytest.mark.parametrize("partition", ["row", "column"])
def test_heart_probabilities_match_a_pipeline(client, partition):
    table = pd.read_csv(get_public_data_path("heart/heart_disease_zh.csv"))
    training, test = train_test_split(table, test_size=0.3, random_state=42)
    categorical, binary, numeric = [2, 6, 10, 12], [1, 5, 8], [0, 3, 4, 7, 9, 11]
    encoder = make_column_transformer(
        (OneHotEncoder(), categorical), ("passthrough", binary), (StandardScaler(), numeric)
    )
    reference = make_pipeline(encoder, LogisticRegression(solver="newton-cholesky", tol=1e-12))
    reference.fit(training, training.iloc[:, -1])
    model = train(training, -1, categorical=categorical, tol=1e-10, partition=partition)
    assert_allclose(model.predict_proba(test), reference.predict_proba(test), atol=1e-6)


def test_digits_reports_accuracy_and_draws_a_sample(working_directory):
    accuracies = re.findall(r"(softmax|one-vs-rest): test accuracy (\S+)", run_script("digits.py"))
    assert [name for name, accuracy in accuracies if float(accuracy) > 0.95] == [
        "softmax",
        "one-vs-rest",
    ]
    assert imread("digits.png").std() > 0.1
