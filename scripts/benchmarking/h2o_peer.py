"""H2O's GLM as a peer of `dist-logreg train`. `file_peers` describes the arguments.

It needs Java. The server listens only on 127.0.0.1, and sends no telemetry.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h2o
from h2o.estimators import H2OGeneralizedLinearEstimator

_HOST, _LABEL = "127.0.0.1", "clicked"
_ENVIRONMENT = {"DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": _HOST}


@contextmanager
def start_server(directory: Path) -> Iterator[None]:
    """`h2o.init` cannot pass a flat file, without which the server looks for nodes by multicast."""
    port, ready_path = _find_port_pair(), directory / "ready"
    (directory / "nodes").write_text(f"{_HOST}:{port}\n")
    command = ["java", "-XX:MaxRAMPercentage=70", "-XX:+UseParallelGC"]
    command += ["-Dsys.ai.h2o.telemetry.disabled=true"]
    command += ["-jar", Path(h2o.__file__).parent / "backend" / "bin" / "h2o.jar"]
    command += ["-ip", _HOST, "-web_ip", _HOST, "-port", str(port), "-name", directory.name]
    command += ["-flatfile", directory / "nodes", "-notify_local", ready_path]
    command += ["-ice_root", directory, "-disable_flow", "-allow_unsupported_java"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not ready_path.exists():
                if server.poll() is not None:
                    raise RuntimeError(f"H2O exited with status {server.returncode}")
                time.sleep(0.02)
            h2o.connect(ip=_HOST, port=port, verbose=False, telemetry=False)
            h2o.no_progress()
            yield
            h2o.connection().close()
        finally:
            server.kill()


def _find_port_pair() -> int:
    """Return a free port whose successor, which H2O also uses, is free."""
    while True:
        with socket.create_server((_HOST, 0)) as first:
            try:
                socket.create_server((_HOST, first.getsockname()[1] + 1)).close()
            except OSError:
                continue
            return first.getsockname()[1]


def compute_log_loss(coef: dict[str, float], path: str, held_out_path: str) -> float:
    """H2O's own scoring would replace an unseen level by the most frequent one, to its cost."""
    import numpy as np
    import pandas as pd
    from benchmarking.clicks import CATEGORICAL_COLUMNS, NUMERIC_COLUMNS

    table, terms = pd.read_csv(held_out_path), pd.Series(coef)
    means = pd.read_csv(path, usecols=NUMERIC_COLUMNS, engine="pyarrow").mean()
    logits = coef["Intercept"] + table[NUMERIC_COLUMNS].fillna(means) @ terms[NUMERIC_COLUMNS]
    for name in CATEGORICAL_COLUMNS:
        logits += (f"{name}." + table[name]).map(terms).fillna(0)
    return float(np.logaddexp(0, (1 - 2 * table[_LABEL]) * logits).mean())


def main(path: str, held_out_path: str, model_path: str, solver: str, max_iterations: str) -> None:
    warnings.filterwarnings("ignore", "Reached maximum number of iterations")
    os.environ.update(_ENVIRONMENT)
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=Path(model_path).parent) as name, start_server(Path(name)):
        start_seconds = time.perf_counter() - start_time
        frame = h2o.import_file(path, col_types={_LABEL: "enum"})
        read_seconds = time.perf_counter() - start_time - start_seconds
        model = H2OGeneralizedLinearEstimator(
            family="binomial",
            solver=solver,
            alpha=0,
            lambda_=1 / frame.nrows,  # C=1
            max_iterations=int(max_iterations),
            objective_epsilon=1e-10,  # so that only `max_iterations` ends the fit
            gradient_epsilon=1e-10,
            score_iteration_interval=int(max_iterations) + 1,
        )
        model.train(y=_LABEL, training_frame=frame)
        h2o.save_model(model, name)
        print("saved", flush=True)
        log_loss = compute_log_loss(model.coef(), path, held_out_path)
        print(log_loss, f"(start {start_seconds:.1f} s, reading {read_seconds:.1f} s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
