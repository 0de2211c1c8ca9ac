"""Evaluates a candidate, once, and registers it with its lineage and report."""

import json
import math
import platform
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version as get_installed_version
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.bundle import LINEAGE, METRICS, REPORT
from drpipe.compute import Compute
from drpipe.datasets.rows import select_graded
from drpipe.evaluation.assessment import Assessment, compute_outcomes, get_majority_grade
from drpipe.evaluation.summary import list_cautions
from drpipe.grading.model import Files
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.registry.candidate import Candidate
from drpipe.registry.promotion import Decision
from drpipe.registry.versions import ModelRegistry, Version
from drpipe.selection import search
from drpipe.selection.trials import TrialStore
from drpipe.spec import compute_digest

PACKAGES = "drpipe numpy scikit-learn torch timm opencv-python-headless ray dask prefect zarr"


def evaluate_candidate(
    job: Job, candidate: Candidate, compute: Compute, synthetic: bool
) -> Assessment:
    if len(select_graded(job.held_out)):
        outcomes, _ = compute_outcomes(candidate.model, job, job.held_out, compute)
        basis = "held-out patients"
    else:
        ungraded = job.rows[job.rows["status"] != "graded"]
        # With a network only its unseen patients are scored; coverage must stay in proportion.
        fraction = len(candidate.out_of_fold) / len(job.training)
        ungraded = ungraded.sample(math.ceil(fraction * len(ungraded)), random_state=0)
        outcomes = pd.concat([candidate.out_of_fold, ungraded], ignore_index=True)
        outcomes["paired"], basis = outcomes["paired"].eq(True), "out-of-fold"
    majority_grade = get_majority_grade(job.training)
    return Assessment.from_outcomes(
        candidate.model,
        job,
        outcomes,
        majority_grade,
        basis=basis,
        trials=candidate.trials,
        synthetic=synthetic,
        excluded=job.excluded_count,
        warnings=_list_selection_warnings(job) + _list_reuse_warnings(job),
    )


def _list_reuse_warnings(job: Job) -> list[str]:
    return [
        f"The networks of {title} have no record of their training images, so drpipe cannot check "
        "overlap with them. If they learned from these patients, the figures are optimistic."
        for title in (job.reused.unverified if job.reused else ())
    ]


def _get_validation_record(job: Job) -> TrialStore:
    return TrialStore(job.workspace / "comparisons")


def record_validation_images(job: Job) -> None:
    """Adds the job's training images to those on which a sweep has chosen."""
    record = _get_validation_record(job)
    record.write_photographs({*(record.read_photographs() or ()), *job.training["sha256"]})


def _list_selection_warnings(job: Job) -> list[str]:
    validated = _get_validation_record(job).read_photographs() or set()
    if not (count := job.held_out["sha256"].isin(validated).sum()):
        return []
    return [
        f"{count:,} of the test images took part in choosing settings, in a sweep or comparison "
        "with a smaller test fraction. If this recipe came from it, the figures are optimistic."
    ]


def get_initial_checksums(job: Job) -> dict[str, str]:
    return {name: file.sha256 for name, file in {**job.weights, **job.pretrained}.items()}


def compute_inputs_digest(job: Job) -> str:
    """Equal for two runs with the same data, splits, recipe, code versions and starting weights."""
    versions = [spec.version for spec in job.recipe.features.values()]
    versions += [entry.classifier_type.version for entry in job.recipe.classifiers.values()]
    return compute_digest(
        job.catalog.digest,
        job.recipe,
        versions,
        get_initial_checksums(job),
        get_installed_version("drpipe"),
    )


def get_package_versions() -> dict[str, str]:
    return {package: get_installed_version(package) for package in PACKAGES.split()}


def compute_conditions_digest(job: Job, run: dict[str, Any]) -> str:
    """Equal for two runs that make the same model and the same report."""
    caches = [job.crops.digest, *(cache.digest for cache in cached_features.list_caches(job))]
    reuse = job.reused and job.reused.digest, run.get("network_training_images")
    method = (
        compute_inputs_digest(job),
        reuse,
        run["recipe_name"],
        run.get("synthetic"),
        search.VERSION,
        *filter(None, [run.get("time_budget")]),  # whose deadline may have stopped the training
    )
    numerics = job.precision, get_package_versions()
    return compute_digest(UPath(job.catalog_uri).name, method, caches, numerics)


def build_lineage(initial_job: Job, job: Job, run: dict[str, Any]) -> dict[str, Any]:
    """`initial_job` is the job before its networks were trained."""
    recipe = initial_job.recipe.model_dump(mode="json")
    for name, spec in job.recipe.networks.items():
        if spec.max_steps:  # so that the recipe reproduces a training that its time budget stopped
            recipe["features"][name]["max_steps"] = spec.max_steps
    return {
        "network_training_images": len(job.training),
        **run,
        "reused": job.reused_features,
        "task": job.catalog.scale,
        "inputs": compute_inputs_digest(initial_job),
        "conditions": compute_conditions_digest(initial_job, run),
        "catalog": job.catalog_uri.removeprefix(f"{job.workspace}/"),
        "catalog_digest": job.catalog.digest,
        "data": job.catalog.summarize_for_sharing(),
        "training_images": len(job.training),
        "commonest_grade": get_majority_grade(job.training),
        "recipe": recipe,
        "learning_curves": job.learning_curves,
        "weights": {name: file.sha256 for name, file in job.weights.items()},
        "initial_weights": get_initial_checksums(initial_job),
        "crop_cache": job.crops.digest,
        "feature_caches": [
            cache.digest
            for copy_index in range(job.recipe.copies + 1)
            for cache in cached_features.list_caches(job, copy_index)
        ],
        "precision": job.precision,
        "python": platform.python_version(),
        "packages": get_package_versions(),
    }


def get_report_directory(workspace: UPath, version: Version) -> UPath:
    return workspace / "reports" / f"{version.name}-{version.number}"


def publish_version(
    registry: ModelRegistry,
    build_files: Callable[[int], Files],
    facts: dict[str, Any],
    decision: Decision,
    lineage: dict[str, Any],
) -> tuple[Version, dict[str, Any]]:
    """Registers the files, moves the champion if so decided, and returns a summary. A retry
    within the same flow run completes the earlier attempt, with the decision that it stored."""
    public_facts = {
        key: facts[key] for key in ("basis", "metrics", "shortcut", "warnings", "synthetic")
    }
    scalars = {k: v for k, v in facts["metrics"].items() if not isinstance(v, dict | list)}
    metadata = {key: lineage[key] for key in ("task", "inputs", "conditions")}
    metadata |= {"recipe": lineage["recipe_name"], "metrics": scalars, "decision": asdict(decision)}
    metadata["features"] = compute_digest(lineage["recipe"]["features"])
    # Prefect reuses the id when a whole flow run is retried, by which time its inputs may differ.
    run_id = lineage.get("flow_run")
    idempotency_key = (
        compute_digest(run_id, lineage["inputs"], lineage["conditions"]) if run_id else None
    )
    version = registry.register(build_files, public_facts | metadata, idempotency_key)
    decision = Decision(**version.manifest["decision"])
    promoted = decision.promote and registry.replace_champion(
        decision.champion, version.number, decision.reason
    )
    lost_race = decision.promote and not promoted
    return version, {
        "model": version.name,
        "version": version.number,
        "task": lineage["task"],
        "champion": promoted,
        "decision": "another run changed the champion meanwhile" if lost_race else decision.reason,
        **public_facts,
        "report": str(version.directory / REPORT),
    }


def register_candidate(
    job: Job,
    registry: ModelRegistry,
    candidate: Candidate,
    assessment: Assessment,
    decision: Decision,
    lineage: dict[str, Any],
) -> dict[str, Any]:
    files = candidate.shareable_files
    return register_model_files(job, registry, files, assessment, decision, lineage)


def register_model_files(
    job: Job,
    registry: ModelRegistry,
    files: Files,
    assessment: Assessment,
    decision: Decision,
    lineage: dict[str, Any],
) -> dict[str, Any]:
    cases = assessment.build_error_cases()

    def build_files(number: int) -> Files:
        return files | {
            LINEAGE: json.dumps(lineage, indent=1).encode(),
            METRICS: json.dumps(assessment.facts["metrics"], indent=1).encode(),
            REPORT: assessment.render_report(f"{registry.name}:{number}", lineage),
        }

    facts = assessment.facts | {"warnings": list(list_cautions(assessment.facts))}
    version, summary = publish_version(registry, build_files, facts, decision, lineage)
    return summary | assessment.write_private_files(
        get_report_directory(job.workspace, version), str(version), cases
    )
