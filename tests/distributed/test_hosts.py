"""A cluster started by the scripts in cluster/, and the client's checks of any cluster."""

import ssl
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import dask
import distributed
import psutil
import pytest

from dist_logreg import LogisticRegression, load
from dist_logreg.distributed.dask import connection
from scripts.benchmarking.hosts import CLUSTER_DIRECTORY, start_tls_cluster
from tests.support import assert_same_fit, fit_reference, make_binary_data, make_problem, wait_until
from tests.table_support import make_customers

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def tls_cluster(tmp_path_factory):
    with start_tls_cluster(tmp_path_factory.mktemp("hosts"), [(), ()]) as cluster:
        yield cluster


def use_certificates(directory, authority=None):
    client = {"cert": str(directory / "cert.pem"), "key": str(directory / "key.pem")}
    settings = {"ca-file": str((authority or directory) / "ca.pem"), "client": client}
    return dask.config.set({f"distributed.comm.tls.{name}": v for name, v in settings.items()})


def test_tls_cluster_accepts_only_certificates_of_its_authority(
    tls_cluster, working_directory, monkeypatch
):
    make_customers().to_csv("table.csv", index=False)
    command = "-m", "dist_logreg", "train", "table.csv", "--label=left", "--model=out", "--quiet"
    subprocess.run(
        [*tls_cluster.client_prefix, sys.executable, *command, "--scheduler", tls_cluster.address],
        check=True,
    )
    assert load("out").converged_

    X, y = make_problem(40, 140_000, density=0.01)  # so wide that the workers call each other
    client_directory = tls_cluster.client_prefix[1]
    model = LogisticRegression(partition="row", scheduler=tls_cluster.address)
    with use_certificates(client_directory):
        last_record = model.fit(X, y).history_.iloc[-1]
    assert last_record["coordinator_bytes"] < 0.01 * last_record["bytes"]

    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(ConnectionError, match="needs a certificate"):
        model.fit(X, y)
    with pytest.raises(ConnectionError, match="needs tls://"):
        LogisticRegression(scheduler=tls_cluster.address.replace("tls", "tcp")).fit(X, y)
    subprocess.run(
        [CLUSTER_DIRECTORY / "make-certificates.sh", "other"], check=True, capture_output=True
    )
    for authority in client_directory, None:
        with (
            use_certificates(working_directory / "other/client", authority),
            pytest.raises(ConnectionError, match=r"TLS|certificate"),
        ):
            model.fit(X, y)

    # A client that trusts the scheduler but presents no certificate is rejected by the scheduler.
    anonymous_context = ssl.create_default_context(cafile=client_directory / "ca.pem")
    anonymous_context.check_hostname = False
    monkeypatch.setattr(distributed.Security, "_get_tls_context", lambda *_: anonymous_context)
    with pytest.raises(OSError, match=r"TLS|SSL|connect"):
        distributed.Client(
            tls_cluster.address,
            timeout=0.5,
            set_as_default=False,
            security=distributed.Security(True),
        )

    descendants = psutil.Process().children(recursive=True)
    listeners = [c for p in descendants for c in p.net_connections() if c.status == "LISTEN"]
    assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}


def test_scheduler_serves_no_logs_without_a_key(tls_cluster):
    with (
        use_certificates(tls_cluster.client_prefix[1]),
        connection.connect_client(tls_cluster.address) as client,
    ):
        port = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.port)
    opener, url = build_opener(ProxyHandler({})), f"http://127.0.0.1:{port}"
    with opener.open(f"{url}/health") as response:
        assert response.read() == b"ok"
    for path in "info/main/logs.html", "info/main/exceptions.html", "json/identity.json":
        with pytest.raises(HTTPError, match="404"):
            opener.open(f"{url}/{path}")


def test_certificates_are_private_and_never_replaced(working_directory):
    command = [CLUSTER_DIRECTORY / "make-certificates.sh", "keys"]
    subprocess.run(command, check=True, capture_output=True)
    key = working_directory / "keys/client/key.pem"
    previous = key.read_bytes()
    assert not key.stat().st_mode & 0o077
    assert subprocess.run(command, capture_output=True).returncode
    assert key.read_bytes() == previous


@pytest.mark.parametrize(("version", "expected_text"), [("0.0.1", "0.0.1"), (None, "missing")])
@pytest.mark.parametrize("process", ["worker", "the scheduler"])
def test_version_mismatch_raises_before_data_is_sent(
    client, monkeypatch, version, expected_text, process
):
    def set_version(version):
        import dist_logreg

        dist_logreg.__version__, previous = version, dist_logreg.__version__
        return previous

    def set_remote_version(version):
        if process == "worker":
            return client.run(set_version, version, workers=[worker])[worker]
        return client.run_on_scheduler(set_version, version)

    monkeypatch.setattr(connection, "_cluster_cache", {})
    monkeypatch.setattr(client, "scatter", None)
    worker = min(client.nthreads())
    actual_version = set_remote_version(version)
    try:
        with pytest.raises(
            ImportError,
            match=f"dist-logreg is {expected_text} on {process}.*, but {actual_version} here",
        ):
            LogisticRegression().fit(*make_binary_data())
    finally:
        set_remote_version(actual_version)


def test_fit_requests_and_waits_for_the_first_worker(caplog):
    options = {"n_workers": 0, "threads_per_worker": 1, "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, **LOOPBACK_OPTIONS) as cluster:
        model = LogisticRegression(scheduler=cluster.scheduler_address, tol=1e-10)
        with (
            dask.config.set({"dist-logreg.worker-timeout": "200ms"}),
            pytest.raises(TimeoutError, match=r"no worker joined.*worker-timeout"),
        ):
            model.fit(*make_binary_data())
        assert "no workers yet" in caplog.text
        assert wait_until(lambda: not cluster.scheduler.tasks)
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert_same_fit(model.fit(*make_binary_data()), fit_reference(*make_binary_data()))
