"""Write the files that a release stores for users, with the results that they must reproduce.

    PYTHONPATH=<checkout of the release> python tests/compatibility/fixtures.py <version>

Only the public interface is used, so that any release can run this. A directory that has been
committed is never written again.
"""

import io
import json
import pickle
import sys
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import dump_svmlight_file

from dist_logreg import LogisticRegression, LogisticRegressionCV, load, train

ROW_COUNT, PREDICTED_ROW_COUNT = 150, 6
NUMBER_COLUMNS = ["age", "visits"]
# The options of `train`, which reads table.csv, or features.libsvm if there is no label.
MODELS = {
    "table": {"label": "left", "test_size": 0.2, "min_count": 5, "weight": "visits"},
    "libsvm": {"l1_ratio": 0.5},
    "softmax": {"label": "plan", "drop": "town", "scale": "minmax"},
    "hashed": {"label": "left", "hash_buckets": 8, "positive": "no"},
    "errors": {"label": "left", "drop": "town", "C": np.inf, "standard_errors": True},
    "search": {"label": "left", "cv": 3, "C": 3 * 0.1 ** np.arange(3), "threshold": "f1"},
}
# The estimator, its parameters and the label column.
ESTIMATORS = {
    "binary": (LogisticRegression, {"C": 0.5, "l1_ratio": 0.5}, "left"),
    "one-vs-rest": (LogisticRegression, {"multi_class": "ovr"}, "plan"),
    "errors": (LogisticRegression, {"C": np.inf, "standard_errors": "robust"}, "plan"),
    "search": (LogisticRegressionCV, {"Cs": 3, "cv": 3, "l1_ratios": [0, 1]}, "left"),
}
# The number of progress lines after which each job is interrupted.
CHECKPOINTS = {"estimator": 5, "estimator-search": 3, "table": 14, "table-search": 12}
ATTRIBUTES = [
    "classes_", "coef_", "intercept_", "terms_", "feature_names_in_", "n_features_in_", "n_iter_",
    "converged_", "solver_", "partition_", "partition_reason_", "history_", "setup_rounds_",
    "setup_bytes_", "threshold_", "threshold_choice_", "rows_", "test_scores_", "settings_",
    "C_", "l1_ratio_", "Cs_", "l1_ratios_", "scores_", "coefs_paths_", "deviance_",
    "null_deviance_", "aic_", "robust_errors_",
]  # fmt: skip


def get_training_path(directory, name):
    return directory / ("table.csv" if "label" in MODELS[name] else "features.libsvm")


def run_job(directory, name, **options):
    """Run the job that the checkpoint `name` belongs to."""
    options |= {"solver": "lbfgs", "tol": 1e-9}
    if name.startswith("table"):
        search_options = {"cv": 3, "C": [0.1, 1, 10]} if name.endswith("search") else {}
        return train(directory / "table.csv", "left", **options, **search_options)
    frame = pd.read_csv(directory / "table.csv").fillna(0)
    is_search = name.endswith("search")
    model = LogisticRegressionCV(Cs=4, **options) if is_search else LogisticRegression(**options)
    return model.fit(frame[NUMBER_COLUMNS], frame.plan)


def describe_model(model, data):
    """Return the fitted attributes, tables and predictions of `model`, as JSON values."""
    values = {name: getattr(model, name) for name in ATTRIBUTES if hasattr(model, name)}
    for method in "predict", "predict_proba", "decision_function":
        values[method] = getattr(model, method)(data)[:PREDICTED_ROW_COUNT]
    values["summary"] = model.summary()
    values["largest_coefficients"] = model.largest_coefficients(3)
    if values.get("scores_") is not None:
        values["leading_path"] = model.leading_path()
    return json.loads(json.dumps(values, default=convert_to_json))


def convert_to_json(value):
    return value.to_dict("split") if isinstance(value, pd.DataFrame) else value.tolist()


class InterruptingStream(io.StringIO):
    """Raises `KeyboardInterrupt` after `line_count` lines, each slow enough for a snapshot."""

    def __init__(self, line_count):
        super().__init__()
        self.line_count = line_count

    def write(self, text):
        if "\n" in text:
            time.sleep(0.3)
            self.line_count -= 1
            if not self.line_count:
                raise KeyboardInterrupt
        return len(text)


def write_data(directory):
    rng = np.random.default_rng(0)
    age, visits = rng.normal(40, 12, ROW_COUNT).round(1), rng.integers(1, 6, ROW_COUNT)
    plan = (np.outer(age - 40, [-0.05, 0, 0.05]) + rng.gumbel(size=(ROW_COUNT, 3))).argmax(axis=1)
    has_left = 0.05 * (age - 40) - 0.4 * (visits - 3) + rng.logistic(size=ROW_COUNT) > 0
    columns = {
        "age": np.where(np.arange(ROW_COUNT) % 9 == 2, np.nan, age),
        "visits": visits,
        "joined": np.datetime64("2020-01-01") + rng.integers(0, 900, ROW_COUNT),
        "town": [f"镇{code}" for code in np.minimum(rng.geometric(0.25, ROW_COUNT), 12)],
        "plan": np.array(["basic", "café", "pro"])[plan],
        "left": np.where(has_left, "yes", "no"),
    }
    pd.DataFrame(columns).to_csv(directory / "table.csv", index=False)
    features = np.column_stack([age.round(), visits - 1, plan == 1])
    dump_svmlight_file(features, 2 * has_left - 1, str(directory / "features.libsvm"))


def write_fixtures(directory):
    directory.mkdir()
    write_data(directory)
    expected = {}
    for name, options in MODELS.items():
        data, path = get_training_path(directory, name), directory / f"{name}.model"
        train(data, **options).save(path)
        expected[path.name] = describe_model(load(path), data)
    frame = pd.read_csv(directory / "table.csv").fillna(0)
    for name, (estimator_class, parameters, label) in ESTIMATORS.items():
        model = estimator_class(**parameters).fit(frame[NUMBER_COLUMNS], frame[label])
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        expected[f"{name}.pickle"] = describe_model(model, frame[NUMBER_COLUMNS])
    for name, line_count in CHECKPOINTS.items():
        with suppress(KeyboardInterrupt), redirect_stderr(InterruptingStream(line_count)):
            run_job(directory, name, checkpoint=directory / f"{name}.checkpoint", verbose=2)
        expected[f"{name}.checkpoint"] = {"coef_": run_job(directory, name).coef_.tolist()}
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(__file__).parent / sys.argv[1])
