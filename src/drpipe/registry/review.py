"""Ranks labels by how far they are from a prediction that could not have learned them."""

from typing import Any

import numpy as np
import pandas as pd

from drpipe.classifiers.gram import GramMatrix
from drpipe.classifiers.kernel_machine import KernelSolver
from drpipe.classifiers.projection import apply_projection, fit_projection
from drpipe.classifiers.ridge import Ridge
from drpipe.compute import Compute
from drpipe.datasets.catalog import CONFLICT_REASON
from drpipe.datasets.rows import select_graded
from drpipe.errors import InputError
from drpipe.evaluation.assessment import compute_outcomes
from drpipe.evaluation.overlap import has_complete_record
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.model import Files, Model
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.progress import track_progress
from drpipe.recipes.loading import load_recipe
from drpipe.recipes.schema import Recipe
from drpipe.registry.calibrated import find_seen_rows, read_scorer_record
from drpipe.targets import Target

FOLD_COUNT = 10
MIN_REGRESSION_ROWS = 20  # for a further predictor's weight to be fitted
LARGE_GAP = 2  # grades
# For a model whose features are all trained: they would reproduce the labels under review.
FALLBACK_RECIPE = "fast"
RIDGE = Ridge(gamma=0.3, penalty=0.3)


def _create_frozen_job(job: Job, model: Model, compute: Compute) -> Job:
    inputs = {name for member in model.members for name in member.classifier.config.inputs}
    features = {
        name: spec
        for name, spec in model.recipe.features.items()
        if name in inputs and name not in model.recipe.learned
    }
    recipe = Recipe.model_validate(
        {
            "features": features or load_recipe(FALLBACK_RECIPE).features,
            "classifiers": {"ridge": {"kind": RIDGE.kind}},
            "min_crop_size": model.recipe.crop_size,
            **model.recipe.model_dump(include={"pca", "seed"}),
        }
    )
    weights = {name: file for name, file in model.weights.items() if name in features}
    return cached_features.create_job(job.workspace, job.catalog_uri, recipe, compute, weights)


def predict_out_of_fold(job: Job, rows: pd.DataFrame, compute: Compute) -> np.ndarray:
    """Each row's score from a regression on the `is_trusted` rows of other patients."""
    cached_features.fill_caches(job, rows, compute)
    recipe, search = job.recipe, job.recipe.search
    blocks = [*cached_features.load_blocks(job, rows).values()]
    # The projection and the kernel use no label, so all folds share them.
    x = apply_projection(fit_projection(blocks, recipe.pca, recipe.seed), blocks)
    gram = GramMatrix.compute(x, search.exact_rows, search.landmarks, recipe.seed)
    del blocks, x
    solver = KernelSolver(RIDGE, gram, len(job.catalog.target.grades))
    labels, groups = rows["label"].to_numpy(int), pd.factorize(rows["group"])[0]
    folds, scores = job.assign_folds(rows, FOLD_COUNT), np.zeros(len(rows))
    advance = track_progress("Cross-validation", len(np.unique(folds)), "folds")
    for fold in np.unique(folds):
        train = np.flatnonzero((folds != fold) & rows["is_trusted"].to_numpy())
        solution = solver.fit(train, labels[train], np.ones(len(train)), groups[train])
        scores[folds == fold] = solver.predict(np.flatnonzero(folds == fold), solution)[:, 0]
        advance(1)
    return scores


def _add_predictor(expected: np.ndarray, predictor: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where `predictor` is not NaN, the least-squares fit of `labels` on it and `expected`."""
    if (is_known := ~np.isnan(predictor)).sum() < MIN_REGRESSION_ROWS:
        return expected
    x = np.column_stack([expected, predictor, np.ones(len(labels))])
    return np.where(is_known, x @ np.linalg.lstsq(x[is_known], labels[is_known])[0], expected)


def _describe_disagreement(label: int, grade: int, fellow_label: float, target: Target) -> str:
    reasons, names = [], target.grades
    if grade != label:
        reasons.append(f"labelled {names[label]}, graded {names[grade]}")
        if (label >= target.referable_from) != (grade >= target.referable_from):
            reasons.append("the referral differs")
    if abs(label - fellow_label) >= min(LARGE_GAP, len(names) - 1):
        reasons.append(f"the fellow eye is labelled {names[int(fellow_label)]}")
    return "; ".join(reasons) or "agrees with the label"


def _score_labels(job: Job, rows: pd.DataFrame, files: Files, compute: Compute) -> pd.DataFrame:
    """The `grade`, `priority` and `reason` of each row."""
    model, labels = Model.from_files(files), rows["label"].to_numpy(int)
    scores = predict_out_of_fold(_create_frozen_job(job, model, compute), rows, compute)
    if has_complete_record(files):  # otherwise the model may have memorised any of these labels
        unseen = rows[~find_seen_rows(rows, read_scorer_record(files), job, compute)]
        if len(unseen) >= MIN_REGRESSION_ROWS:
            outcomes, _ = compute_outcomes(model, job, unseen, compute)
            scores = _add_predictor(
                scores, outcomes["score"].reindex(rows.index).to_numpy(), labels
            )
    grades = model.grader.policy.calibrate(scores, labels).predict_grades(scores)
    trusted_labels = np.where(rows["is_trusted"], labels, np.nan)
    fellows = FellowEyes.from_columns(rows["patient"], rows["eye"])
    fellow_labels = fellows.get_fellow_scores(trusted_labels)
    reasons = [
        _describe_disagreement(label, grade, fellow_label, model.grader.target)
        for label, grade, fellow_label in zip(labels, grades, fellow_labels, strict=True)
    ]
    priority = np.abs(labels - _add_predictor(scores, fellow_labels, labels))
    return pd.DataFrame({"grade": grades, "priority": priority, "reason": reasons}, rows.index)


def rank_labels(job: Job, files: Files, compute: Compute) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A label table with a row for every image of the job's catalog, and its counts."""
    images, target = job.catalog.images, job.catalog.target
    is_conflict = images["reason"].str.startswith(CONFLICT_REASON)
    rows = images.rename(columns={"grade": "label"}).assign(
        is_trusted=~is_conflict,
        status=np.where((images["status"] == "used") | is_conflict, "graded", "rejected"),
    )
    rows = select_graded(rows)
    trusted = rows[rows["is_trusted"]]
    if trusted["group"].nunique() < FOLD_COUNT or trusted["label"].nunique() < 2:
        raise InputError(
            f"A review needs {FOLD_COUNT} or more patients and two or more grades, and the data "
            f"has {trusted['group'].nunique()} and {trusted['label'].nunique()}. Add images."
        )
    scored = _score_labels(job, rows, files, compute).reindex(images.index)
    # The largest possible distance is one less than the number of grades.
    priority = scored["priority"].clip(upper=len(target.grades) - 1) + is_conflict * len(
        target.grades
    )
    label, grade = images["grade"].astype(str), scored["grade"].astype("Int64")
    if not target.is_builtin:
        names = dict(enumerate(target.grades))  # a user's own grades may be other numbers
        label, grade = images["grade"].map(names), grade.map(names).astype("string")
    label = label.where(images["grade"] >= 0, "")
    # --labels merges all paths into one source, in which ids must stay distinct.
    prefix = r"^[^/]*/" if len(job.catalog.sources) == 1 else "^"
    table = pd.DataFrame(
        {
            "image": images["image"],
            "label": label.mask(images["reason"] == "labelled ungradable", "ungradable"),
            "grade": grade,
            "reason": images["reason"].mask(images["status"] == "used", scored["reason"]),
            "priority": priority.round(3),
            "patient": images["patient"].str.replace(prefix, "", regex=True),
            "eye": images["eye"],
        }
    )
    if (images["official"] != "").any():
        table["split"] = images["official"]
    gaps = (scored["grade"] - images["grade"])[~is_conflict].abs()
    counts = {
        "rows": len(table),
        "conflicting_copies": int(is_conflict.sum()),
        "disagreements": int((gaps > 0).sum()),
        "large_disagreements": int((gaps >= LARGE_GAP).sum()),
    }
    return table.sort_values("priority", ascending=False, kind="stable", ignore_index=True), counts
