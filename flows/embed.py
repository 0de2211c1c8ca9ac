"""Compute a recipe's features without training a classifier."""

from typing import Any

from prefect import flow

from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines
from drpipe.flows.ingest import ingest_images
from drpipe.flows.train import extract_all_features
from drpipe.recipes.loading import load_recipe
from drpipe.tasks.models import finetune_networks, plan_job


@flow(name="embed", flow_run_name="embed", persist_result=False)
def embed(
    data: list[str],
    workspace: str,
    recipe: str | dict[str, Any] = "default",
    overrides: list[str] | None = None,
    test_fraction: float | None = None,
    options: DataOptions | None = None,
) -> dict[str, Any]:
    """Fill the feature cache. Returns the arguments of `load_embeddings`."""
    settings = load_recipe(recipe, overrides or ())
    with Engines(workspace):
        catalog, _ = ingest_images(data, options, test_fraction, [settings])
        job = (
            finetune_networks(settings, catalog)[0]
            if settings.learned
            else plan_job(settings, catalog)
        )
        extract_all_features(job, all_rows=True)
    return {
        "catalog_uri": catalog.uri,
        "recipe": job.recipe.model_dump(mode="json"),
        "precision": job.precision,
        "weight_hashes": {name: weights.sha256 for name, weights in job.weights.items()},
    }
