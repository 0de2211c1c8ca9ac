"""A recipe's features for rows of a catalog, through the cache."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.cache.features import FeatureCache
from drpipe.compute import Compute
from drpipe.datasets.rows import get_locations, select_graded
from drpipe.extraction.blocks import Blocks, build_extractions
from drpipe.features.extractor import Descriptor
from drpipe.jobs.job import Job
from drpipe.jobs.preflight import estimate_feature_bytes
from drpipe.networks.embedding import BackboneSpec
from drpipe.networks.weights import Weights, share_pretrained
from drpipe.recipes.schema import Recipe
from drpipe.workspace import require_disk


def create_job(
    workspace: UPath,
    catalog_uri: str,
    recipe: Recipe,
    compute: Compute,
    weights: Mapping[str, Weights] | None = None,
) -> Job:
    """Features that have `weights` use those. The others start from pretrained ones."""
    files = {
        name: share_pretrained(spec.backbone, spec.weights, workspace)
        for name, spec in recipe.features.items()
        if isinstance(spec, BackboneSpec) and name not in (weights or {})
    }
    pretrained = {name: files.pop(name) for name in recipe.learned if name in files}
    files |= {name: file.copy_to_workspace(workspace) for name, file in (weights or {}).items()}
    is_handcrafted = all(isinstance(spec, Descriptor) for spec in recipe.features.values())
    precision = "float32" if is_handcrafted else compute.precision
    return Job(workspace, catalog_uri, recipe, precision, files, pretrained)


def list_caches(
    job: Job, copy: int = 0, names: Collection[str] | None = None
) -> list[FeatureCache]:
    """`copy` 0 is the original image; higher indices are augmented copies."""
    extractions = build_extractions(job.recipe, job.weights, job.precision, job.resolution)
    changes = {"augmentation": job.recipe.augment, "seed": (job.recipe.seed, copy)} if copy else {}
    return [
        FeatureCache(job.crops, name, replace(extraction, **changes))  # type: ignore[arg-type]
        for name, extraction in extractions.items()
        if names is None or name in names
    ]


def fill_caches(
    job: Job,
    rows: pd.DataFrame,
    compute: Compute,
    copy: int = 0,
    names: Collection[str] | None = None,
) -> set[str]:
    """Returns the content hashes for which anything had to be computed."""
    caches = list_caches(job, copy, names)
    return {key for cache in caches for key in cache.fill(get_locations(rows), compute)}


def fill_all_caches(
    job: Job, compute: Compute, names: Collection[str] | None = None, all_rows: bool = False
) -> set[str]:
    """For the rows that the search and the evaluation read, or for `all_rows`."""
    rows = select_graded(job.rows)
    rows = rows[all_rows | rows["held_out"] | rows["sha256"].isin(job.search_rows["sha256"])]
    keys = rows["sha256"].tolist()
    missing_count = max(
        (len(cache.store.find_missing(keys)) for cache in list_caches(job, 0, names)), default=0
    )
    require_disk(job.workspace, missing_count * estimate_feature_bytes(job.recipe))
    computed_keys = fill_caches(job, rows, compute, names=names)
    for copy in range(1, job.recipe.copies + 1):
        computed_keys |= fill_caches(job, job.search_rows, compute, copy, names)
    return computed_keys


def load_blocks(
    job: Job, rows: pd.DataFrame, copy_count: int = 0, names: Collection[str] | None = None
) -> Blocks:
    """Each block has the original `rows`, followed by those of each augmented copy."""
    parts: dict[str, list[np.ndarray]] = {}
    for copy in range(copy_count + 1):
        for cache in list_caches(job, copy, names):
            parts.setdefault(cache.name, []).append(cache.load(rows["sha256"].tolist()))
    return {name: np.concatenate(part) if copy_count else part[0] for name, part in parts.items()}
