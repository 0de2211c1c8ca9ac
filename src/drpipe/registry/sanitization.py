"""What an export contains. Files and keys are allowlisted, so new ones are private by default."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
import scipy

from drpipe.bundle import LINEAGE, METRICS, Manifest
from drpipe.errors import InputError
from drpipe.evaluation.overlap import TRAINING_RECORD_FILE
from drpipe.grading.familiarity import EXPECTED_FRACTION
from drpipe.grading.model import Files, Member, Model
from drpipe.recipes.schema import Recipe
from drpipe.registry.versions import Version

MANIFEST_KEYS = "name version created task recipe basis metrics shortcut synthetic"
LINEAGE_KEYS = (
    "recipe_name flow_run synthetic task training_images commonest_grade recipe weights "
    "precision python packages calibrated_from"
)
DATA_KEYS = "images scale patients grades splits"
MIN_CLUSTER_SIZE = 8  # reference images in one centroid
LIMIT_FOLDS = 4


def _select_keys(record: dict[str, Any], keys: str) -> dict[str, Any]:
    return {key: record[key] for key in keys.split() if key in record}


def _sanitize_member(member: Member, recipe: Recipe, title: str) -> Member:
    config = member.classifier.config
    invertible = [name for name in config.inputs if recipe.features[name].is_invertible]
    try:
        arrays = config.build_classifier().sanitize(member.classifier.arrays, invertible)
    except InputError as error:
        raise InputError(
            f"Cannot export {title}: its classifier {config.name!r} ({config.kind}) {error}"
        ) from error
    return replace(member, classifier=replace(member.classifier, arrays=arrays))


def _compute_centroids(rows: np.ndarray) -> np.ndarray:
    """Microaggregation: averages the tightest MIN_CLUSTER_SIZE rows, until too few remain."""
    distances = scipy.spatial.distance.cdist(rows, rows, "sqeuclidean")
    remaining = np.arange(len(rows))
    clusters = []
    while len(remaining) >= 2 * MIN_CLUSTER_SIZE:
        block = distances[np.ix_(remaining, remaining)]
        center = np.sort(block)[:, :MIN_CLUSTER_SIZE].sum(1).argmin()
        nearest = np.argsort(block[center])[:MIN_CLUSTER_SIZE]
        clusters.append(remaining[nearest])
        remaining = np.delete(remaining, nearest)
    # The remaining rows are outliers, whose centroid would resemble no training image.
    return np.array([rows[cluster].mean(0) for cluster in clusters or [remaining]])


def _sanitize_familiarity(data: bytes, fraction: float) -> bytes:
    """Replaces the reference images by centroids, with the limit that `fraction` of them exceed
    when they are held out."""
    arrays = safetensors.numpy.load(data)
    rows = arrays["references"]
    folds = np.arange(len(rows)) % LIMIT_FOLDS
    distances = [
        scipy.spatial.distance.cdist(
            rows[folds == fold], _compute_centroids(rows[folds != fold]), "sqeuclidean"
        ).min(1)
        for fold in np.unique(folds)
    ]
    limit = np.quantile(np.concatenate(distances), [1 - fraction]) / rows.shape[1]
    return safetensors.numpy.save(arrays | {"references": _compute_centroids(rows), "limit": limit})


def sanitize_manifest(manifest: Manifest) -> Manifest:
    return _select_keys(manifest, MANIFEST_KEYS)


def sanitize_files(version: Version) -> Files:
    """Raises InputError if the classifier needs training images' grades or thumbnails."""
    files = version.read_files()
    if TRAINING_RECORD_FILE not in files:  # an imported version is already sanitized
        return files
    model = Model.from_files(files)
    members = [_sanitize_member(member, model.recipe, str(version)) for member in model.members]
    model_files = replace(model, members=members).to_files()
    names = [name for name in model_files if name.startswith("familiarity")]
    for name in names:
        model_files[name] = _sanitize_familiarity(model_files[name], EXPECTED_FRACTION / len(names))
    lineage, metrics = json.loads(files[LINEAGE]), json.loads(files[METRICS])
    data_summary = _select_keys(lineage["data"], DATA_KEYS)
    del metrics["slices"]  # named after source directories, which may be patients' directories
    documents = {
        LINEAGE: _select_keys(lineage, LINEAGE_KEYS) | {"data": data_summary},
        METRICS: metrics,
        "trials.json": json.loads(files["trials.json"]),
    }
    return model_files | {
        name: json.dumps(document, indent=1).encode() for name, document in documents.items()
    }
