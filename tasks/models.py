"""The stages from a catalog to a registered model."""

from typing import Any

from drpipe.engines.session import get_engines
from drpipe.evaluation import external
from drpipe.finetuning import training
from drpipe.grading.model import Model
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.jobs.preflight import check_classifiers
from drpipe.recipes.schema import Recipe
from drpipe.registry import duplication, promotion, release
from drpipe.registry.archive import open_model
from drpipe.registry.candidate import Candidate
from drpipe.registry.reuse import resolve_job
from drpipe.registry.versions import ModelRegistry, Version
from drpipe.selection import search
from drpipe.spec import compute_digest
from drpipe.tasks import artifacts
from drpipe.tasks.references import CatalogReference, Evaluation, FeatureSet, SearchResult
from drpipe.tasks.stage import log_info, stage

LARGE_IMAGE_COUNT = 20_000  # from which the search needs the memory that idle Dask workers hold
LONG_TRAINING_IMAGE_COUNT = 2000  # from which restarting Dask costs less than its idle polling


def plan_job(recipe: Recipe, catalog: CatalogReference) -> Job:
    engines = get_engines()
    if (key := compute_digest(recipe, catalog.uri)) not in engines.jobs:
        engines.jobs[key] = resolve_job(
            engines.workspace, catalog.uri, recipe, engines, engines.create_output_directory
        )
    return engines.jobs[key]


def _fill_feature_cache(name: str, job: Job, all_rows: bool = False) -> FeatureSet:
    [cache] = cached_features.list_caches(job, 0, [name])
    return FeatureSet(
        cache.digest, len(cached_features.fill_all_caches(job, get_engines(), [name], all_rows))
    )


@stage("fine-tune")
def finetune_networks(
    recipe: Recipe, catalog: CatalogReference, time_budget: float | None = None
) -> tuple[Job, list[FeatureSet]]:
    """Train the recipe's networks, if it has any, on Ray Tune and on training patients only.
    Also returns the features that they read."""
    check_classifiers(recipe)
    (job := plan_job(recipe, catalog)).check_trainable()
    inputs = [_fill_feature_cache(name, job) for name in job.network_inputs]
    if len(job.training) > LONG_TRAINING_IMAGE_COUNT and job.pretrained:
        get_engines().release_dask()
    return training.train_networks(job, get_engines(), time_budget), inputs


@stage("extract", run_name="extract {name}")
def extract_features(name: str, job: Job, all_rows: bool = False) -> FeatureSet:
    """Compute one embedding or descriptor on Dask, and cache it in Zarr."""
    feature_set = _fill_feature_cache(name, job, all_rows)
    log_info(
        f"Computed {name} for {feature_set.computed_count:,} photographs; the rest were cached."
    )
    return feature_set


@stage("search")
def search_classifiers(job: Job, feature_sets: list[FeatureSet]) -> SearchResult:
    """Rank the classifiers on Ray Tune, with folds grouped by patient."""
    if len(job.training) > LARGE_IMAGE_COUNT:
        get_engines().release_dask()
    ranked = search.search_classifiers(job, get_engines())
    log_info(
        f"Best of {len(ranked)} trials on {len(feature_sets)} features: {ranked[0]['score']:.3f}."
    )
    return SearchResult.save(get_engines().create_output_directory(), ranked)


@stage("fit")
def fit_model(job: Job, search_result: SearchResult) -> Candidate:
    """Fit the best classifiers on all training patients, and calibrate them."""
    fit_result = search.fit_model(job, search_result.load(), get_engines())
    columns = "classifier", "score", "chosen", "seconds", "inputs", "params"
    rows = [{name: trial[name] for name in columns} for trial in fit_result.trials]
    artifacts.create_table(
        "trials", f"Best of {len(rows)}, out of fold: {rows[0]['classifier']}", rows
    )
    return Candidate.save(get_engines().create_output_directory(), job, fit_result)


@stage("evaluate")
def evaluate_model(job: Job, candidate: Candidate, synthetic: bool = False) -> Evaluation:
    """Grade the held-out patients, once."""
    assessment = release.evaluate_candidate(job, candidate, get_engines(), synthetic)
    artifacts.create_metrics_table(assessment.facts["metrics"], assessment.facts["basis"])
    return Evaluation.save(get_engines().create_output_directory(), assessment)


@stage("challenge")
def evaluate_promotion(
    job: Job, name: str, candidate: Candidate, evaluation: Evaluation
) -> promotion.Decision:
    """Decide whether the new version becomes the champion."""
    registry, assessment = ModelRegistry(job.workspace, name), evaluation.load(candidate.model)
    decision = promotion.evaluate_promotion(
        job, assessment, candidate.out_of_fold, registry, get_engines()
    )
    outcome = "Promote to champion" if decision.promote else "Do not promote"
    log_info(f"{outcome}: {decision.reason}.")
    champion = f"{name}:{decision.champion}" if decision.champion else "none"
    facts = {"decision": outcome, "reason": decision.reason, "champion before": champion}
    artifacts.create_facts_table("promotion", outcome, facts)
    return decision


@stage("register")
def register_model(
    job: Job,
    name: str,
    candidate: Candidate,
    evaluation: Evaluation,
    decision: promotion.Decision,
    lineage: dict[str, Any],
) -> dict[str, Any]:
    """Write an immutable version, with its report and lineage."""
    registry, assessment = ModelRegistry(job.workspace, name), evaluation.load(candidate.model)
    summary = release.register_candidate(job, registry, candidate, assessment, decision, lineage)
    log_info(f"Registered {summary['model']}:{summary['version']}. Report: {summary['report']}")
    return summary


@stage("register copy")
def register_copy(
    recipe: Recipe, catalog: CatalogReference, name: str, original: Version, run: dict[str, Any]
) -> dict[str, Any]:
    """Register the latest version again, since no input changed."""
    job = plan_job(recipe, catalog)
    summary = duplication.register_copy(job, ModelRegistry(job.workspace, name), original, run)
    log_info(f"Registered {summary['model']}:{summary['version']}, {summary['decision']}.")
    artifacts.create_metrics_table(summary["metrics"], summary["basis"])
    return summary


@stage("evaluate")
def evaluate_external_data(model: str, catalog: CatalogReference) -> dict[str, Any]:
    """Grade labelled images that the model has not trained on."""
    workspace = get_engines().workspace
    manifest, files = open_model(workspace, model)
    loaded = Model.from_files(files)
    job = Job(workspace, catalog.uri, loaded.recipe)
    summary = external.evaluate_external(job, loaded, manifest, files, get_engines())
    artifacts.create_metrics_table(summary["metrics"], "outside data")
    return summary
