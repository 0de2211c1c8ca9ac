"""Adapt a model's grader to a clinic."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines
from drpipe.flows.evaluate import ingest_for_model
from drpipe.tasks.clinic import calibrate_model
from drpipe.tasks.data import summarize_data


@flow(name="calibrate", flow_run_name="calibrate {name}", persist_result=False)
def calibrate(
    data: list[str],
    workspace: str,
    model: str,
    name: str,
    sensitivity: float | None = None,
    options: DataOptions | None = None,
) -> dict[str, Any]:
    """Refit probabilities, cut points and the referral threshold, and register the result."""
    with Engines(workspace):
        recipe, catalog, crops = ingest_for_model(data, options, model)
        run = {"flow_run": flow_run.id}
        result = calibrate_model(model, recipe, catalog, name, sensitivity, run)
    return summarize_data(catalog, crops) | result
