"""Whether a new version becomes the champion."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from drpipe.bundle import DamagedModelError
from drpipe.compute import Compute
from drpipe.datasets.rows import select_graded
from drpipe.datasets.withdrawals import list_withdrawn_hashes
from drpipe.errors import InputError
from drpipe.evaluation.assessment import Assessment, compute_outcomes
from drpipe.evaluation.metrics import compute_headline_metrics
from drpipe.evaluation.overlap import (
    find_overlap,
    has_complete_record,
    read_training_record,
    restore_keypoints,
)
from drpipe.evaluation.summary import WIDE, is_above_chance
from drpipe.grading.model import Files, Model
from drpipe.jobs.job import Job
from drpipe.recipes.schema import Recipe
from drpipe.registry.versions import CHAMPION, ModelRegistry, Version
from drpipe.registry.withdrawn import count_withdrawn_images

# By how much a challenger may trail the best of the champions before it.
MARGINS = {"qwk": 0.01, "sensitivity": 0.02, "specificity": 0.03, "coverage": 0.01}
_TITLES = {"qwk": "QWK"}
GUESSING_REASON = "no better than guessing the commonest grade"
MIN_COMMON_IMAGES = 10  # held-out images that neither model trained on
MIN_NEW_IMAGES = 20  # new or relabelled images, for their labels to be tested


@dataclass(frozen=True)
class Decision:
    promote: bool
    reason: str
    champion: int | None = None  # the version that was challenged
    # For each metric, the net loss since the best champion among this version's predecessors.
    deficits: dict[str, float] = field(default_factory=dict)


def _compute_metrics(outcomes: pd.DataFrame, assessment: Assessment) -> dict[str, Any]:
    return compute_headline_metrics(outcomes, assessment.model.grader.target)


def _beats_baseline(assessment: Assessment, out_of_fold: pd.DataFrame) -> bool:
    """The baseline's QWK is 0. If the test set is too small, out-of-fold results decide."""
    held_out = assessment.facts["metrics"]
    if is_above_chance(held_out):
        return True
    return (held_out["qwk"] or 0) > WIDE and is_above_chance(
        _compute_metrics(out_of_fold, assessment)
    )


def check_minimum_metrics(recipe: Recipe, metrics: dict[str, Any]) -> str | None:
    """The reason why `metrics` fail `recipe.promotion`, if they do. An undefined metric fails."""
    minimums = recipe.promotion.model_dump(exclude_none=True) if recipe.promotion else {}
    failures = [
        f"{_TITLES.get(name, name)} is {'undefined' if value is None else format(value, '.3f')}, "
        f"and promotion.{key} is {minimum:g}"
        for key, minimum in minimums.items()
        if (value := metrics[(name := key.removeprefix("min_"))]) is None or value < minimum - 1e-9
    ]
    return f"below the recipe's minimum: {'; '.join(failures)}" if failures else None


def _reuses_withdrawn_images(job: Job) -> bool:
    if not job.reused or (record := job.reused.read_training_record()).empty:
        return False
    return bool(record["sha256"].isin(list_withdrawn_hashes(job.workspace)).any())


def _get_new_label_outcomes(
    job: Job, out_of_fold: pd.DataFrame, files: Files, compute: Compute
) -> pd.DataFrame:
    """Results for the training images that the champion did not learn with their present label.
    Those that a network has since learned have no out-of-fold result, and get the champion's."""
    known = pd.MultiIndex.from_frame(read_training_record(files)[["sha256", "label"]])
    new_rows = job.training[
        ~pd.MultiIndex.from_frame(job.training[["sha256", "label"]]).isin(known)
    ]
    parts = [out_of_fold[out_of_fold["location"].isin(new_rows["location"])]]
    if len(learned := new_rows[~new_rows["location"].isin(out_of_fold["location"])]):
        parts.append(compute_outcomes(Model.from_files(files), job, learned, compute)[0])
    return pd.concat(parts, ignore_index=True)


def _detect_scrambled_labels(
    new_rows: pd.DataFrame, assessment: Assessment, champion: Version
) -> str | None:
    """Scrambled labels may cost the model little, but show in their batch's own score."""
    if len(new_rows) < MIN_NEW_IMAGES or new_rows["label"].nunique() < 2:
        return None
    metrics = _compute_metrics(new_rows, assessment)
    champion_qwk = champion.manifest["metrics"]["qwk"] or 0
    low, high = metrics["intervals"]["qwk"] or (0, 0)
    if high < champion_qwk / 2 or (low <= 0 and high < champion_qwk):
        return (
            f"the labels of {len(new_rows)} new or relabelled images look scrambled: "
            f"out-of-fold QWK on them is {metrics['qwk']:.3f}, "
            f"against the champion's {champion_qwk:.3f}"
        )
    return None


def _challenge_champion(
    job: Job, assessment: Assessment, out_of_fold: pd.DataFrame, champion: Version, compute: Compute
) -> Decision:
    files, must_replace = champion.read_files(), count_withdrawn_images(job.workspace, champion)
    if not (has_complete_record(files) or must_replace):
        raise InputError(f"{champion} comes from an export, which lists no training images")
    seen = restore_keypoints(read_training_record(files), job.crops, compute)
    new_rows = _get_new_label_outcomes(job, out_of_fold, files, compute)
    if reason := _detect_scrambled_labels(new_rows, assessment, champion):
        return Decision(False, reason, champion.number)
    if must_replace:
        reason = f"it replaces {champion}, which learned from withdrawn patients"
        return Decision(True, reason, champion.number)
    common = job.held_out[~find_overlap(job.rows, seen)[job.rows["held_out"]].to_numpy()]
    champion_outcomes = compute_outcomes(Model.from_files(files), job, common, compute)[0]
    return _compare_outcomes(
        assessment.outcomes.loc[common.index], champion_outcomes, assessment, champion
    )


def _compare_outcomes(
    outcomes: pd.DataFrame,
    champion_outcomes: pd.DataFrame,
    assessment: Assessment,
    champion: Version,
) -> Decision:
    """Coverage counts every image. The other metrics count those that both models graded."""
    tables = outcomes, champion_outcomes
    shared = select_graded(outcomes).index.intersection(select_graded(champion_outcomes).index)
    if len(shared) < MIN_COMMON_IMAGES:
        reason = f"only {len(shared)} held-out images are new to, and graded by, it and {champion}"
        return Decision(False, reason, champion.number)
    challenger_metrics, champion_metrics = (
        _compute_metrics(table.loc[shared], assessment)
        | {"coverage": len(select_graded(table)) / len(table)}
        for table in tables
    )
    if any(
        metrics[name] is None
        for name in MARGINS
        for metrics in (challenger_metrics, champion_metrics)
    ):
        reason = f"the held-out images cannot compare it with {champion}: all or none are referable"
        return Decision(False, reason, champion.number)
    inherited = get_deficits(champion)
    deficits = {
        name: max(0.0, inherited.get(name, 0.0) + champion_metrics[name] - challenger_metrics[name])
        for name in MARGINS
    }
    exceeded = [name for name, margin in MARGINS.items() if deficits[name] > margin + 1e-9]
    reason = (
        f"{'worse' if exceeded else 'no worse'} than {champion} on {len(shared)} held-out images: "
        + ", ".join(
            f"{_TITLES.get(name, name)} {challenger_metrics[name]:.3f} "
            f"against {champion_metrics[name]:.3f}"
            for name in MARGINS
        )
        + "".join(
            f"; {champion} already trails an earlier champion by {inherited[name]:.3f} in "
            f"{_TITLES.get(name, name)}"
            for name in exceeded
            if inherited.get(name)
        )
    )
    return Decision(not exceeded, reason, champion.number, {} if exceeded else deficits)


def get_deficits(version: Version) -> dict[str, float]:
    """Empty for a version that was promoted manually, which thus becomes the new baseline."""
    return dict(version.manifest["decision"].get("deficits", {}))


def evaluate_promotion(
    job: Job,
    assessment: Assessment,
    out_of_fold: pd.DataFrame,
    registry: ModelRegistry,
    compute: Compute,
) -> Decision:
    number = registry.get_aliases().get(CHAMPION)
    if not _beats_baseline(assessment, out_of_fold):
        return Decision(False, GUESSING_REASON, number)
    if reason := check_minimum_metrics(job.recipe, assessment.facts["metrics"]):
        return Decision(False, reason, number)
    if _reuses_withdrawn_images(job):
        return Decision(False, "its reused networks learned from withdrawn patients", number)
    if number is None:
        return Decision(True, "the first version that is better than guessing")
    try:
        return _challenge_champion(
            job, assessment, out_of_fold, registry.get_version(number), compute
        )
    except (DamagedModelError, InputError) as error:  # also if its plugin is missing or newer
        return Decision(False, f"the champion cannot be compared. {error}", number)
