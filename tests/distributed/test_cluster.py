"""`local_cluster`: its processes, its security and its shutdown."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import distributed
import psutil
import pytest

from dist_logreg import LogisticRegression, local_cluster
from dist_logreg.distributed.dask.connection import get_current_client
from dist_logreg.distributed.local_cluster.cluster import find_local_security
from dist_logreg.distributed.local_cluster.process import ClusterProcess
from tests.support import assert_same_fit, fit_reference, make_binary_data, wait_until

UNGUARDED_SCRIPT = """
import sys
from dist_logreg import LogisticRegression, local_cluster

print("started", flush=True)
client = local_cluster(workers=2)
client.submit(print, "from a task", flush=True).result()
print(LogisticRegression().fit([[0], [1], [2], [3]], [0, 1, 0, 1]).partition_, flush=True)
sys.stdin.read()
"""


def wait_for_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, processes)))


def test_cluster_listens_on_loopback_under_tls_and_stops_on_close():
    existing_processes = set(psutil.Process().children(recursive=True))
    with local_cluster(workers=2) as client:
        assert get_current_client() is client
        cluster_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        worker_pids = set(client.run(lambda: psutil.Process().pid).values())
        assert len(worker_pids & {process.pid for process in cluster_processes}) == 2
        connections = [
            connection for process in cluster_processes for connection in process.net_connections()
        ]
        assert {
            connection.laddr.ip for connection in connections if connection.status == "LISTEN"
        } == {"127.0.0.1"}
        assert_same_fit(
            LogisticRegression(tol=1e-10).fit(*make_binary_data()),
            fit_reference(*make_binary_data()),
        )

        address = client.scheduler.address
        LogisticRegression(scheduler=address).fit(*make_binary_data())
        for untrusted_security in distributed.Security.temporary(), distributed.Security():
            with pytest.raises((OSError, TypeError), match=r"connect|TLS|SSL|ssl"):
                distributed.Client(
                    address, security=untrusted_security, timeout=0.3, set_as_default=False
                )
        key_directory = Path(client.security.tls_client_key).parent
        assert not key_directory.stat().st_mode & 0o077
        http_port = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.port)
        with pytest.raises(HTTPError, match="404"):
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{http_port}/json/identity.json")
    assert not key_directory.exists()
    assert get_current_client() is None
    assert wait_for_exit(cluster_processes)


@pytest.mark.parametrize("is_killed", [False, True])
def test_script_needs_no_main_guard_and_leaves_no_orphans(tmp_path, is_killed):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["started\n", "(2, 1)\n"]
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert len(descendants) >= 3
        if is_killed:
            process.kill()
        assert process.communicate() == ("", "from a task\n")
    assert wait_for_exit(descendants)


def test_missing_worker_is_an_error(monkeypatch):
    wait_until_started, addresses = ClusterProcess.wait_until_started, []

    def retire_one_worker(cluster_process):
        address, worker_count = wait_until_started(cluster_process)
        with distributed.Client(address, security=find_local_security(address)) as client:
            client.retire_workers([min(client.nthreads())])
        addresses.append(address)
        return address, worker_count

    monkeypatch.setattr(ClusterProcess, "wait_until_started", retire_one_worker)
    monkeypatch.setattr("dist_logreg.distributed.local_cluster.cluster._WORKER_TIMEOUT_SECONDS", 0)
    with pytest.raises(RuntimeError, match="only 1 of 2 workers"):
        local_cluster(workers=2)
    assert get_current_client() is None
    assert find_local_security(addresses[0]) is None  # the cluster has stopped and removed its key


def test_sigterm_to_the_process_group_removes_the_key_and_scratch_files():
    with local_cluster(workers=1) as client:
        directory = Path(client.security.tls_client_key).parent
        os.killpg(client.run_on_scheduler(os.getpid), signal.SIGTERM)
    assert not directory.exists()


@pytest.mark.parametrize("options", [{"workers": 0}, {"threads_per_worker": 1.5}])
def test_invalid_worker_or_thread_count_raises(options):
    with pytest.raises(ValueError, match="must be a positive integer"):
        local_cluster(**options)
