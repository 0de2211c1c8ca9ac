"""The stages that calibrate a model, review labels and reproduce a version."""

from typing import Any

from drpipe.datasets.export import encode_table
from drpipe.engines.session import get_engines
from drpipe.jobs.job import Job
from drpipe.outputs import resolve_output_path, write_output
from drpipe.recipes.schema import Recipe
from drpipe.registry import calibrated, reproduction, review
from drpipe.registry.archive import open_model
from drpipe.registry.versions import ModelRegistry, resolve_version
from drpipe.tasks import artifacts
from drpipe.tasks.references import CatalogReference
from drpipe.tasks.stage import log_info, stage


@stage("calibrate")
def calibrate_model(
    model: str,
    recipe: Recipe,
    catalog: CatalogReference,
    name: str,
    sensitivity: float | None,
    run: dict[str, Any],
) -> dict[str, Any]:
    """Refit the grader on the catalog's images, and register the result."""
    engines = get_engines()
    job, registry = (
        Job(engines.workspace, catalog.uri, recipe),
        ModelRegistry(engines.workspace, name),
    )
    summary = calibrated.register_calibration(job, model, registry, sensitivity, run, engines)
    artifacts.create_metrics_table(summary["metrics"], summary["basis"])
    log_info(f"Registered {name}:{summary['version']}. Report: {summary['report']}")
    return summary


@stage("review")
def review_labels(
    model: str, recipe: Recipe, catalog: CatalogReference, out: str, force: bool
) -> dict[str, Any]:
    """Rank the labels by their distance from an out-of-fold prediction."""
    engines, path = get_engines(), resolve_output_path(out)
    manifest, files = open_model(engines.workspace, model)
    table, counts = review.rank_labels(Job(engines.workspace, catalog.uri, recipe), files, engines)
    write_output(path, encode_table(table, path), force=force)
    artifacts.create_facts_table("review", f"{counts['disagreements']:,} disagreements", counts)
    return {"model": manifest["name"], "version": manifest["version"], **counts, "out": out}


@stage("reproduce")
def reproduce_version(model: str, use_cache: bool) -> dict[str, Any]:
    """Rebuild a version from its lineage, and compare the scores."""
    engines = get_engines()
    version = resolve_version(engines.workspace, model)
    result = reproduction.reproduce_version(
        engines.workspace, version, engines, engines.create_output_directory, use_cache
    )
    log_info(f"{version} is {'' if result['reproduced'] else 'not '}reproduced.")
    return result
