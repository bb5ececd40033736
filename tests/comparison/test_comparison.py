"""`compare`, in Python and on the command line."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import dist_logreg
from tests.support import compute_objective, fit_reference, make_problem
from tests.table_support import make_customers


@pytest.mark.parametrize(
    ("shape", "cheap_layout", "expensive_layout"),
    [((6000, 60), "row", "column"), ((60, 6000), "column", "row")],
)
def test_layouts_take_the_same_steps_at_different_costs(
    client, shape, cheap_layout, expensive_layout
):
    X, y = make_problem(*shape)
    comparison = dist_logreg.compare(X, y, C=0.01, methods="gd", max_iter=15)
    gd = comparison.history.query("method == 'gd'").pivot(index="iteration", columns="layout")
    assert len(gd) == 15
    for layout in "column", "grid":
        np.testing.assert_allclose(gd.objective[layout], gd.objective["row"], rtol=1e-10)
    bytes_sent = gd["bytes"].iloc[-1]
    assert bytes_sent[expensive_layout] >= 20 * bytes_sent[cheap_layout]

    reference = fit_reference(X, y, C=0.01, solver="newton-cg")
    np.testing.assert_allclose(
        gd.gap, gd.objective / compute_objective(reference, X, y, C=0.01) - 1, rtol=1e-5
    )
    table = comparison.table
    is_grid = table.layout == "grid"  # short vectors pass through the coordinator otherwise
    assert (table.peer_bytes == table["bytes"] - table.coordinator_bytes).all()
    assert (table.peer_bytes[is_grid] > table.coordinator_bytes[is_grid])[
        table.method == "gd"
    ].all()
    time_components = table[["compute", "communication", "coordinator"]]
    assert (time_components > 0).all(axis=None)
    np.testing.assert_allclose(time_components.sum(axis=1), table.seconds)
    auto_rows = table[table.method == "auto"].set_index("layout")
    assert (auto_rows.gap < 1e-6).all()
    assert comparison.best == {"grid": (2, 2)}.get(
        auto_rows.seconds.idxmin(), auto_rows.seconds.idxmin()
    )


def test_command_writes_three_files(working_directory, scheduler_address):
    (frame := make_customers()).to_csv("table.csv", index=False)
    options = "--label=left", "--out=a/b", "--grid=2x3", "--scheduler", scheduler_address
    command = [sys.executable, "-m", "dist_logreg", "compare", "table.csv", *options]
    output = subprocess.check_output(command, encoding="utf-8")
    assert "Recommendation: --partition" in output
    markdown = (working_directory / "a/b/comparison.md").read_text("utf-8")
    assert output.strip() in markdown
    final_objectives = (
        pd.read_csv("a/b/comparison.csv").groupby(["grid", "method"]).objective.last()
    )
    assert list(final_objectives.index) == [
        (g, m) for g in ("1x2", "2x1", "2x3") for m in ("auto", "lbfgs")
    ]
    optimum = dist_logreg.train(frame, "left").history_.objective.iloc[-1]
    np.testing.assert_allclose(final_objectives, optimum, rtol=1e-6)
    assert imread("a/b/comparison.png").std() > 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "row"}, "does not support `partition`"),
        ({"methods": ["newton-cholesky"]}, "needs whole rows"),
        ({"methods": ["adam"]}, "`methods` must be"),
        ({"learning_rate": 0.1}, "not among `methods="),
        ({"grid": "row"}, "`grid` must be"),
    ],
)
def test_unsupported_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        dist_logreg.compare(*make_problem(), **options)


@pytest.mark.parametrize("methods", ["lbfgs", "auto"])
def test_firth_is_refused_before_the_data_is_read(methods):
    with pytest.raises(ValueError, match="compare does not support `firth=True`"):
        dist_logreg.compare("absent.csv", label="y", C=np.inf, firth=True, methods=methods)
