"""One TLS connection's failure must not break another, in any process of any cluster."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import cloudpickle
import distributed
import pytest

from dist_logreg import LogisticRegression, local_cluster
from scripts.benchmarking.hosts import CLUSTER_DIRECTORY, run_process_group, start_tls_cluster
from tests.distributed import tls_probe
from tests.support import make_binary_data

# The clusters' processes need not have the tests on their path.
cloudpickle.register_pickle_by_value(tls_probe)


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls") / "certificates"
    subprocess.run(
        [CLUSTER_DIRECTORY / "make-certificates.sh", directory], check=True, capture_output=True
    )
    return directory


@pytest.fixture
def probe(certificate_directory):
    paths = (certificate_directory / "client" / name for name in ("cert.pem", "key.pem"))
    return partial(tls_probe.is_error_isolated, *paths)


def create_security(certificate_directory):
    directory = certificate_directory / "client"
    return distributed.Security(
        require_encryption=True,
        tls_ca_file=str(directory / "ca.pem"),
        tls_client_cert=str(directory / "cert.pem"),
        tls_client_key=str(directory / "key.pem"),
    )


def assert_errors_isolated(client, probe):
    """Each call runs in the event loop's thread, beside the cluster's own connections."""
    workers = set(client.nthreads())

    async def probe_client():
        return probe()

    assert client.sync(probe_client)
    assert client.run_on_scheduler(probe)
    assert client.run(probe) == dict.fromkeys(workers, True)
    assert client.run(probe, nanny=True) == dict.fromkeys(workers, True)
    assert set(client.nthreads()) == workers


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("recv", [1]),
        ("recv_into", [bytearray(1)]),
        ("send", [b"x"]),
        ("sendall", [b"x"]),
        ("write", [b"x"]),
        ("unwrap", []),
    ],
)
def test_failed_io_leaves_other_sockets_usable(probe, method, args):
    assert probe(method, args)


def test_local_cluster_isolates_errors(probe):
    with local_cluster(workers=2) as client:
        assert len(client.nthreads()) == 2
        assert_errors_isolated(client, probe)


def test_cluster_scripts_isolate_errors_before_any_fit(probe, tmp_path):
    with start_tls_cluster(tmp_path, [()]) as cluster:
        security = create_security(tmp_path / "certificates")
        with distributed.Client(cluster.address, security=security) as client:
            assert_errors_isolated(client, probe)


def test_fit_isolates_errors_on_a_cluster_without_preloads(
    probe, certificate_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("DASK_ROOT_CONFIG", str(tmp_path / "missing.yaml"))
    scheduler_file = tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--protocol", "tls", "--scheduler-file", scheduler_file]
    options += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with ExitStack() as stack:
        for role, option in ("scheduler", "--port=0"), ("worker", f"--local-directory={tmp_path}"):
            prefix = CLUSTER_DIRECTORY / "with-tls.sh", certificate_directory / role
            stack.enter_context(
                run_process_group(*prefix, sys.executable, "-m", "dask", role, option, *options)
            )
        security = create_security(certificate_directory)
        with distributed.Client(scheduler_file=scheduler_file, security=security) as client:
            client.wait_for_workers(1, timeout=60)
            LogisticRegression().fit(*make_binary_data())
            assert_errors_isolated(client, probe)
