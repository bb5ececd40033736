"""Fixtures and settings for the whole test suite."""

import gc
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from types import ModuleType

# Two test processes and their clusters share the cores, so idle BLAS threads must not spin.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import distributed
import pytest
from hypothesis import settings

from tests.support import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# onnxruntime has no build for Python 3.15. Only the tests that open a session are skipped there.
if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):
    sys.modules["onnxruntime"] = stub = ModuleType("onnxruntime")
    stub.InferenceSession = lambda *args, **kwargs: pytest.skip("onnxruntime is not installed")

# Dask's profiler and periodic callbacks would use a few percent of a core in each idle process.
CLUSTER_ENVIRONMENT = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
    "PYTHONPATH": str(ROOT),
}


def pytest_collection_finish():
    """Full collections would otherwise scan every imported module and collected test."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def scheduler_address(tmp_path_factory):
    """The address of a cluster of two workers with two threads each, started with `dask`."""
    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"
    common_options = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    common_options += ["--scheduler-file", str(scheduler_file)]
    worker_command = ["worker", "--nthreads=2", "--no-nanny", f"--local-directory={directory}"]
    with (directory / "log").open("w") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "dask", *command, *common_options],
                env=os.environ | CLUSTER_ENVIRONMENT,
                stderr=log,
            )
            for command in (["scheduler", "--port", "0"], worker_command, worker_command)
        ]
    try:
        while not (scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")):
            assert processes[0].poll() is None, (directory / "log").read_text()
            time.sleep(0.05)
        address = json.loads(scheduler_file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def client(scheduler_address):
    with distributed.Client(scheduler_address) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def backend(request):
    """Runs a test twice: with no Dask client, and with one."""
    if request.param == "cluster":
        request.getfixturevalue("client")
    return request.param


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_batches(monkeypatch):
    """Split a file of a few kilobytes into several batches, like a large file."""
    monkeypatch.setattr("dist_logreg.io.batches.BATCH_BYTES", 3000)
