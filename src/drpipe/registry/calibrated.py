"""A version whose grader is refitted on a clinic's images. Its features and classifier are kept."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from drpipe.bundle import LINEAGE, TRIALS, Manifest
from drpipe.classifiers.classifier import Arrays
from drpipe.compute import Compute
from drpipe.datasets.rows import get_locations, select_graded
from drpipe.datasets.withdrawals import list_withdrawn_hashes
from drpipe.errors import InputError
from drpipe.evaluation import overlap
from drpipe.evaluation.assessment import Assessment, compute_outcomes, get_majority_grade
from drpipe.evaluation.metrics import compute_headline_metrics
from drpipe.evaluation.summary import is_above_chance
from drpipe.grading import recalibration
from drpipe.grading.familiarity import fit_familiarity, sample_probe_rows
from drpipe.grading.model import UNFAMILIAR, Files, Model, build_results
from drpipe.jobs.cached_features import create_job, fill_caches, load_blocks
from drpipe.jobs.job import Job
from drpipe.registry import promotion, release
from drpipe.registry.archive import open_model
from drpipe.registry.checks import check_task
from drpipe.registry.promotion import Decision
from drpipe.registry.versions import ModelRegistry
from drpipe.registry.withdrawn import count_champion_withdrawn_images, list_withdrawal_warnings
from drpipe.spec import compute_digest

BASIS, FOLD_COUNT = "cross-validated", 10
SEEN_REASON = "seen in training: the source model learned from this image or its patient"


def _predict_outputs(model: Model, job: Job, compute: Compute) -> tuple[pd.DataFrame, np.ndarray]:
    """`job.rows` with the model's refusals, and the classifier's outputs for the graded ones."""
    # Without a paired calibration or cut points, a grader returns the classifier's own outputs.
    policy = model.grader.policy.model_copy(update={"grade_by": "vote"})
    identity = model.grader.model_copy(update={"policy": policy, "paired": None})
    outcomes, _ = compute_outcomes(replace(model, grader=identity), job, job.rows, compute)
    outputs = select_graded(outcomes)[["score", "grade"]].assign(unfamiliar=0).to_numpy(float)
    # These images become the reference for the flag.
    flags = outcomes["flags"].str.replace(f";?{UNFAMILIAR}", "", regex=True)
    return outcomes[job.rows.columns].assign(flags=flags), outputs


def _refit_familiarity(
    model: Model, job: Job, graded: pd.DataFrame, compute: Compute
) -> dict[str, Arrays]:
    rows = graded.iloc[sample_probe_rows(len(graded), seed := model.recipe.seed)]
    sides = job.crops.get_retina_sides(get_locations(rows), compute).values()
    if max(sides) > (model.resolution or np.inf):
        job = replace(job, resolution=model.resolution)
    fill_caches(job, rows, compute, names=model.familiarity)
    probes = load_blocks(job, rows, names=model.familiarity)
    return fit_familiarity(probes, pd.factorize(rows["group"])[0], seed)


def fit_calibration(
    source: Model, job: Job, sensitivity: float, compute: Compute, note: str = ""
) -> tuple[Model, pd.DataFrame]:
    """The model fitted on all of `job.rows`, and their outcomes from graders that were fitted on
    the other folds. `note` is appended to the error for too few patients."""
    policy = source.grader.policy.model_copy(update={"sensitivity": sensitivity})
    # Checked before extraction, which is slow, and again without the images that the model refuses.
    recalibration.check_sample_size(job.training["label"], job.training["group"], policy, note)
    rows, outputs = _predict_outputs(source, job, compute)
    graded = select_graded(rows)
    if refused_count := len(job.training) - len(graded):
        note += f" The model refuses {refused_count:,} images; `drpipe evaluate` gives the reasons."
    recalibration.check_sample_size(graded["label"], graded["group"], policy, note)
    folds, results = job.assign_folds(graded, FOLD_COUNT), [rows.drop(graded.index)]
    for is_scored in (folds == fold for fold in np.unique(folds)):
        grader = recalibration.refit_grader(
            source.grader, policy, graded[~is_scored], outputs[~is_scored]
        )
        results.append(build_results(grader, graded[is_scored], outputs[is_scored]))
    outcomes = pd.concat(results).sort_index()
    model = replace(
        source,
        recipe=source.recipe.model_copy(update={"sensitivity": sensitivity}),
        grader=recalibration.refit_grader(source.grader, policy, graded, outputs),
        familiarity=_refit_familiarity(source, job, graded, compute),
    )
    return model, outcomes.assign(paired=outcomes["paired"].eq(True))


def read_scorer_record(files: Files) -> pd.DataFrame | None:
    """The images that the features and the classifier learned from; None for an export. Those of
    an earlier calibration are left out, as they affect no score."""
    if overlap.TRAINING_RECORD_FILE not in files:
        return None
    record = overlap.read_training_record(files)
    return record[record["inherited"]] if "calibration" in json.loads(files[LINEAGE]) else record


def find_seen_rows(
    rows: pd.DataFrame, record: pd.DataFrame | None, job: Job, compute: Compute
) -> pd.Series:
    if record is None or record.empty:
        return pd.Series(False, rows.index)
    return overlap.find_overlap(rows, overlap.restore_keypoints(record, job.crops, compute))


def _create_calibration_job(job: Job, is_seen: pd.Series, source: Model, compute: Compute) -> Job:
    """On a copy of the catalog in which the seen images are rejected and the rest are `train`."""
    images = job.catalog.images.copy()
    images["split"] = images["split"].mask(images["split"] != "", "train")
    seen_index = job.catalog.assessable.index[is_seen.to_numpy()]
    columns = ["status", "reason", "verdict", "split"]
    images.loc[seen_index, columns] = "rejected", SEEN_REASON, "", ""
    catalog_uri = replace(job.catalog, images=images).save(job.workspace)
    return create_job(job.workspace, catalog_uri, source.recipe, compute, source.weights)


def _decide_promotion(
    job: Job, registry: ModelRegistry, assessment: Assessment, record: pd.DataFrame, title: str
) -> Decision:
    """The margins of the promotion rule do not apply: a lower sensitivity may be the purpose."""
    number, metrics = registry.get_target(), assessment.facts["metrics"]
    if not is_above_chance(metrics):
        return Decision(False, promotion.GUESSING_REASON, number)
    if reason := promotion.check_minimum_metrics(assessment.model.recipe, metrics):
        return Decision(False, reason, number)
    if record["sha256"].isin(list_withdrawn_hashes(job.workspace)).any():
        return Decision(False, f"{title} learned from withdrawn patients", number)
    if number and not count_champion_withdrawn_images(job.workspace, registry):
        champion = registry.get_version(number)
        if not json.loads(champion.read_files()[LINEAGE]).get("calibrated_from"):
            return Decision(False, f"the champion {champion} is no calibration", number)
    return Decision(True, f"calibrated from {title}", number)


def compute_scorer_digest(manifest: Manifest) -> str:
    """Identifies a source model's arrays, under any name and in any workspace."""
    files = manifest["files"]
    return compute_digest({name: files[name] for name in files if name.endswith(".safetensors")})


def register_calibration(
    job: Job,
    reference: str,
    registry: ModelRegistry,
    sensitivity: float | None,
    run: dict[str, Any],
    compute: Compute,
) -> dict[str, Any]:
    """`job` has the clinic's catalog. `reference` is MODEL:VERSION or an exported file."""
    manifest, files = open_model(job.workspace, reference)
    title, source_lineage = f"{manifest['name']}:{manifest['version']}", json.loads(files[LINEAGE])
    source, inherited = Model.from_files(files), read_scorer_record(files)
    check_task(registry, manifest["task"])
    is_seen = find_seen_rows(job.rows, inherited, job, compute)
    if is_seen.all():
        raise InputError(
            f"{title} was trained on all {len(is_seen):,} images here, or on their patients, so "
            "its scores for them are overfitted. Calibrate on patients that it has not seen."
        )
    job, seen_count = _create_calibration_job(job, is_seen, source, compute), int(is_seen.sum())
    sensitivity = sensitivity or source.recipe.sensitivity
    note = f" {seen_count:,} images are left out, as {title} trained on them." if seen_count else ""
    model, outcomes = fit_calibration(source, job, sensitivity, compute, note)
    before, _ = compute_outcomes(source, job, job.rows, compute)

    record = overlap.build_training_record(job.training).assign(inherited=False)
    if inherited is not None:
        record = pd.concat([record, inherited.assign(inherited=True)])
    is_complete, graded = overlap.has_complete_record(files), select_graded(outcomes)
    referable_count, _ = recalibration.count_patients(
        graded["label"], graded["group"], model.grader.policy
    )
    assessment = Assessment.from_outcomes(
        model,
        job,
        outcomes,
        get_majority_grade(job.training),
        basis=BASIS,
        trials=json.loads(files[TRIALS]),
        synthetic=manifest["synthetic"],
        excluded=seen_count,
        warnings=[] if is_complete else [overlap.UNCHECKED_WARNING],
    )
    calibration: dict[str, Any] = {
        "source": title,
        "reference": reference,
        "scorer": compute_scorer_digest(manifest),
        "sensitivity": sensitivity,
        "images": len(graded),
        "referable_patients": referable_count,
        "expected_sensitivity": recalibration.estimate_sensitivity_range(
            referable_count, sensitivity
        ),
        "before": compute_headline_metrics(before, source.grader.target),
    }
    run = run | {"recipe_name": "calibrated", "synthetic": manifest["synthetic"]}
    lineage = release.build_lineage(job, job, run)
    lineage |= {
        "inputs": compute_digest(lineage["inputs"], calibration["scorer"], sensitivity),
        "conditions": compute_digest(lineage["conditions"], calibration["scorer"], sensitivity),
        "recipe": model.recipe.model_dump(mode="json"),
        "training_images": source_lineage["training_images"],
        "network_training_images": None,
        "calibrated_from": title,
        "calibration": calibration,
        overlap.PARTIAL_RECORD_KEY: not is_complete,
    }
    model_files = model.to_files() | {
        overlap.TRAINING_RECORD_FILE: record.to_parquet(index=False),
        TRIALS: files[TRIALS],
    }
    decision = _decide_promotion(job, registry, assessment, record, title)
    summary = release.register_model_files(
        job, registry, model_files, assessment, decision, lineage
    )
    summary["warnings"] += list_withdrawal_warnings(job.workspace, registry)
    after = {key: assessment.facts["metrics"][key] for key in calibration["before"]}
    details = ("source", "sensitivity", "referable_patients", "expected_sensitivity", "before")
    return (
        summary
        | {key: calibration[key] for key in details}
        | {"after": after, "excluded": seen_count}
    )
