"""The network stage: trains a recipe's networks, and returns the job with their weights."""

import json
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from drpipe.classifiers.balance import compute_row_weights
from drpipe.compute import Compute, Config, DataParallelism, Trial
from drpipe.datasets.rows import get_locations
from drpipe.errors import InputError
from drpipe.finetuning.detector_trial import DetectorProblem, run_detector_trial
from drpipe.finetuning.network_trial import (
    CropReferences,
    DataSplit,
    NetworkProblem,
    run_network_trial,
)
from drpipe.finetuning.sampling import undersample_rows
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.networks.spec import (
    MAX_DETECTOR_VALIDATION_IMAGES,
    Detectors,
    Network,
    NetworkSpace,
    OnFeatures,
    OptimizerSpec,
    TrainerSpec,
)
from drpipe.networks.weights import Weights
from drpipe.progress import ProgressUpdate, publish_progress
from drpipe.selection.samplers import ListSampler, iterate_grid
from drpipe.selection.trials import TrialScheduler, TrialStore
from drpipe.spec import compute_digest
from drpipe.storage import list_children

HALVING_RATE = 3


class _ProgressScheduler(TrialScheduler):
    """Reports progress within trials, whose results count `images`, or `epochs` of `epoch_size`."""

    def __init__(
        self, name: str, store: TrialStore, configs: list[Config], epochs: int, epoch_size: int
    ) -> None:
        self.stage, self.detail = f"Network: {name}", ""
        self.epoch_size, self.images_per_trial = epoch_size, epochs * epoch_size
        self.image_counts = dict.fromkeys(map(compute_digest, configs), 0)
        self._publish_count(configs[0], 0)
        super().__init__(store, ListSampler(configs), lambda _: None, len(configs))

    def _publish_count(self, config: Config, image_count: int) -> None:
        self.image_counts[compute_digest(config)] = image_count
        done, total = (
            sum(self.image_counts.values()),
            self.images_per_trial * len(self.image_counts),
        )
        publish_progress(ProgressUpdate(self.stage, done, total, "images", self.detail))

    def step(self, config: Config, result: dict[str, Any]) -> None:
        self.detail = result.get("detail", "")
        if count := result.get("images") or int(result.get("epochs", 0) * self.epoch_size):
            # A trial is complete only with its record.
            self._publish_count(config, min(count, self.images_per_trial - 1))

    def _add_record(self, record: dict[str, Any]) -> None:
        super()._add_record(record)
        self._publish_count(record["config"], self.images_per_trial)


def _schedule_network_trials(
    name: str, problem: NetworkProblem, configs: list[Config], epochs: int
) -> TrialScheduler:
    epoch_size = problem.spec.count_epoch_images(len(problem.training.y))
    return _ProgressScheduler(name, problem.store, configs, epochs, epoch_size)


def _build_image_split(job: Job, rows: pd.DataFrame) -> DataSplit:
    references = CropReferences(job.crops, get_locations(rows), rows["sha256"].tolist())
    return DataSplit(references, rows["label"].to_numpy(np.int64))


def _load_split(job: Job, spec: Network, role: str) -> DataSplit:
    rows = job.training[job.roles == role]
    if len(rows) < 2:
        raise InputError(f"{len(job.training)} images are too few to train a network. Add more.")
    if not isinstance(spec, OnFeatures):
        return _build_image_split(job, rows)
    copies = job.recipe.copies if role == "learn" else 0
    return DataSplit(
        cached_features.load_blocks(job, rows, copies, [spec.input])[spec.input],
        np.tile(rows["label"].to_numpy(np.int64), 1 + copies),
    )


def _build_network_problem(
    job: Job, spec: Network, seed: int, pretrained: Weights | None, time_budget: float | None
) -> NetworkProblem:
    recipe = job.recipe
    training, validation = _load_split(job, spec, "learn"), _load_split(job, spec, "stop")
    if isinstance(spec, OnFeatures):
        shape = getattr(recipe.features[spec.input], "shape", np.asarray(training.inputs).shape[1:])
        source = [
            cache.digest for cache in cached_features.list_caches(job) if cache.name == spec.input
        ]
    else:
        shape, source = (spec.size, spec.size, 3), [job.crops.digest]
    if pretrained:
        source.append(pretrained.sha256)
    grade_count = len(job.catalog.target.grades)
    data = job.training_digest, job.roles.tolist(), grade_count, source
    versions = spec.version, TrainerSpec.version
    method = spec, versions, recipe.augment, recipe.copies, recipe.balance_networks, seed
    pruning = [HALVING_RATE] if spec.space != NetworkSpace() else []
    # A training that may be stopped early must not be mistaken for a complete one.
    budget = [time_budget] if time_budget else []
    store = TrialStore(
        job.workspace / "networks" / compute_digest(data, method, job.precision, *pruning, *budget)
    )
    store.write_photographs(job.training.loc[job.roles != "unseen", "sha256"])
    augment, balance = recipe.augment, recipe.balance_networks
    return NetworkProblem(
        spec, shape, grade_count, training, validation, pretrained, augment, balance, seed, store
    )


def _build_detector_problem(job: Job, name: str, seed: int) -> DetectorProblem:
    recipe, spec, pretrained = job.recipe, job.recipe.detectors[name], job.pretrained[name]
    y, folds = job.training["label"].to_numpy(np.int64), job.assign_detector_folds(name)
    grade_count = len(job.catalog.target.grades)
    data = job.training_digest, folds.tolist(), grade_count, job.crops.digest, pretrained.sha256
    method = spec, spec.version, OptimizerSpec.version, recipe.balance_networks, seed
    options: list[Any] = [recipe.augment.downscale] if recipe.augment.downscale else []
    selected, validation_rows = np.arange(len(y)), job.training[:0]
    if name in recipe.in_sample_names:
        selected = np.flatnonzero(job.roles == "learn")
        validation_rows = job.training[job.roles == "stop"][:MAX_DETECTOR_VALIDATION_IMAGES]
        options.append(job.roles.tolist())
    selected = selected[undersample_rows(y[selected], spec, seed)]
    rows = job.training.iloc[selected]
    key = compute_digest(data, method, job.precision, *options)
    store = TrialStore(job.workspace / "networks" / key)
    store.write_photographs([*rows["sha256"], *validation_rows["sha256"]])
    return DetectorProblem(
        spec,
        grade_count,
        _build_image_split(job, rows),
        _build_image_split(job, validation_rows),
        compute_row_weights(y[selected], recipe.balance_networks),
        folds[selected],
        pretrained,
        recipe.augment,
        seed,
        store,
    )


def _train_best(
    trial: Trial,
    problem: Any,
    scheduler: TrialScheduler,
    compute: Compute,
    parallelism: DataParallelism | None = None,
) -> tuple[dict[str, Any], Weights]:
    """Returns the best trial's record and weights."""
    if scheduler.next_config is not None:
        compute.tune(trial, problem, scheduler, network=True, parallelism=parallelism)
    record = scheduler.rank_records()[0]
    for checkpoint in list_children(scheduler.store.directory, ".checkpoint"):
        checkpoint.unlink(missing_ok=True)
    return record, Weights.from_bytes(scheduler.store.read_artifact(record["config"]))


def _halve_successively(name: str, problem: NetworkProblem, compute: Compute) -> list[Config]:
    """Keeps the best third after 1, 3, 9, ... epochs. The rounds are synchronous, so the winner
    does not depend on the number of workers. Survivors resume from their checkpoints."""
    space = {key: values for key, values in problem.spec.space if values}
    configs, epoch = list(iterate_grid(space)), 1
    while len(configs) > 1 and epoch < problem.spec.epochs:
        capped = [config | {"stop_epoch": epoch} for config in configs]
        scheduler = _schedule_network_trials(f"{name}, to epoch {epoch}", problem, capped, epoch)
        if scheduler.next_config is not None:
            compute.tune(run_network_trial, problem, scheduler, network=True)
        survivors = scheduler.rank_records()[: math.ceil(len(configs) / HALVING_RATE)]
        configs = [configs[capped.index(record["config"])] for record in survivors]
        epoch *= HALVING_RATE
    return configs


def train_networks(job: Job, compute: Compute, time_budget: float | None = None) -> Job:
    """Training stops after `time_budget` seconds, and the recipe records that as `max_steps`."""
    specs, weights = dict(job.recipe.features), dict(job.weights)
    curves: dict[str, list[dict[str, float]]] = {}
    deadline = time.monotonic() + (time_budget or math.inf)
    for seed, (name, spec) in enumerate(job.recipe.learned.items(), job.recipe.seed):
        if name in job.reused_features:
            continue
        if not isinstance(spec, OnFeatures):
            job.crops.fill(get_locations(job.training), compute)  # a trial would do it serially
        if isinstance(spec, Detectors):
            detector_problem = _build_detector_problem(job, name, seed)
            image_count = len(detector_problem.folds)
            scheduler = _ProgressScheduler(name, detector_problem.store, [{}], 1, image_count)
            record, trained = _train_best(run_detector_trial, detector_problem, scheduler, compute)
        else:
            problem = _build_network_problem(job, spec, seed, job.pretrained.get(name), time_budget)
            configs = _halve_successively(name, problem, compute)
            problem = replace(problem, max_seconds=deadline - time.monotonic())
            trials = _schedule_network_trials(name, problem, configs, spec.epochs)
            # Several configurations use the workers better by running one each.
            parallelism = problem.get_parallelism(configs[0]) if len(configs) == 1 else None
            record, trained = _train_best(run_network_trial, problem, trials, compute, parallelism)
        summary = json.loads(record.get("summary", "{}"))
        if curve := summary.get("learning_curve"):
            curves[name] = curve
        if isinstance(spec, TrainerSpec):
            changes = {"space": NetworkSpace(), "max_steps": summary.get("stopped_step")}
            specs[name] = spec.model_copy(update=record["config"] | changes)
        weights[name] = trained.copy_to_workspace(job.workspace)
    recipe = job.recipe.model_copy(update={"features": specs})
    return replace(job, recipe=recipe, weights=weights, learning_curves=curves)
