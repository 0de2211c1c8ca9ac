"""What every stage's Prefect task has in common."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar, cast
from uuid import UUID

import httpx
from prefect import get_run_logger, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import PrefectException
from prefect.runtime import task_run

from drpipe.engines.prefect_runs import ended_task_runs
from drpipe.errors import StorageError
from drpipe.progress import ProgressMeter, ProgressUpdate, listen_for_progress

Function = TypeVar("Function", bound=Callable[..., Any])
UPDATE_SECONDS = 5


def _is_transient(_task: Any, _run: Any, state: Any) -> bool:
    """Connection errors are retried; invalid input and full disks are not."""
    return isinstance(state.data, ConnectionError | TimeoutError | StorageError)


@contextmanager
def _publish_progress_artifacts() -> Iterator[None]:
    artifacts: dict[str, UUID] = {}
    meter, next_update_time = ProgressMeter(), time.monotonic() + 1

    def publish_update(update: ProgressUpdate) -> None:
        nonlocal next_update_time
        text = f"{update.stage}: {meter.describe(update)}"
        is_complete = update.done >= update.total and update.stage in artifacts
        if not update.total or (time.monotonic() < next_update_time and not is_complete):
            return
        percent = 100 * update.done / update.total
        # A failed progress update must not fail the task.
        with suppress(httpx.HTTPError, PrefectException):
            if update.stage in artifacts:
                update_progress_artifact(artifacts[update.stage], percent, text)
            else:
                created = create_progress_artifact(percent, description=text)
                artifacts[update.stage] = cast(UUID, created)
        next_update_time = time.monotonic() + UPDATE_SECONDS

    with listen_for_progress(publish_update):
        yield


def log_info(message: str) -> None:
    get_run_logger().info("%s", message)


def log_warning(message: str) -> None:
    get_run_logger().warning("%s", message)


def stage(name: str, run_name: str | None = None) -> Callable[[Function], Function]:
    """Prefect draws an edge for each argument that another stage returned. It caches nothing:
    drpipe's own cache is by content."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _publish_progress_artifacts():
                try:
                    return function(*args, **kwargs)
                finally:
                    ended_task_runs.append(task_run.id)

        options: dict[str, Any] = {
            "retries": 2,
            "retry_delay_seconds": [2, 20],
            "retry_condition_fn": _is_transient,
        }
        options |= {"cache_policy": NO_CACHE, "persist_result": False}
        return cast(Function, task(name=name, task_run_name=run_name or name, **options)(run))

    return decorate
