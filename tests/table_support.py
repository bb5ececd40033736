"""A generated table for tests, and the scikit-learn pipeline that is equivalent to `train`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def make_customers(row_count=400, seed=0, town_count=6):
    rng = np.random.default_rng(seed)
    town = rng.integers(town_count, size=row_count)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "income": np.round(rng.lognormal(7, 0.5, row_count), 2),
            "member": rng.integers(2, size=row_count),
            "plan": rng.choice(["basic", "café", "pro max"], row_count),
            "town": [f"t{index}" for index in town],
        }
    )
    logits = (frame.age - 50) / 20 - frame.member + (frame.plan == "basic") + np.sin(town)
    frame["left"] = np.where(rng.random(row_count) < expit(logits), "yes", "no")
    frame.loc[rng.random(row_count) < 0.1, "income"] = np.nan
    return frame


def fit_reference_pipeline(
    frame, scaler=StandardScaler, drop=None, fit_parameters=None, **parameters
):
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), scaler()), ["age", "income"]),
        (MissingIndicator(), ["income"]),
        ("passthrough", ["member"]),
        (OneHotEncoder(handle_unknown="ignore", drop=drop), ["plan", "town"]),
    )
    alpha = 1 / parameters.pop("C", 1.0)
    model = LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-13, **parameters)
    weights = {
        f"logisticregression__{name}": value for name, value in (fit_parameters or {}).items()
    }
    return make_pipeline(encoder, model).fit(frame, frame.left, **weights)


def write_sources(frame, directory):
    """Return the table as a CSV file, a Parquet file, a pandas frame and a Dask frame."""
    frame.to_csv(directory / "table.csv", index=False)
    frame.to_parquet(directory / "table.parquet", index=False, row_group_size=len(frame) // 3 + 1)
    return [directory / "table.csv", directory / "table.parquet", frame, dd.from_pandas(frame, 3)]


def get_coefficients(model):
    return dict(
        zip(["Intercept", *model.terms_], [*model.intercept_, *model.coef_[0]], strict=True)
    )


def assert_same_model(model, expected_model, tolerance=1e-7):
    actual, expected = get_coefficients(model), get_coefficients(expected_model)
    assert sorted(actual) == sorted(expected)
    np.testing.assert_allclose(
        [actual[term] for term in expected], list(expected.values()), atol=tolerance
    )
    assert model.classes_.tolist() == expected_model.classes_.tolist()
