"""Resolves a recipe for the data and the hardware, and reports the plan."""

from drpipe.datasets.splits import DEFAULT_TEST_FRACTION
from drpipe.engines.session import get_engines
from drpipe.planning import estimate
from drpipe.planning.profile import DataProfile, resolve_plans
from drpipe.progress import announce
from drpipe.recipes.schema import Recipe
from drpipe.registry.checks import has_same_features
from drpipe.registry.versions import ModelRegistry
from drpipe.tasks.references import CatalogReference, ImageFiles
from drpipe.tasks.stage import log_info


def resolve_recipe(recipe: Recipe, catalog: CatalogReference) -> Recipe:
    return resolve_plans(recipe, DataProfile(catalog.load().images), get_engines())


def plan_training(
    recipe: Recipe, files: ImageFiles, name: str, time_budget: float | None, dry_run: bool
) -> estimate.RunPlan:
    engines, profile = get_engines(), DataProfile(files.listing.load().images)
    recipe = resolve_plans(recipe, profile, engines)
    is_rerun = isinstance(files.listing, CatalogReference) and has_same_features(
        ModelRegistry(engines.workspace, name), recipe
    )
    if is_rerun and not (time_budget or dry_run):  # the estimate would take longer than the run
        plan = estimate.RunPlan(recipe, len(profile.locations), {})
    else:
        fraction = DEFAULT_TEST_FRACTION if files.test_fraction is None else files.test_fraction
        plan = estimate.plan_run(engines.workspace, recipe, profile, fraction, time_budget, engines)
    log_info(text := "\n".join(plan.describe()))
    if not dry_run:
        announce(text)
    return plan
