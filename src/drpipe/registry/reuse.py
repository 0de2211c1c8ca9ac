"""Builds jobs whose features come from registered models, and decides when retraining does so."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pandas as pd
from pydantic import ValidationError
from upath import UPath

from drpipe.bundle import LINEAGE, Bundle
from drpipe.compute import Compute
from drpipe.datasets.rows import load_catalog
from drpipe.errors import DrpipeError, InputError
from drpipe.evaluation.overlap import (
    NETWORK_PREFIX,
    TRAINING_RECORD_FILE,
    find_overlap,
    has_complete_record,
    read_training_record,
    restore_keypoints,
)
from drpipe.grading.model import Files, Model
from drpipe.jobs.cached_features import create_job
from drpipe.jobs.job import Job
from drpipe.jobs.reuse import IN_SAMPLE, ReusedNetworks
from drpipe.networks.spec import OnFeatures, Registered
from drpipe.networks.weights import Weights
from drpipe.recipes.loading import format_errors, list_variants
from drpipe.recipes.schema import Recipe
from drpipe.registry.archive import SUFFIX, open_model
from drpipe.registry.gates import pin_gate
from drpipe.registry.versions import ModelRegistry
from drpipe.spec import compute_digest


def _load_source(workspace: UPath, reference: str) -> tuple[Model, Files, str]:
    """The model, its files and its MODEL:VERSION."""
    manifest, files = open_model(workspace, reference)
    return Model.from_files(files), files, f"{manifest['name']}:{manifest['version']}"


def _replace_networks(document: dict[str, Any], model: Model, reference: str) -> dict[str, Any]:
    """Takes from `model` each feature of the same name that has weights."""
    reused = {
        name: Registered(model=reference, feature=name).model_dump()
        for name in document["features"]
        if name in model.weights
    }
    return document | {"features": document["features"] | reused}


def derive_recipe(workspace: UPath, reference: str, recipe: Recipe | None) -> dict[str, Any]:
    """The recipe of `train --from`. By default it is the model's own, with the features in use."""
    model, files, title = _load_source(workspace, reference)
    if not reference.endswith(SUFFIX):
        reference = title  # an alias may move during the run
    if recipe is None:
        recipe = Recipe(**json.loads(files[LINEAGE])["recipe"])
        # The version stores only the networks that its search chose.
        recipe = recipe if recipe.features.keys() == model.recipe.features.keys() else model.recipe
    recipe = next((r for r in list_variants(recipe) if model.weights.keys() & r.features), None)
    if recipe is None:
        raise InputError(
            f"{reference} has no network that the recipe names (it has: "
            f"{', '.join(model.weights) or 'none'}). Name the feature alike, or omit --from."
        )
    return _replace_networks(recipe.model_dump(mode="json"), model, reference)


def _select_seen_rows(files: Files, feature: str) -> pd.DataFrame:
    """The rows that one network has seen, with its column as `fold`."""
    record = read_training_record(files)
    # Format 1 does not say which training images a network left unseen.
    record["fold"] = record.get(NETWORK_PREFIX + feature, IN_SAMPLE)
    columns = [name for name in record if not name.startswith(NETWORK_PREFIX)]
    return record.loc[record["fold"].notna(), columns].reset_index(drop=True)


def _assign_folds(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.Series:
    """A patient keeps their fold if all their recorded images agree on it."""
    recorded = rows["sha256"].map(seen.drop_duplicates("sha256").set_index("sha256")["fold"])
    by_group = recorded.astype(float).groupby(rows["group"])
    folds = by_group.transform("min").where(by_group.transform("nunique") == 1, IN_SAMPLE)
    return folds.where(find_overlap(rows, seen))


def _select_feature(model: Model, spec: Registered, title: str) -> str:
    candidates = list(model.recipe.learned or model.weights)
    feature = spec.feature or (candidates[0] if len(candidates) == 1 else None)
    if feature is None or feature not in model.weights:
        raise InputError(
            f"Set `feature` to one of the networks of {title}: "
            f"{', '.join(model.weights) or 'it has none'}."
        )
    return feature


@dataclass(frozen=True)
class ResolvedFeatures:
    recipe: Recipe  # with each `registered` feature replaced by its settings
    weights: dict[str, Weights]
    sources: dict[str, tuple[Model, Files, str, str]]  # also MODEL:VERSION and its feature's name

    def read_seen_rows(self) -> dict[str, pd.DataFrame]:
        """For each reused network that has a training record."""
        return {
            name: _select_seen_rows(files, feature)
            for name, (model, files, _, feature) in self.sources.items()
            if feature in model.recipe.learned and TRAINING_RECORD_FILE in files
        }


def resolve_features(workspace: UPath, recipe: Recipe) -> ResolvedFeatures:
    specs, weights, sources = dict(recipe.features), dict[str, Weights](), {}
    load_source = cache(_load_source)  # loading hashes every file, and features share sources
    for name, spec in recipe.features.items():
        if not isinstance(spec, Registered):
            continue
        model, files, title = load_source(workspace, spec.model)
        feature = _select_feature(model, spec, title)
        specs[name] = model.recipe.features[feature]
        weights[name] = model.weights[feature]
        sources[name] = model, files, title, feature
        if isinstance(network := specs[name], OnFeatures):
            source = model.recipe.features[network.input]
            if (
                not isinstance(specs.get(network.input, source), Registered)
                and specs.get(network.input, source) != source
            ):
                raise InputError(
                    f"{title} needs its own features.{network.input}. Rename this recipe's."
                )
            specs[network.input] = source
            weights |= {key: file for key, file in model.weights.items() if key == network.input}
    try:
        recipe = Recipe(**dict(recipe) | {"features": specs, "plans": ()})
    except ValidationError as error:
        raise InputError(
            f"With its registered features, the recipe is invalid: {format_errors(error)}."
        ) from error
    return ResolvedFeatures(recipe, weights, sources)


def resolve_job(
    workspace: UPath,
    catalog_uri: str,
    recipe: Recipe,
    compute: Compute,
    create_directory: Callable[[], UPath],
) -> Job:
    """`create_job`, with the weights of `registered` features and a record of what they saw."""
    resolved = resolve_features(workspace, pin_gate(workspace, catalog_uri, recipe))
    job = create_job(workspace, catalog_uri, resolved.recipe, compute, resolved.weights)
    if not resolved.sources:
        return job
    sources, unverified = {}, []
    for name, (model, files, title, feature) in resolved.sources.items():
        sources[name] = title
        if feature in model.recipe.learned:
            if recipe.grade_by == "vote" and any(
                e.classifier_type.reads_network_output for e in recipe.classifiers.values()
            ):
                _require_same_target(model, catalog_uri, title)
            if not has_complete_record(files):
                unverified.append(title)
    records = {
        name: restore_keypoints(seen, job.crops, compute)
        for name, seen in resolved.read_seen_rows().items()
    }
    folds = job.rows[["sha256"]].assign(
        **{name: _assign_folds(job.rows, seen) for name, seen in records.items()}
    )
    folds = folds.groupby("sha256").min()
    record = pd.concat(
        [
            pd.DataFrame(),
            *(
                seen.rename(columns={"fold": NETWORK_PREFIX + name})
                for name, seen in records.items()
            ),
        ]
    )
    tables = Bundle.write(
        create_directory(), {"folds": folds.to_parquet(), "record": record.to_parquet(index=False)}
    )
    return replace(
        job,
        reused=ReusedNetworks(
            sources, sorted({*unverified}), tables, compute_digest(folds.to_csv())
        ),
    )


def _require_same_target(model: Model, catalog_uri: str, title: str) -> None:
    if model.grader.target != load_catalog(catalog_uri).target:
        raise InputError(f"The networks of {title} vote for other grades. Set grade_by=cuts.")


def plan_network_reuse(
    job: Job, recipe: Recipe, registry: ModelRegistry, max_growth: float
) -> tuple[Recipe, int] | None:
    """`recipe` with the champion's networks, and how many training images those had. None if the
    recipe changed, the data grew by `max_growth`, or an image they saw is gone or relabelled."""
    if not recipe.learned or (number := registry.get_target()) is None:
        return None
    try:
        files = (champion := registry.get_version(number)).read_files()
        model, lineage = Model.from_files(files), json.loads(files[LINEAGE])
    except DrpipeError:
        return None
    image_count = lineage.get("network_training_images")
    if (
        not image_count
        or len(job.training) >= (1 + max_growth) * image_count
        or lineage["recipe"] != job.recipe.model_dump(mode="json")
        or not recipe.learned.keys() <= model.weights.keys()
    ):
        return None
    current = pd.MultiIndex.from_frame(job.training[["sha256", "label"]])
    for name in recipe.learned:
        seen = _select_seen_rows(files, name)[["sha256", "label"]]
        if not pd.MultiIndex.from_frame(seen).isin(current).all():
            return None
    document = _replace_networks(recipe.model_dump(mode="json"), model, str(champion))
    return Recipe(**document), image_count
