"""Measures calibration and label review on real data, with the `fast` recipe and no engines.

    python -m benchmarks.clinic WORKSPACE RAHIM EYEPACS APTOS

The comparison of reviews needs cleanlab on the import path.
"""

import sys
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from drpipe.cache.crops import CropCache
from drpipe.compute import InlineCompute
from drpipe.datasets import ingestion
from drpipe.datasets.options import DataOptions
from drpipe.datasets.snapshot import Snapshot
from drpipe.datasets.splits import ALL_TEST
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.recalibration import refit_grader
from drpipe.jobs import cached_features
from drpipe.recipes.loading import load_recipe
from drpipe.registry import review
from drpipe.selection.search import search_and_fit
from drpipe.workspace import resolve_workspace

COMPUTE = InlineCompute("float32")
CALIBRATION_IMAGES, CALIBRATION_SEEDS = 300, 100
SWAP_COUNT, REVIEWED_ROWS, REVIEW_SEEDS = 15, 30, 10


def replace_images(job, images):
    return replace(job, catalog_uri=replace(job.catalog, images=images).save(job.workspace))


def create_training_job(workspace, path):
    recipe = load_recipe("fast")
    crops, source = CropCache(workspace, recipe.crop_size), (workspace, [path], DataOptions(), None)
    snapshot = Snapshot.from_paths(*source)
    if not (catalog := snapshot.load_catalog(crops.digest, ALL_TEST)):
        listing = ingestion.list_and_hash_images(*source)
        ingestion.fill_crops(listing.images, crops, 0, COMPUTE)
        catalog = ingestion.write_catalog(listing, crops, snapshot, ALL_TEST, COMPUTE)
    job = cached_features.create_job(workspace, catalog.uri, recipe, COMPUTE)
    cached_features.fill_all_caches(job, COMPUTE)
    return replace_images(job, catalog.images.assign(split="train"))


def compute_rates(grader, rows, outputs):
    fellows = FellowEyes.from_columns(rows["patient"], rows["eye"])
    is_referred = grader.apply(outputs, fellows)["referable"]
    is_referable = rows["label"].to_numpy() >= grader.target.referable_from
    return is_referred[is_referable].mean(), 1 - is_referred[~is_referable].mean()


def measure_calibration(model, job):
    """Calibrates on 300 images, or half of a smaller set, and tests on the other patients."""
    rows = job.training
    outputs = model.predict_outputs(cached_features.load_blocks(job, rows))
    sizes, rates = rows["group"].value_counts().sort_index(), []
    for seed in range(CALIBRATION_SEEDS):
        totals = sizes.sample(frac=1, random_state=seed).cumsum()
        groups = totals.index[totals <= min(CALIBRATION_IMAGES, len(rows) // 2)]
        is_local = rows["group"].isin(groups).to_numpy()
        grader = refit_grader(model.grader, model.grader.policy, rows[is_local], outputs[is_local])
        rates.append(compute_rates(grader, rows[~is_local], outputs[~is_local]))
    sensitivity, specificity = np.transpose(rates)
    return {
        "before": np.round(compute_rates(model.grader, rows, outputs), 2),
        "after": np.round([sensitivity.mean(), specificity.mean()], 3),
        "5-95%": np.quantile(sensitivity, [0.05, 0.95]).round(2),
        "in 0.83-0.97": np.mean((sensitivity >= 0.83) & (sensitivity <= 0.97)),
    }


def measure_review(model, job, seed):
    """The number of swapped labels among each method's first rows."""
    from cleanlab.rank import get_label_quality_scores
    from cleanlab.regression.rank import get_label_quality_scores as get_regression_scores

    images, rng = job.catalog.images.copy(), np.random.default_rng(seed)
    healthy, severe = (images.index[mask] for mask in (images["grade"] == 0, images["grade"] >= 3))
    raised = rng.choice(healthy, SWAP_COUNT - SWAP_COUNT // 2, replace=False)
    lowered = rng.choice(severe, SWAP_COUNT // 2, replace=False)
    images.loc[raised, "grade"], images.loc[lowered, "grade"] = rng.integers(3, 5, len(raised)), 0
    swapped, job = set(images.loc[[*raised, *lowered], "image"]), replace_images(job, images)
    # Without a training record, the model's own scores are not used: it has seen these images.
    rankings = {"drpipe": review.rank_labels(job, model.to_files(), COMPUTE)[0]["image"]}
    rows, labels = job.training, job.training["label"].to_numpy()
    x = scale(np.hstack([*cached_features.load_blocks(job, rows).values()], dtype=float))
    left, singular_values, _ = np.linalg.svd(x, full_matrices=False)  # lossless, and quicker to fit
    folds = job.assign_folds(rows, 5)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(5)]
    classifier = LogisticRegression(C=0.01, max_iter=200)
    probabilities = cross_val_predict(
        classifier, left * singular_values, labels, cv=splits, method="predict_proba"
    )
    scores = review.predict_out_of_fold(job, rows.assign(is_trusted=True), COMPUTE)
    qualities = {
        "cleanlab, logistic regression": get_label_quality_scores(labels, probabilities),
        "cleanlab, on drpipe's scores": get_regression_scores(labels.astype(float), scores),
    }
    rankings |= {name: rows["image"].iloc[np.argsort(q)] for name, q in qualities.items()}
    return {name: len(swapped & set(names[:REVIEWED_ROWS])) for name, names in rankings.items()}


def main(workspace, *paths):
    root, names = resolve_workspace(workspace), ("Rahim", "EyePACS", "APTOS")
    jobs = {name: create_training_job(root, path) for name, path in zip(names, paths, strict=True)}
    models = {name: search_and_fit(job, COMPUTE).model for name, job in jobs.items()}
    for source, clinic in permutations(names, 2):
        print(source, "to", clinic, measure_calibration(models[source], jobs[clinic]), flush=True)
    counts = [measure_review(models["Rahim"], jobs["Rahim"], seed) for seed in range(REVIEW_SEEDS)]
    print(pd.DataFrame(counts).agg(["min", "mean", "max"]).T)


if __name__ == "__main__":
    main(*sys.argv[1:])
