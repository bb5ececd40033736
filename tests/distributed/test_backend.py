"""The task interface, which must behave alike on threads and on a cluster."""

import subprocess
import sys
from itertools import count, cycle

import pytest

from dist_logreg.distributed.backend_selection import open_backend


@pytest.fixture
def task_backend(backend):
    with open_backend(None, None) as task_backend:
        yield task_backend


def test_futures_in_containers_are_replaced_with_their_values(task_backend):
    first, last = task_backend.workers[0], task_backend.workers[-1]
    future = task_backend.scatter_value(first, 7)
    result = task_backend.submit_task(last, repr, {"key": [(future, 1)]})
    assert result.worker == last
    assert task_backend.gather_results([result]) == ["{'key': [(7, 1)]}"]


def test_data_error_passes_through_dependent_tasks_and_is_raised_by_gather(task_backend):
    worker = task_backend.workers[0]
    failed = task_backend.submit_task(worker, float, "not a number")
    [dependent] = task_backend.map_tasks(sum, [(worker, ([failed],))])
    with pytest.raises(ValueError, match="not a number"):
        task_backend.gather_results([dependent])


def test_worker_does_not_log_a_data_error(client):
    initial_logs = client.get_worker_logs(n=1)
    with open_backend(None, None) as backend, pytest.raises(ValueError, match="confidential"):
        backend.run_tasks(float, [(backend.workers[0], ("confidential",))])
    assert client.get_worker_logs(n=1) == initial_logs


def test_stream_is_ordered_and_has_at_most_two_tasks_per_thread_in_flight(task_backend):
    numbers = count()
    inputs = ((worker, (next(numbers), 1000)) for worker in cycle(task_backend.workers))
    stream = task_backend.stream_results(divmod, inputs)
    assert [next(stream)[1] for _ in range(10)] == list(range(10))
    assert next(numbers) < 10 + 2 * task_backend.thread_count


def test_backends_do_not_import_pyarrow():
    program = (
        "import sys, dist_logreg.distributed.backend_selection; print('pyarrow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
