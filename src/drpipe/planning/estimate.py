"""A run's plan: its resolved recipe, and the time that each stage is expected to take."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
from upath import UPath

from drpipe.compute import Compute
from drpipe.errors import InputError
from drpipe.extraction.pipeline import Extraction
from drpipe.finetuning.network_trial import DataSplit, NetworkProblem
from drpipe.jobs.cached_features import create_job, list_caches
from drpipe.jobs.job import Job
from drpipe.networks.spec import Detectors, OnImages
from drpipe.planning.budget import DetectorCost, TrainingCost
from drpipe.planning.profile import SAMPLE_COUNT, DataProfile
from drpipe.planning.throughput import NetworkRates, measure_extraction_rate, measure_network_rates
from drpipe.progress import format_duration
from drpipe.recipes.schema import Recipe
from drpipe.registry.reuse import resolve_features
from drpipe.selection.trials import TrialStore
from drpipe.spec import compute_digest


@dataclass(frozen=True)
class RunPlan:
    recipe: Recipe
    image_count: int
    seconds: dict[str, float]  # by stage, without those whose results are cached

    def summarize(self) -> dict[str, Any]:
        return {
            "plan": list(self.describe()),
            "images": self.image_count,
            "estimated_seconds": self.seconds,
            "recipe": self.recipe.model_dump(mode="json"),
        }

    def describe(self) -> Iterator[str]:
        yield f"Plan for {self.image_count:,} labelled images:"
        for name, spec in self.recipe.features.items():
            settings = spec.model_dump()
            method = [settings["kind"], settings.get("backbone") or settings.get("model")]
            if "size" in settings:
                method.append(f"{settings['size']} px")
            if "epochs" in settings:
                limit = settings.get("epoch_size") or settings.get("max_images")
                images = f" of up to {limit:,} images" if limit else ""
                method.append(f"{settings['epochs']} epochs{images}")
            yield f"  {name}: {', '.join(filter(None, method))}"
        yield f"  classifiers: {', '.join(self.recipe.classifiers)}"
        if self.seconds:
            stages = ", ".join(f"{key} {format_duration(s)}" for key, s in self.seconds.items())
            total = format_duration(sum(self.seconds.values()))
            yield f"Estimated time before the classifier search: {total} ({stages})"


@dataclass(frozen=True)
class _Estimator:
    job: Job  # without a catalog
    profile: DataProfile
    training_count: int
    compute: Compute

    def estimate_preprocessing(self) -> float:
        missing = self.job.crops.store.find_missing(self.profile.locations)
        seconds = len(missing) and len(missing) * self.profile.sample.seconds_per_image
        return seconds and seconds / self.compute.count_workers()

    def _estimate_extraction(self, extraction: Extraction, image_count: float) -> float:
        if not (image_count and (crops := self.profile.sample.crops)):
            return 0.0
        return image_count / measure_extraction_rate(extraction, crops, self.compute)

    def estimate_fixed_features(self, seen_hashes: set[str]) -> dict[str, float]:
        """Of the features whose cost a time budget cannot lower."""
        job, seconds, hashes = self.job, {}, list(self.profile.locations)
        seen_count = len(seen_hashes.intersection(hashes))
        if not job.recipe.needs_seen_rows(self.training_count - seen_count):
            hashes = [sha256 for sha256 in hashes if sha256 not in seen_hashes]
        for cache in list_caches(job):
            missing_count = len(cache.store.find_missing(hashes))
            image_count = missing_count * (1 + job.recipe.copies)
            seconds[cache.name] = self._estimate_extraction(cache.extraction, image_count)
        return seconds

    def _open_timing_store(self, spec: OnImages | Detectors) -> TrialStore:
        """Rates are stored, so that a run that resumes gets the same plan."""
        job, hashes = self.job, list(self.profile.locations)
        hardware = job.precision, self.compute.has_gpu
        key = compute_digest("timing", spec, job.recipe.augment, hardware, hashes)
        store = TrialStore(job.workspace / "networks" / key)
        store.write_photographs(hashes[:SAMPLE_COUNT])
        return store

    def _count_split_rows(self, name: str) -> tuple[int, int]:
        """How many rows train a learned feature, and how many validate it."""
        recipe, row_count = self.job.recipe, self.training_count
        if name not in recipe.in_sample_names:
            return row_count, 0
        unseen_share, stop_share = recipe.search.get_reserved_shares(row_count)
        training_count = round(row_count * (1 - unseen_share - stop_share))
        return training_count, max(1, round(row_count * stop_share))

    def measure_training_cost(self, name: str, spec: OnImages) -> TrainingCost:
        job, store = self.job, self._open_timing_store(spec)
        split = DataSplit(self.profile.sample.crops, np.zeros(0))
        shape, pretrained = (spec.size, spec.size, 3), job.pretrained.get(name)
        problem = NetworkProblem(
            spec, shape, 2, split, split, pretrained, job.recipe.augment, "none", 0, store
        )
        rates = measure_network_rates(problem, self.compute)
        return TrainingCost(rates, *self._count_split_rows(name))

    def measure_detector_cost(self, name: str, spec: Detectors) -> DetectorCost:
        job, store, config = self.job, self._open_timing_store(spec), {"timing": 1}
        if not (record := store.read_records().get(compute_digest(config))):
            extraction = Extraction(spec.get_backbone_spec(), job.pretrained[name], job.precision)
            rate = measure_extraction_rate(extraction, self.profile.sample.crops, self.compute)
            record = store.write_record(config, store.write_result(config, rate, b"", monotonic()))
        return DetectorCost(
            NetworkRates(record["score"], record["score"]), *self._count_split_rows(name)
        )

    def count_extracted_images(self) -> int:
        """With a trained network."""
        recipe, image_count = self.job.recipe, len(self.profile.locations)
        unseen_share, _ = recipe.search.get_reserved_shares(self.training_count)
        if not recipe.in_sample_names or recipe.needs_seen_rows(unseen_share * self.training_count):
            return image_count
        return round(image_count - (1 - unseen_share) * self.training_count)


def plan_run(
    workspace: UPath,
    recipe: Recipe,
    profile: DataProfile,
    test_fraction: float,
    time_budget: float | None,
    compute: Compute,
) -> RunPlan:
    """Measures the workers' speed, and shortens the networks' training to fit `time_budget`."""
    resolved = resolve_features(workspace, recipe)
    job = create_job(workspace, "", resolved.recipe, compute, resolved.weights)
    training_count = round(len(profile.locations) * (1 - test_fraction))
    estimator = _Estimator(job, profile, training_count, compute)
    seen_hashes = {key for rows in resolved.read_seen_rows().values() for key in rows["sha256"]}
    fixed_seconds = estimator.estimate_fixed_features(seen_hashes)
    if time_budget and sum(fixed_seconds.values()) > time_budget:
        raise InputError(
            f"The features need about {format_duration(sum(fixed_seconds.values()))} and cannot be "
            f"shortened, and --time-budget is {format_duration(time_budget)}. "
            "Raise it, or choose a quicker --recipe."
        )
    seconds = {"preprocess": estimator.estimate_preprocessing(), **fixed_seconds}
    specs = {
        name: spec
        for name, spec in recipe.features.items()
        if isinstance(spec, OnImages | Detectors)
    }
    for name, spec in specs.items() if specs and profile.sample.crops else ():
        cost: Any
        if isinstance(spec, Detectors):
            cost = estimator.measure_detector_cost(name, spec)
        else:
            cost = estimator.measure_training_cost(name, spec)
        if time_budget:
            specs[name] = spec = cost.shorten_training(spec, time_budget / len(specs))
        view_count = getattr(spec, "views", 1) * estimator.count_extracted_images()
        seconds[name] = cost.estimate_seconds(spec) + view_count / cost.rates.inference
    recipe = recipe.model_copy(update={"features": recipe.features | specs})
    return RunPlan(recipe, len(profile.locations), {k: s for k, s in seconds.items() if s})
