import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import dist_logreg
from dist_logreg.cli.app import app
from tests.support import assert_same_fit, compute_objective, fit_reference, make_problem
from tests.table_support import assert_same_model, make_customers


def run_command(*arguments, cwd=None):
    command = [sys.executable, "-m", "dist_logreg", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.fixture
def run_in_process(working_directory, monkeypatch, capsys):
    """Run a command without the start of a new process, and return its standard output."""
    monkeypatch.chdir(working_directory)

    def run_arguments(*arguments):
        app(list(arguments), standalone_mode=False)
        return capsys.readouterr().out

    return run_arguments


def parse_numbers(output, name):
    return [float(word) for word in re.search(rf"^ *{name} +(.*)", output, re.M)[1].split()]


@pytest.fixture
def working_directory(tmp_path):
    dump_svmlight_file(
        *make_problem(class_count=3, density=0.5), str(tmp_path / "data"), zero_based=False
    )
    make_customers().to_csv(tmp_path / "table.csv", index=False)
    return tmp_path


def test_demo_reaches_the_same_objective_by_row_and_by_column():
    result = run_command("demo")
    assert result.returncode == 0, result.stderr
    objectives = parse_numbers(result.stdout, "objective")
    np.testing.assert_allclose(objectives[0::2], objectives[1::2], rtol=1e-6)
    assert min(parse_numbers(result.stdout, "held-out accuracy")) > 0.94
    assert (
        len(parse_numbers(result.stdout, "rounds"))
        == len(parse_numbers(result.stdout, "seconds"))
        == 4
    )


@pytest.mark.parametrize("cluster_flag", ["--workers=0", "--workers=2", "--scheduler={}"])
def test_train_writes_the_optimum(working_directory, cluster_flag, scheduler_address):
    options = (
        "--C",
        0.5,
        "--tol",
        1e-10,
        "--partition",
        "2x2",
        cluster_flag.format(scheduler_address),
    )
    result = run_command("train", "data", "--model", "out", *options, cwd=working_directory)
    assert result.returncode == 0, result.stderr
    X, y = make_problem(class_count=3, density=0.5)
    model, optimum = dist_logreg.load(working_directory / "out"), fit_reference(X, y, C=0.5)
    assert_same_fit(model, optimum)
    assert model.partition_ == (2, 2)
    assert parse_numbers(result.stdout, "objective") == [
        pytest.approx(compute_objective(optimum, X, y, C=0.5))
    ]
    assert sorted(path.name for path in working_directory.iterdir()) == ["data", "out", "table.csv"]


def test_train_predict_and_summary_match_python(working_directory, run_in_process):
    options = "--label -1 --categorical member,plan --reference town=t2 --drop age"
    options += " --test-size 0.2 --seed 3 --C 2"
    trained = run_command(
        "train", "table.csv", "--model", "out", *options.split(), cwd=working_directory
    )
    python_options = {"categorical": ["member"], "reference": {"town": "t2"}, "drop": "age", "C": 2}
    model = dist_logreg.train(
        frame := make_customers(), "left", test_size=0.2, random_state=3, **python_options
    )
    assert_same_model(dist_logreg.load(working_directory / "out"), model)
    assert re.search(r"category +'member' +one-hot: 2 levels", trained.stderr)
    assert trained.stderr.startswith("training on threads: ")
    assert re.search("positive class +yes", trained.stdout)
    assert parse_numbers(trained.stdout, "test accuracy") == [
        round(model.test_scores_["accuracy"], 4)
    ]
    predicted = run_command(
        "predict",
        "out",
        "table.csv",
        "--id",
        "age",
        "--out",
        "p/",
        "--workers=2",
        "--quiet",
        cwd=working_directory,
    )
    assert (predicted.stdout, predicted.stderr) == ("wrote 400 rows to p/\n", "")
    [predictions] = map(pd.read_csv, (working_directory / "p").iterdir())
    np.testing.assert_allclose(
        predictions[["age", "p_yes"]].T, [frame.age, model.predict_proba(frame)[:, 1]]
    )
    summary = pd.DataFrame(json.loads(run_in_process("summary", "out", "--json")))
    pd.testing.assert_frame_equal(summary, model.summary())
    assert re.search(
        "^yes +plan=café +-?[.0-9]+ +[.0-9]+$",
        run_in_process("summary", "out"),
        re.M,
    )


def test_help_imports_neither_numpy_nor_dask():
    program = "import sys, dist_logreg.cli.app; print({'numpy', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent --model out --workers 0", "cannot read absent"),
        ("data --model data --workers 0", "would overwrite the data"),
        ("data --model no/directory --workers 0", "cannot write no/directory"),
        ("data --model out --workers 0 --solver gd --learning-rate 1e9 --quiet", "diverged"),
        ("data --partition diagonal", "--partition must be"),
        ("data --workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
        ("table.csv --label lefd --workers 0", "Did you mean 'left'"),
        ("table.csv --label left --weight plan --quiet --workers 0", "line 2, column 'plan'"),
        ("data --colour", "No such option"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(working_directory, arguments, message):
    (working_directory / "out").write_text("an earlier model")
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    result = run_command("train", *arguments.split(), cwd=working_directory)
    assert result.returncode
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_evaluate_and_export_match_python(working_directory, run_in_process):
    options = "--C=inf", "--robust", "--threshold=recall=0.8", "--test-size=0.3", "--workers=0"
    trained = run_in_process("train", "table.csv", "--label=left", "--model=out", *options)
    model = dist_logreg.load(working_directory / "out")
    assert parse_numbers(trained, "AIC") == [pytest.approx(model.aic_, abs=0.01)]
    assert model.robust_errors_
    evaluated = run_command(
        "evaluate",
        "out",
        "table.csv",
        "--json",
        "--quiet",
        "--report=page.html",
        cwd=working_directory,
    )
    assert json.loads(evaluated.stdout) == model.evaluate(working_directory / "table.csv").to_dict()
    assert "Calibration" in (working_directory / "page.html").read_text("utf-8")
    assert run_in_process("export", "out", "--out=out.onnx") == "wrote out.onnx\n"
    failed = run_command("evaluate", "out", "table.csv", "--report=out", cwd=working_directory)
    assert failed.stderr == "error: writing out would overwrite the model\n"
