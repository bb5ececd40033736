"""Restart a job when its cluster has lost or gained workers."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps

from dist_logreg._utils.messages import log_warning
from dist_logreg.distributed.backend import WorkerLostError, WorkersJoinedError

MAX_CONSECUTIVE_FAILURES = 5  # progress resets the count

# What the attempts of the current job have passed to `require_unchanged`.
_recorded_values: ContextVar[dict[str, object]] = ContextVar("recorded_values")


def require_unchanged(name: str, key: str, value: object) -> None:
    """Raise if an earlier attempt of the current job recorded another `value` for `key`."""
    if _recorded_values.get({}).setdefault(key, value) != value:
        raise ValueError(
            f"the data changed, in values or in order, when Dask recomputed lost chunks of {name}"
        )


def run_with_retries[Result](
    run_attempt: Callable[[], Result], get_progress: Callable[[], int] = lambda: 0
) -> Result:
    """Call `run_attempt` until it succeeds, or fails repeatedly with no rise in `get_progress`.

    `run_attempt` must enter `Backend.open_attempt`, so that it uses the current workers.
    """
    token = _recorded_values.set({})
    failure_count, last_progress = 0, get_progress()
    try:
        while True:
            try:
                return run_attempt()
            except WorkersJoinedError:
                log_warning("more workers have joined; redistributing the data")
            except WorkerLostError as error:
                failure_count = 1 if get_progress() > last_progress else failure_count + 1
                last_progress = get_progress()
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    raise ConnectionError(
                        f"aborted after {failure_count} failures without progress; the last was: "
                        f"{error}. If workers died, see their logs; the usual cause is low memory"
                    ) from error
                log_warning(f"{error}; reloading the data and resuming")
    finally:
        _recorded_values.reset(token)


def retry_on_worker_loss[**Arguments, Result](
    job: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Apply `run_with_retries` to a `job` that saves no progress, and restarts from scratch."""

    @wraps(job)
    def run_job(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return run_with_retries(partial(job, *arguments, **options))

    return run_job
