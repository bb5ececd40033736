"""Time `dist-logreg train` and a scikit-learn script as processes, from file to saved model."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import scipy.sparse
from benchmarking.peer_timing import REPEATS
from benchmarking.workloads import Workload
from sklearn.datasets import dump_svmlight_file

_READ_CODE = {
    ".parquet": "import pandas; X = pandas.read_parquet(path); y = X.pop('y')",
    ".libsvm": "import scipy.sparse, sklearn.datasets\n"
    "X, y = sklearn.datasets.load_svmlight_file(path)\n"
    "X = scipy.sparse.csr_array((X.data, X.indices, X.indptr))",
}
_SCRIPT = """import pickle, sys, sklearn.linear_model
path, out = sys.argv[1:]
{reading}
model = sklearn.linear_model.LogisticRegression(**{parameters}).fit(X, y)
pickle.dump(model, open(out, "wb"))"""


def time_commands(workload: Workload, parameters: dict[str, object] | None) -> dict[str, float]:
    """Return the median seconds of each command.

    `parameters` configure scikit-learn to reach the optimality gap; None skips its script.
    """
    with tempfile.TemporaryDirectory() as directory:
        path, model_path = _write_workload(workload, Path(directory)), Path(directory, "model")
        train_command = [
            "-m",
            "dist_logreg",
            "train",
            path,
            "--model",
            model_path,
            "--quiet",
            "--scale=none",
        ]
        train_command += [f"--C={workload.C}", f"--l1-ratio={workload.l1_ratio}"]
        train_command += ["--label=y"] * (path.suffix == ".parquet")
        commands = {
            "command": train_command,
            "command, --workers 2": [*train_command, "--workers=2"],
        }
        if parameters:
            script = _SCRIPT.format(reading=_READ_CODE[path.suffix], parameters=parameters)
            commands["script"] = ["-c", script, path, model_path]
        return {name: _time_process(command) for name, command in commands.items()}


def _write_workload(workload: Workload, directory: Path) -> Path:
    if scipy.sparse.issparse(workload.X):
        dump_svmlight_file(
            workload.X, workload.y, str(path := directory / "data.libsvm"), zero_based=False
        )
    else:
        frame = pd.DataFrame(workload.X).add_prefix("x").assign(y=workload.y)
        frame.to_parquet(path := directory / "data.parquet", row_group_size=100_000)
    return path


def _time_process(arguments: list[object]) -> float:
    def time_once() -> float:
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return time.perf_counter() - start_time

    return statistics.median(time_once() for _ in range(REPEATS))
