"""Test a registered model on outside data."""

from typing import Any

from prefect import flow

from drpipe.datasets.options import DataOptions
from drpipe.datasets.splits import ALL_TEST
from drpipe.engines.session import Engines, get_engines
from drpipe.flows.ingest import ingest_images
from drpipe.grading.model import Model
from drpipe.recipes.schema import Recipe
from drpipe.registry.archive import open_model
from drpipe.tasks.data import summarize_data
from drpipe.tasks.models import evaluate_external_data
from drpipe.tasks.references import CatalogReference, Crops


def ingest_for_model(
    data: list[str], options: DataOptions | None, model: str
) -> tuple[Recipe, CatalogReference, Crops]:
    """Catalogs `data` for the model's task and crop size, and assigns no patient to a split."""
    loaded = Model.from_files(open_model(get_engines().workspace, model)[1])
    options = (options or DataOptions()).bind_target(loaded.grader.target)
    return loaded.recipe, *ingest_images(data, options, ALL_TEST, [loaded.recipe])


@flow(name="evaluate", flow_run_name="evaluate {model}", persist_result=False)
def evaluate(
    data: list[str], workspace: str, model: str, options: DataOptions | None = None
) -> dict[str, Any]:
    """Report on labelled images, leaving out any that the model trained on."""
    with Engines(workspace):
        _, catalog, crops = ingest_for_model(data, options, model)
        result = evaluate_external_data(model, catalog)
    return result | summarize_data(catalog, crops, **result["computed"])
