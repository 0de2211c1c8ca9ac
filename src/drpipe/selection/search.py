"""Chooses the classifier on the training patients, and fits the model."""

import io
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from drpipe.classifiers.classifier import Arrays, ClassifierConfig, FitOptions, FittedClassifier
from drpipe.classifiers.projection import apply_projection, fit_projection
from drpipe.compute import Compute
from drpipe.datasets.rows import get_locations
from drpipe.extraction.blocks import Blocks, add_derived_blocks, select_inputs
from drpipe.grading.familiarity import fit_familiarity, sample_probe_rows
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.model import Member, Model
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.networks.spec import OnFeatures
from drpipe.progress import track_progress
from drpipe.recipes.schema import Recipe
from drpipe.selection.out_of_fold import collect_out_of_fold
from drpipe.selection.samplers import create_sampler
from drpipe.selection.trials import TrialScheduler, TrialStore
from drpipe.selection.validation import (
    InputKey,
    SearchProblem,
    get_input_key,
    run_classifier_trial,
    uses_shared_gram,
)
from drpipe.spec import compute_digest

VERSION = 3  # part of the key of stored trials: raise it when their results change
TRIAL_BYTES_PER_PAIR = 14  # a trial's kernel, and its fold of it in single and double precision
MIN_RESOLUTION_SHARE = 0.9  # of the training images' resolution
# A retina this many times the network's input size loses nothing. At 1.15, sensitivity falls.
SUFFICIENT_OVERSAMPLING = 1.4


@dataclass(frozen=True)
class FitResult:
    model: Model
    trials: list[dict[str, Any]]
    out_of_fold: pd.DataFrame


class _SearchInputs(NamedTuple):
    job: Job
    problem: SearchProblem
    projections: dict[InputKey, Arrays]
    probe_rows: np.ndarray
    probes: Blocks


# Passes the matrices, which are slow to compute, from `search_classifiers` to `fit_model`.
_last_inputs: deque[_SearchInputs] = deque(maxlen=1)


def _build_problem(job: Job, blocks: Blocks) -> tuple[SearchProblem, dict[InputKey, Arrays]]:
    recipe, training, grade_count = job.recipe, job.search_rows, len(job.catalog.target.grades)
    options = FitOptions(
        grade_count, recipe.seed, recipe.search.exact_rows, recipe.search.landmarks
    )
    projections, matrices, grams = {}, {}, {}
    for name, entry in recipe.classifiers.items():
        kind = entry.classifier_type
        for inputs in recipe.list_input_sets(entry):
            config = ClassifierConfig(name=name, kind=entry.kind, inputs=inputs, params={})
            if (key := get_input_key(config)) not in matrices:
                parts, is_raw = select_inputs(blocks, config, recipe), kind.reads_network_output
                projections[key] = {} if is_raw else fit_projection(parts, recipe.pca, recipe.seed)
                matrices[key] = parts[0] if is_raw else apply_projection(projections[key], parts)
            if key not in grams and any(uses_shared_gram(kind, b) for b in entry.balance):
                grams[key] = options.compute_gram(matrices[key])
    folds = job.assign_search_folds()
    validated = np.flatnonzero(folds >= 0)
    columns = training["label"].to_numpy(int), pd.factorize(training["group"])[0], folds
    y, groups, folds = (np.tile(values, 1 + recipe.copies) for values in columns)
    fellows = FellowEyes.from_columns(training["patient"], training["eye"])[validated]
    # The classifiers and the budget are left out, so a wider search reuses a narrower one's trials.
    settings = recipe.model_dump(
        mode="json", exclude={"classifiers", "description", "promotion", "search"}
    )
    sources = [cache.digest for cache in cached_features.list_caches(job)]
    sources += sorted(weights.sha256 for weights in job.weights.values())
    name = compute_digest(
        VERSION, job.training_digest, settings, sources, folds.tolist(), job.policy, vars(options)
    )
    store = TrialStore(job.workspace / "searches" / name)
    store.write_photographs(training["sha256"])
    problem = SearchProblem(
        y, groups, folds, validated, fellows, matrices, grams, job.policy, options, store
    )
    return problem, projections


def _run_trials(recipe: Recipe, problem: SearchProblem, compute: Compute) -> list[dict[str, Any]]:
    sampler, count = create_sampler(recipe)
    advance = track_progress("Search", count, "trials")
    trials = TrialScheduler(problem.store, sampler, advance, count, recipe.search.seconds)
    if trials.next_config is not None:
        entries = recipe.classifiers.values()
        if all(uses_shared_gram(e.classifier_type, b) for e in entries for b in e.balance):
            problem = replace(problem, matrices={})  # the trials need only the Gram matrices
        pair_count = max((gram.products.size for gram in problem.grams.values()), default=0)
        compute.tune(
            run_classifier_trial, problem, trials, memory_bytes=TRIAL_BYTES_PER_PAIR * pair_count
        )
    return trials.rank_records()


def _select_best(recipe: Recipe, ranked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if recipe.search.combine == "best":
        return ranked[:1]
    return list({record["config"]["name"]: record for record in reversed(ranked)}.values())


def _fit_member_weights(predictions: list[np.ndarray], y: np.ndarray) -> list[float]:
    """Least-squares weights, pulled halfway to equal ones, as they come from few patients."""
    scores = np.column_stack([prediction[:, 0] for prediction in predictions])
    solution = scipy.optimize.nnls(scores - scores.mean(0), y - y.mean())[0] + 1e-9
    return list((solution / solution.sum() + 1 / len(predictions)) / 2)


def _restrict_recipe(recipe: Recipe, configs: list[ClassifierConfig]) -> Recipe:
    """Prediction should not compute the features that no member reads."""
    used = {name for config in configs for name in config.inputs}
    used |= {spec.input for name in used if isinstance(spec := recipe.features[name], OnFeatures)}
    classifiers = {
        config.name: {
            **config.model_dump(include={"kind", "inputs", "balance"}),
            "space": {key: [value] for key, value in config.params.items()},
        }
        for config in configs
    }
    kept = {name: spec for name, spec in recipe.features.items() if name in used}
    changes = {"features": kept, "classifiers": classifiers, "min_crop_size": recipe.crop_size}
    return Recipe(**dict(recipe) | changes)


def _describe_parameters(recipe: Recipe, config: ClassifierConfig) -> dict[str, Any]:
    """For display: the parameters that were searched or differ from their defaults."""
    entry = recipe.classifiers[config.name]
    space, defaults = entry.space, entry.classifier_type().model_dump(mode="json")
    shown = {k: v for k, v in config.params.items() if space[k] != [defaults[k]]}
    return shown | {"balance": config.balance}


def _find_resolution_range(job: Job, compute: Compute) -> tuple[int | None, int]:
    """The largest and smallest retina, in pixels, that the model reads as it is. Detail that the
    training images lacked would pass for lesions, and missing detail hides them."""
    sides = [*job.crops.get_retina_sides(get_locations(job.training), compute).values()]
    view, (low, high) = job.recipe.largest_view, np.quantile(sides, [0.05, 0.95])
    largest = 16 * math.ceil(high / 16)
    smallest = int(min(MIN_RESOLUTION_SHARE * low, SUFFICIENT_OVERSAMPLING * view))
    if job.recipe.learned and job.recipe.augment.downscale:
        smallest = min(smallest, int(MIN_RESOLUTION_SHARE * job.recipe.augment.downscale))
    return largest if largest < view else None, smallest


def _prepare_inputs(job: Job) -> _SearchInputs:
    blocks = cached_features.load_blocks(job, job.search_rows, job.recipe.copies)
    folds = {
        name: np.tile(job.assign_detector_folds(name)[job.search_rows.index], 1 + job.recipe.copies)
        for name in job.recipe.detectors
    }
    problem, projections = _build_problem(
        job, add_derived_blocks(blocks, job.recipe, job.weights, folds)
    )
    probe_rows = sample_probe_rows(len(job.search_rows), job.recipe.seed)
    probes = {name: block[probe_rows] for name, block in blocks.items()}
    return _SearchInputs(job, problem, projections, probe_rows, probes)


def _pop_inputs(job: Job) -> _SearchInputs:
    """Empties `_last_inputs`, and recomputes the inputs unless it held those of `job`."""
    with suppress(IndexError):
        if (inputs := _last_inputs.pop()).job == job:
            return inputs
        del inputs
    return _prepare_inputs(job)


def search_classifiers(job: Job, compute: Compute) -> list[dict[str, Any]]:
    """Runs the trials, and returns their JSON records, best first."""
    _last_inputs.clear()
    inputs = _prepare_inputs(job)
    ranked = _run_trials(job.recipe, inputs.problem, compute)
    _last_inputs.append(inputs)
    return ranked


def fit_model(job: Job, ranked: list[dict[str, Any]], compute: Compute) -> FitResult:
    """Fits and calibrates the best of the trials that `search_classifiers` returned."""
    _, problem, projections, probe_rows, probes = _pop_inputs(job)
    best = _select_best(job.recipe, ranked)
    configs = [ClassifierConfig(**record["config"]) for record in best]
    predictions = [
        np.load(io.BytesIO(problem.store.read_artifact(record["config"]))) for record in best
    ]
    member_weights, members = _fit_member_weights(predictions, problem.y[problem.validated]), []
    for config, weight in zip(configs, member_weights, strict=True):
        key = get_input_key(config)
        x, options = problem.matrices[key], replace(problem.options, gram=problem.grams.get(key))
        classifier = FittedClassifier.fit(config, x, problem.y, problem.groups, options)
        members.append(Member(projections[key], classifier, weight))
    calibration = collect_out_of_fold(job, problem, configs, predictions, member_weights)
    recipe = _restrict_recipe(job.recipe, configs)
    weights = {name: file for name, file in job.weights.items() if name in recipe.features}
    probes = {name: block for name, block in probes.items() if name in recipe.features}
    familiarity = fit_familiarity(probes, problem.groups[probe_rows], recipe.seed)
    trials = [
        {
            "classifier": record["config"]["name"],
            "inputs": " + ".join(record["config"]["inputs"]),
            "params": _describe_parameters(job.recipe, ClassifierConfig(**record["config"])),
            "score": record["score"],
            "seconds": record["seconds"],
            "chosen": record in best,
        }
        for record in ranked
    ]
    resolutions = _find_resolution_range(job, compute)
    model = Model(recipe, weights, members, calibration.fit_grader(), familiarity, *resolutions)
    return FitResult(model, trials, calibration.cross_fit_results())


def search_and_fit(job: Job, compute: Compute) -> FitResult:
    return fit_model(job, search_classifiers(job, compute), compute)
