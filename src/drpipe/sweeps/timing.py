"""Grading time per image. Each step is timed once, in one process and after the trials have ended,
so settings that share a step get the same time for it."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from drpipe.datasets.rows import get_locations
from drpipe.errors import StorageError
from drpipe.finetuning.training import train_networks
from drpipe.imaging.preprocess import preprocess_image
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.sources.files import read_image
from drpipe.sweeps.cross_validation import CrossValidation

TIMED_IMAGE_COUNT = 8


@dataclass
class _GradingTimer:
    seconds_by_step: dict[str, float] = field(default_factory=dict)

    def _measure(self, key: str, step: Callable[[list[Any]], object], inputs: list[Any]) -> float:
        if key not in self.seconds_by_step:
            step(inputs[:1])  # loads the network
            started = time.perf_counter()
            step(inputs)
            self.seconds_by_step[key] = (time.perf_counter() - started) / len(inputs)
        return self.seconds_by_step[key]

    def measure_features(self, job: Job, names: Collection[str]) -> float:
        """Seconds from a file to the named features, with no cache."""
        sample = get_locations(job.training.head(TIMED_IMAGE_COUNT))

        def crop_files(paths: list[str]) -> object:
            return [preprocess_image(read_image(path), job.crops.size) for path in paths]

        crops = list(job.crops.load(sample).values())
        return self._measure(job.crops.digest, crop_files, list(sample.values())) + sum(
            self._measure(cache.digest, cache.extraction.run, crops)
            for cache in cached_features.list_caches(job, 0, names)
        )


def measure_grading_times(validation: CrossValidation) -> dict[str, float]:
    """Seconds per image, by setting name. A setting that cannot grade here is marked as failed."""
    timer, seconds = _GradingTimer(), {}
    for name, (first_fold, *_) in list(validation.outcomes.items()):
        try:
            job = replace(validation.jobs[name], fold=validation.get_fold(0))
            job = train_networks(job, validation.compute)  # cached by the trial
            feature_seconds = timer.measure_features(job, first_fold.attrs["features"])
            seconds[name] = feature_seconds + first_fold.attrs["classifier_seconds"]
        except StorageError:
            raise  # no fault of the setting
        except Exception as error:
            validation.errors[name] = error
            del validation.outcomes[name]
    return seconds
