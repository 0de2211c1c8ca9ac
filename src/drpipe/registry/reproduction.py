"""Rebuilds a version from its lineage, and compares the two models' scores."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.compute import Compute
from drpipe.datasets.catalog import Catalog
from drpipe.datasets.hashing import hash_files, read_hash_index
from drpipe.datasets.rows import get_locations, select_graded
from drpipe.errors import DrpipeError, InputError
from drpipe.evaluation.assessment import compute_outcomes
from drpipe.evaluation.scoring import Scorer
from drpipe.finetuning.training import train_networks
from drpipe.grading.model import Model
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.networks.spec import Registered
from drpipe.recipes.loading import load_recipe
from drpipe.recipes.schema import Recipe
from drpipe.registry import calibrated, release
from drpipe.registry.archive import open_model
from drpipe.registry.reuse import resolve_job
from drpipe.registry.versions import Version
from drpipe.selection.search import search_and_fit

SCORE_TOLERANCE = 1e-3  # in grades; above the rounding that another thread count causes
MAX_COMPARED_IMAGES = 2000  # if there is no test set
FITTED_FIELDS = ("recipe", "weights", "members", "grader", "resolution", "min_resolution")
Lineage = dict[str, Any]


class UnavailableInputError(DrpipeError):
    """The arguments are one message for each input that is missing or changed."""


def _locate_images(workspace: UPath, catalog: Catalog) -> Catalog:
    """The catalog with each moved photograph at its new location, if that was ingested."""
    used = catalog.used.drop_duplicates("location").set_index("location")["sha256"]
    actual = pd.Series(hash_files(used.index.tolist()))
    invalid = used[actual[used.index] != used]
    expected_hashes = set(invalid)
    candidates = [
        location
        for location, row in read_hash_index(workspace).items()
        if row[1] in expected_hashes
    ]
    locations = {sha256: location for location, sha256 in hash_files(candidates).items()}
    if len(unavailable := invalid.index[~invalid.isin(locations)]):
        raise UnavailableInputError(
            *(f"{path} {'has changed' if actual[path] else 'is missing'}." for path in unavailable)
        )
    moves = {path: locations[sha256] for path, sha256 in invalid.items()}
    new_locations = [moves.get(path, path) for path in catalog.images["location"]]
    return replace(catalog, images=catalog.images.assign(location=new_locations))


def _load_catalog(workspace: UPath, lineage: Lineage) -> Catalog:
    catalog = Catalog.load(path := workspace / lineage["catalog"])
    if UPath(catalog.uri).name != path.name and (
        count := lineage["data"]["images"]["used"] - len(catalog.used)
    ):
        raise UnavailableInputError(f"{count:,} image(s) belong to patients who were withdrawn.")
    return _locate_images(workspace, catalog)


def _restore_recipe(workspace: UPath, lineage: Lineage) -> Recipe:
    """The stored recipe, in which each reused feature refers to its source version again."""
    features = dict(lineage["recipe"]["features"])
    for name, title in lineage.get("reused", {}).items():
        weights = Model.from_files(open_model(workspace, title)[1]).weights
        matches = [key for key, file in weights.items() if file.sha256 == lineage["weights"][name]]
        if not matches:
            raise UnavailableInputError(f"{title} does not have the weights of features.{name}.")
        features[name] = Registered(model=title, feature=matches[0]).model_dump()
    return load_recipe(lineage["recipe"] | {"features": features})


def _check_weights(job: Job, lineage: Lineage) -> None:
    """A format 1 or early format 2 lineage has no `initial_weights`, only the final ones."""
    expected = lineage.get("initial_weights") or {
        name: lineage["weights"][name] for name in job.weights
    }
    actual = release.get_initial_checksums(job)
    names = sorted(expected.keys() - job.reused_features.keys())
    if changed := [name for name in names if actual.get(name) != expected[name]]:
        raise UnavailableInputError(
            *(f"The pretrained weights of features.{name} have changed." for name in changed)
        )


def _open_calibration_source(workspace: UPath, lineage: Lineage) -> Model:
    manifest, files = open_model(workspace, reference := lineage["calibration"]["reference"])
    if calibrated.compute_scorer_digest(manifest) != lineage["calibration"]["scorer"]:
        raise UnavailableInputError(f"The source model {reference} has changed.")
    return Model.from_files(files)


def _train_model(job: Job, compute: Compute) -> Model:
    cached_features.fill_all_caches(job, compute, job.network_inputs)
    job = train_networks(job, compute)
    cached_features.fill_all_caches(job, compute)
    return search_and_fit(job, compute).model


def _list_environment_changes(job: Job, lineage: Lineage) -> Iterator[str]:
    current = release.get_package_versions() | {
        "precision": job.precision,
        "preprocessing": job.crops.digest,
    }
    recorded = lineage["packages"] | {
        "precision": lineage["precision"],
        "preprocessing": lineage["crop_cache"],
    }
    for name, value in recorded.items():
        if current.get(name, value) != value:
            yield f"{name} was {value}, and is {current[name]}"
    if seconds := job.recipe.search.seconds:
        yield f"search.seconds is {seconds:g}, so the trials depend on the machine's speed"


def _compare_models(original: Model, rebuilt: Model, job: Job, compute: Compute) -> dict[str, Any]:
    rows = job.held_out if len(select_graded(job.held_out)) else job.training[:MAX_COMPARED_IMAGES]
    first, second = (
        compute_outcomes(model, job, rows, compute)[0] for model in (original, rebuilt)
    )
    difference = float((first["score"] - second["score"]).abs().max())
    changed_counts = {
        key: int(
            (
                first[column].astype("Int64").fillna(-1)
                != second[column].astype("Int64").fillna(-1)
            ).sum()
        )
        for key, column in (("changed_grades", "grade"), ("changed_referrals", "referable"))
    }
    return {
        "reproduced": difference <= SCORE_TOLERANCE and not any(changed_counts.values()),
        "images": len(rows),
        "max_score_difference": difference,
        **changed_counts,
        "qwk": {
            name: Scorer(outcomes, original.grader.target).compute_estimates()["qwk"]
            for name, outcomes in (("original", first), ("rebuilt", second))
        },
    }


def read_reproducible_lineage(version: Version) -> Lineage:
    if "catalog" not in (lineage := json.loads(version.read_files()[LINEAGE])):
        raise InputError(
            f"{version} was imported, and an export does not list its training images. "
            "Reproduce it in the workspace that trained it."
        )
    return dict(lineage)


def reproduce_version(
    workspace: UPath,
    version: Version,
    compute: Compute,
    create_directory: Callable[[], UPath],
    use_cache: bool = False,
) -> dict[str, Any]:
    """Registers nothing. Without `use_cache`, crops, features, networks and trials are computed
    again, in a temporary workspace from `create_directory`."""
    lineage, original = read_reproducible_lineage(version), Model.from_files(version.read_files())
    result = {"model": version.name, "version": version.number, "reproduced": False}
    scratch, source = create_directory(), None
    try:
        catalog_uri = _load_catalog(workspace, lineage).save(scratch)
        if "calibration" in lineage:
            source = _open_calibration_source(workspace, lineage)
            job = cached_features.create_job(
                workspace, catalog_uri, source.recipe, compute, source.weights
            )
        else:
            recipe = _restore_recipe(workspace, lineage)
            job = resolve_job(workspace, catalog_uri, recipe, compute, create_directory)
            _check_weights(job, lineage)
    except DrpipeError as error:
        problems = [*error.args] if isinstance(error, UnavailableInputError) else [str(error)]
        return result | {"problems": problems, "changes": []}
    job = job if use_cache else replace(job, workspace=scratch)
    job.crops.fill(get_locations(select_graded(job.rows)), compute)
    if source:
        sensitivity = lineage["calibration"]["sensitivity"]
        rebuilt = calibrated.fit_calibration(source, job, sensitivity, compute)[0]
    else:
        trained = _train_model(job, compute)
        rebuilt = replace(original, **{name: getattr(trained, name) for name in FITTED_FIELDS})
    result |= {"problems": [], "changes": list(_list_environment_changes(job, lineage))}
    return result | _compare_models(original, rebuilt, job, compute)
