"""The main flow: photographs in, a registered model out."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from drpipe.datasets.options import DataOptions
from drpipe.engines.session import Engines, get_engines
from drpipe.evaluation.summary import list_cautions
from drpipe.flows.ingest import catalog_images, find_images
from drpipe.jobs.job import Job
from drpipe.recipes.loading import get_short_name, load_recipe
from drpipe.recipes.schema import Recipe
from drpipe.registry import changes, checks, release
from drpipe.registry.duplication import find_original
from drpipe.registry.versions import ModelRegistry
from drpipe.tasks import models
from drpipe.tasks.data import summarize_data
from drpipe.tasks.planning import plan_training
from drpipe.tasks.references import CatalogReference, FeatureSet


def get_run_metadata(recipe: str | dict[str, Any], synthetic: bool = False) -> dict[str, Any]:
    return {"recipe_name": get_short_name(recipe), "flow_run": flow_run.id, "synthetic": synthetic}


def extract_all_features(job: Job, all_rows: bool = False) -> list[FeatureSet]:
    return [models.extract_features(name, job, all_rows) for name in job.extracted_features]


def train_version(
    recipe: Recipe,
    catalog: CatalogReference,
    name: str | None,
    run: dict[str, Any],
    reusing_recipe: Recipe | None = None,
) -> tuple[dict[str, Any], list[FeatureSet]]:
    """Without a `name`, the model is evaluated and not registered. `reusing_recipe` is `recipe`
    with the networks of an earlier version."""
    job, network_inputs = models.finetune_networks(
        reusing_recipe or recipe, catalog, run.get("time_budget")
    )
    get_engines().expects_search = True
    feature_sets = extract_all_features(job)
    search_result = models.search_classifiers(job, feature_sets)
    candidate = models.fit_model(job, search_result)
    evaluation = models.evaluate_model(job, candidate, run["synthetic"])
    feature_sets = network_inputs + feature_sets
    if name is None:
        facts = evaluation.load(candidate.model).facts
        facts["warnings"] = list(list_cautions(facts))
        return {key: facts[key] for key in ("basis", "metrics", "warnings")}, feature_sets
    decision = models.evaluate_promotion(job, name, candidate, evaluation)
    lineage = release.build_lineage(models.plan_job(recipe, catalog), job, run)
    return models.register_model(job, name, candidate, evaluation, decision, lineage), feature_sets


@flow(name="train", flow_run_name="train {name}", persist_result=False)
def train(
    data: list[str],
    workspace: str,
    name: str = "dr",
    recipe: str | dict[str, Any] = "default",
    overrides: list[str] | None = None,
    test_fraction: float | None = None,
    options: DataOptions | None = None,
    synthetic: bool = False,
    recipe_name: str | None = None,
    time_budget: float | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train, evaluate and register a model, and promote it if it passes the rule."""
    settings = load_recipe(recipe, overrides or ())
    run = get_run_metadata(recipe_name or recipe, synthetic)
    run |= {"time_budget": time_budget} if time_budget else {}
    with Engines(workspace) as engines:
        files = find_images(data, options, test_fraction, [settings])
        plan = plan_training(settings, files, name, time_budget, dry_run)
        if dry_run:
            return plan.summarize()
        catalog, crops = catalog_images(files, [settings])
        settings = plan.recipe
        registry, job = ModelRegistry(engines.workspace, name), models.plan_job(settings, catalog)
        checks.check_task(registry, job.catalog.scale)
        previous = registry.get_latest()
        run["changes"] = previous and changes.describe_changes(previous, job)
        if original := find_original(job, registry, run):
            feature_sets = extract_all_features(job)  # repairs the cache
            result = models.register_copy(settings, catalog, name, original, run)
        else:
            result, feature_sets = train_version(settings, catalog, name, run)
        result["changes"] = run["changes"]
        result["warnings"] += filter(None, [changes.warn_about_removed_images(job, registry)])
    feature_count = max((feature_set.computed_count for feature_set in feature_sets), default=0)
    return summarize_data(catalog, crops, features=feature_count) | result
