"""Catalog a data set. Every other flow that reads labelled data starts with these stages."""

from collections.abc import Sequence
from typing import Any

from prefect import flow

from drpipe.datasets.ingestion import render_contact_sheet
from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines, get_engines
from drpipe.jobs import preflight
from drpipe.outputs import resolve_output_path, write_output
from drpipe.recipes.schema import CROP_SIZE, Recipe
from drpipe.tasks.data import build_catalog, discover_images, preprocess_images, summarize_data
from drpipe.tasks.references import CatalogReference, Crops, ImageFiles


def _choose_crop_size(recipes: Sequence[Recipe]) -> int:
    """With one recipe, that of its own crops; with several, a size that favours none of them."""
    return recipes[0].crop_size if len(recipes) == 1 else CROP_SIZE


def find_images(
    data: list[str],
    options: DataOptions | None,
    test_fraction: float | None,
    recipes: Sequence[Recipe] = (),
) -> ImageFiles:
    get_engines().check_cluster(data, needs_ray=bool(recipes))
    task = recipes[0].task if recipes else None
    return discover_images(data, options, task, test_fraction, _choose_crop_size(recipes))


def catalog_images(files: ImageFiles, recipes: Sequence[Recipe]) -> tuple[CatalogReference, Crops]:
    feature_bytes = max(map(preflight.estimate_feature_bytes, recipes), default=0)
    crops = preprocess_images(files, _choose_crop_size(recipes), feature_bytes)
    return build_catalog(files, crops), crops


def ingest_images(
    data: list[str],
    options: DataOptions | None,
    test_fraction: float | None,
    recipes: Sequence[Recipe] = (),
) -> tuple[CatalogReference, Crops]:
    return catalog_images(find_images(data, options, test_fraction, recipes), recipes)


@flow(name="ingest", flow_run_name="ingest", persist_result=False)
def ingest(
    data: list[str],
    workspace: str,
    test_fraction: float | None = None,
    options: DataOptions | None = None,
    contact_sheet: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Account for every image, and cache its crop for later training."""
    with Engines(workspace):
        catalog, crops = ingest_images(data, options, test_fraction)
    summary = summarize_data(catalog, crops)
    if contact_sheet:
        sheet = render_contact_sheet(catalog.load(), crops.cache)
        write_output(resolve_output_path(contact_sheet), sheet, force=force)
        summary["contact_sheet"] = contact_sheet
    return summary
