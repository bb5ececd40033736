"""Under separation, exactly the coefficients that the data identifies get a standard error."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.linalg import null_space
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

from dist_logreg import LogisticRegression, train


def make_separated_problem(seed):
    rng = np.random.default_rng(seed)
    row_count, class_count = rng.choice([40, 200, 1000]), rng.choice([2, 2, 3])
    numeric_column, levels = rng.standard_normal(row_count), rng.integers(4, size=row_count)
    logits = np.outer(numeric_column, np.arange(class_count)) + rng.gumbel(
        size=(row_count, class_count)
    )
    y = logits.argmax(axis=1)
    is_flagged = rng.random(row_count) < rng.choice([0.02, 0.1, 0.5])
    is_flagged[:2] = True
    kind = seed % 4
    if kind == 0:  # the rows without a flag are separated
        columns, y = [~is_flagged], np.where(is_flagged, rng.integers(class_count), y)
    elif kind == 1:  # the reference level is separated
        levels = np.where(is_flagged, 0, 1 + levels % 3)
        columns, y = np.eye(4)[levels].T[1:], np.where(is_flagged, rng.integers(class_count), y)
    elif kind == 2:  # only the rows at a threshold overlap
        columns = [levels * rng.choice([0.01, 1, 50]) + rng.choice([0, 0.001, 2000])]
        y = np.where(levels == 1, y, np.where(levels > 1, class_count - 1, 0))
    else:  # complete separation
        separating_column = rng.standard_normal(row_count)
        columns, y = [separating_column], (separating_column > rng.choice([0, 0.01, 1])).astype(int)
    return np.column_stack([numeric_column, *columns]), np.unique(y, return_inverse=True)[1]


def find_unidentified(X, y):
    """Return a mask over the rows of `summary`, computed by a linear program."""
    design, identity = np.column_stack([np.ones(len(X)), X]), np.eye(y.max() + 1)[:, 1:]
    contrasts = identity[y][:, None] - identity
    gains = (contrasts[..., None] * design[:, None, None]).reshape(len(X) * len(identity), -1)
    constraint_count, parameter_count = gains.shape
    constraints = scipy.sparse.hstack([-gains, scipy.sparse.eye_array(constraint_count)])
    costs, bounds = (
        np.r_[np.zeros(parameter_count), -np.ones(constraint_count)],
        [(None, None)] * parameter_count + [(0, 1)] * constraint_count,
    )
    is_separated = (
        linprog(costs, constraints, np.zeros(constraint_count), bounds=bounds).x[parameter_count:]
        > 0.5
    )
    return np.abs(null_space(gains[~is_separated], 1e-12)).max(axis=1, initial=0) > 1e-9


@pytest.mark.filterwarnings("ignore:Collinearity")
@pytest.mark.parametrize("seed", range(42))
def test_only_unidentified_coefficients_lack_a_standard_error(seed):
    X, y = make_separated_problem(seed)
    options = {"C": np.inf, "standard_errors": "robust" if seed % 3 == 0 else True}
    options["partition"] = "column" if seed % 5 == 0 else "row"
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    expected = find_unidentified(X, y).tolist()
    fits = partial(LogisticRegression(**options).fit, X, y), partial(train, frame, "y", **options)
    for fit in fits:
        with pytest.warns(ConvergenceWarning, match="Separation"):
            summary = fit().summary()
        assert summary["std_error"].isna().tolist() == expected
