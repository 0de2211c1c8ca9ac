"""Rank recipes and settings on the training patients, and score the best once."""

from dataclasses import replace
from typing import Any

from prefect import flow

from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines
from drpipe.flows.ingest import ingest_images
from drpipe.flows.train import get_run_metadata, train_version
from drpipe.registry import checks
from drpipe.registry.versions import ModelRegistry
from drpipe.sweeps.holdout import infer_test_fraction
from drpipe.sweeps.leaderboard import write_summary
from drpipe.sweeps.settings import expand_settings
from drpipe.tasks.data import summarize_data
from drpipe.tasks.planning import resolve_recipe
from drpipe.tasks.sweeps import rank_settings
from drpipe.workspace import resolve_workspace


@flow(name="sweep", flow_run_name="sweep", persist_result=False)
def sweep(
    data: list[str],
    workspace: str,
    recipes: list[str | dict[str, Any]],
    folds: int = 5,
    overrides: list[str] | None = None,
    options: DataOptions | None = None,
    over: list[str] | None = None,
    samples: int | None = None,
    register_as: str | None = None,
    test_fraction: float | None = None,
) -> dict[str, Any]:
    """Cross-validate each recipe with each combination of the values in `over`."""
    settings, invalid = expand_settings(recipes, overrides or (), over or (), samples)
    with Engines(workspace) as engines:
        if test_fraction is None:
            test_fraction = infer_test_fraction(engines.workspace)
        catalog, crops = ingest_images(
            data, options, test_fraction, [setting.recipe for setting in settings]
        )
        settings = [replace(s, recipe=resolve_recipe(s.recipe, catalog)) for s in settings]
        if register_as:
            checks.check_task(ModelRegistry(engines.workspace, register_as), catalog.load().scale)
        result = rank_settings(settings, invalid, catalog, folds, stop_early=bool(over))
        [winner] = (
            setting for setting in settings if setting.name == result["leaderboard"][0]["recipe"]
        )
        scored: dict[str, Any] = {}
        if register_as or catalog.summary["splits"]["test"]["images"]:
            run = get_run_metadata(winner.recipe_name) | {"setting": winner.values}
            scored, _ = train_version(winner.recipe, catalog, register_as, run)
    result |= {
        "test": {key: scored[key] for key in ("basis", "metrics", "warnings")} if scored else None,
        "registered": scored if register_as else None,
    }
    write_summary(resolve_workspace(result["folder"]), result)
    return result | summarize_data(catalog, crops, **result["computed"])
