"""Rank the labels that a person should look at again."""

from typing import Any

from prefect import flow

from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines
from drpipe.flows.evaluate import ingest_for_model
from drpipe.tasks.clinic import review_labels
from drpipe.tasks.data import summarize_data


@flow(name="review", flow_run_name="review {model}", persist_result=False)
def review(
    data: list[str],
    workspace: str,
    model: str,
    out: str,
    force: bool = False,
    options: DataOptions | None = None,
) -> dict[str, Any]:
    """Write a label table with the most doubtful labels first."""
    with Engines(workspace):
        recipe, catalog, crops = ingest_for_model(data, options, model)
        result = review_labels(model, recipe, catalog, out, force)
    return summarize_data(catalog, crops) | result
