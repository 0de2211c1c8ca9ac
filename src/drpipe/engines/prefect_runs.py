"""Prefect API calls for a flow run in progress."""

import os
import signal
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter, TaskRunFilterId
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, Pause, PrefectException
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.states import Cancelled, Pending
from prefect.utilities.callables import get_call_parameters

from drpipe.errors import DrpipeError

POLL_INTERVAL, SIGNAL_INTERVAL, FLUSH_TIMEOUT = 2, 20, 3  # seconds
CANCELLED_MESSAGE = "The run was cancelled in Prefect. Finished work is kept."
DEPLOYMENT_DESCRIPTION = (
    "Holds the runs of commands. To start runs from the UI, use `drpipe schedule`."
)
# Nothing could resume a command, so to pause it is to cancel it.
STOP_STATES = (StateType.CANCELLING, StateType.CANCELLED, StateType.PAUSED)
ended_task_runs: list[str] = []  # ids, of this process


def check_connection() -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_flows(limit=1)  # unlike the health check, this needs the password
        except httpx.HTTPError as error:
            raise DrpipeError(
                f"Cannot use the Prefect server at {client.api_url}: {str(error).splitlines()[0]}. "
                "Check PREFECT_API_URL and PREFECT_API_AUTH_STRING."
            ) from error


def _create_run(flow: Flow, parameters: dict[str, Any], embedded: bool) -> FlowRun:
    with get_client(sync_client=True) as client:
        if not embedded:  # the user's server gets no deployment that they did not ask for
            return client.create_flow_run(flow, parameters=parameters, state=Pending())
        deployment = client.create_deployment(
            client.create_flow(flow),
            "command line",
            description=DEPLOYMENT_DESCRIPTION,
            paused=True,
        )
        return client.create_flow_run_from_deployment(
            deployment, parameters=parameters, state=Pending()
        )


def run_cancellably(flow: Flow, parameters: dict[str, Any], embedded: bool) -> Any:
    """The UI offers Cancel only for a deployment's runs, and Prefect acts on it only for those
    that a runner or worker started. This gives a run in this process both."""
    parameters = get_call_parameters(flow.fn, (), parameters)
    run = _create_run(flow, parameters, embedded)
    ended, cancelled = threading.Event(), threading.Event()

    def watch_state() -> None:
        with get_client(sync_client=True) as client:
            while not ended.wait(POLL_INTERVAL):
                with suppress(httpx.HTTPError, PrefectException):
                    if (
                        client.read_flow_run(run.id).state_type in STOP_STATES
                        and not ended.is_set()
                    ):
                        cancelled.set()
                        os.kill(os.getpid(), signal.SIGTERM)
                        ended.wait(SIGNAL_INTERVAL)  # a signal during a finalizer is lost

    threading.Thread(target=watch_state, daemon=True).start()
    try:
        return run_flow(flow, flow_run=run, parameters=parameters)
    except BaseException as error:
        ended.set()
        if not (cancelled.is_set() or isinstance(error, Abort | Pause)):
            raise
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(run.id, Cancelled(message=CANCELLED_MESSAGE), force=True)
        raise DrpipeError(CANCELLED_MESSAGE) from error
    finally:
        ended.set()


def skip_backlog(run: FlowRun) -> int:
    """This run reads the data as it is now, which is all that other overdue runs would do.
    Manually started runs are not skipped."""
    if not (run.deployment_id and run.auto_scheduled):
        return 0
    # By the expected start: a run that waits for the deployment's slot is rescheduled 30 s ahead.
    overdue_filter = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [run.deployment_id]},
            "state": {"type": {"any_": [StateType.SCHEDULED]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
            "tags": {"all_": ["auto-scheduled"]},
        }
    )
    message, skipped_count = f"The run {run.id} does this work.", 0
    with get_client(sync_client=True) as client:
        while True:  # the response is paginated
            overdue_runs = client.read_flow_runs(flow_run_filter=overdue_filter)
            if not (backlog := [other for other in overdue_runs if other.auto_scheduled]):
                return skipped_count
            for other in backlog:
                client.set_flow_run_state(
                    other.id, Cancelled(name="Skipped", message=message), force=True
                )
            skipped_count += len(backlog)


def restore_deployment_parameters(run: FlowRun) -> dict[str, Any]:
    """Replace the null parameters of a scheduled `run` by its deployment's values, and return them.

    The UI's schedule dialog saves a null override for each parameter whose schema has a null
    default, although the user changed only the time. A manual run's null is intentional.
    """
    if not (run.deployment_id and run.auto_scheduled):
        return {}
    with get_client(sync_client=True) as client:
        saved = client.read_deployment(run.deployment_id).parameters
        restored = {name: saved[name] for name in saved if run.parameters.get(name, ...) is None}
        if restored:
            client.update_flow_run(run.id, parameters=run.parameters | restored)
    return restored


def flush_events() -> None:
    """Task runs reach the database through queues, which a stopping server would drop."""
    APILogWorker.drain_all(timeout=FLUSH_TIMEOUT)
    EventsWorker.drain_all(timeout=FLUSH_TIMEOUT)
    deadline = time.monotonic() + FLUSH_TIMEOUT
    last_run_filter = TaskRunFilter(
        id=TaskRunFilterId(any_=[UUID(run) for run in ended_task_runs[-1:]])
    )
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while ended_task_runs and time.monotonic() < deadline:
            if any(run.end_time for run in client.read_task_runs(task_run_filter=last_run_filter)):
                break
            time.sleep(0.05)
