"""How long a network trains, and how to shorten that to a time budget."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import pandas as pd

from drpipe.errors import InputError
from drpipe.networks.spec import (
    MAX_DETECTOR_VALIDATION_IMAGES,
    MIN_DETECTOR_IMAGES,
    Detectors,
    TrainerSpec,
)
from drpipe.planning.throughput import NetworkRates
from drpipe.progress import format_duration

PLANNED_SHARE = 0.92  # of a budget; the rest absorbs the error of the measured rates
MIN_CURVE_POINTS, MAX_VALIDATION_SHARE = 4, 0.1
DETECTOR_EPOCH_COST = 0.02  # relative to one pass of the backbone
Trained = TypeVar("Trained", bound=TrainerSpec)


def parse_duration(duration: str | float | timedelta) -> float:
    """Seconds. A number is seconds already, and text needs a unit."""
    try:
        unit = "s" if isinstance(duration, int | float) else None
        seconds = pd.Timedelta(duration, unit).total_seconds()
    except (ValueError, OverflowError):
        seconds = math.nan
    if not seconds >= 1:
        raise InputError(
            f"--time-budget is {duration!r}. Give a duration such as 45m, 2h or 1h30m."
        )
    return float(seconds)


def _count_trials(spec: TrainerSpec) -> int:
    return math.prod(len(values) or 1 for _, values in spec.space)


@dataclass(frozen=True)
class _Workload:
    rates: NetworkRates
    training_count: int
    validation_count: int


class TrainingCost(_Workload):
    @property
    def validation_seconds(self) -> float:
        return self.validation_count / self.rates.inference

    def estimate_seconds(self, spec: TrainerSpec) -> float:
        """An upper limit, if training stops early or `spec.space` is searched."""
        epoch_seconds = spec.count_epoch_images(self.training_count) / self.rates.training
        return _count_trials(spec) * spec.epochs * (epoch_seconds + self.validation_seconds)

    def shorten_training(self, spec: Trained, budget_seconds: float) -> Trained:
        """A complete schedule that fits, since one cut off at a high learning rate grades worse."""
        share = PLANNED_SHARE * budget_seconds / (seconds := self.estimate_seconds(spec))
        if share >= 1:
            return spec
        trial_seconds = share * seconds / _count_trials(spec)
        affordable_points = int(MAX_VALIDATION_SHARE * trial_seconds / self.validation_seconds)
        curve_points = min(spec.epochs, MIN_CURVE_POINTS, affordable_points)
        epochs = max(math.ceil(share * spec.epochs), curve_points)
        epoch_size = int((trial_seconds / epochs - self.validation_seconds) * self.rates.training)
        if epoch_size < spec.batch_size:
            raise InputError(
                f"--time-budget leaves {format_duration(budget_seconds)} for a network whose "
                f"validation alone takes {format_duration(self.validation_seconds)}. Raise it."
            )
        return spec.model_copy(update={"epochs": epochs, "epoch_size": epoch_size})


class DetectorCost(_Workload):
    """Both `rates` are the frozen backbone's."""

    def estimate_seconds(self, spec: Detectors) -> float:
        image_count = min(self.training_count, spec.max_images or self.training_count)
        pass_count = image_count * (1 + DETECTOR_EPOCH_COST * spec.epochs)
        return pass_count / self.rates.training + self.validation_seconds

    @property
    def validation_seconds(self) -> float:
        return min(self.validation_count, MAX_DETECTOR_VALIDATION_IMAGES) / self.rates.inference

    def shorten_training(self, spec: Detectors, budget_seconds: float) -> Detectors:
        seconds = PLANNED_SHARE * budget_seconds
        if self.estimate_seconds(spec) <= seconds:
            return spec
        pass_count = (seconds - self.validation_seconds) * self.rates.training
        max_images = int(pass_count / (1 + DETECTOR_EPOCH_COST * spec.epochs))
        if max_images < MIN_DETECTOR_IMAGES:
            raise InputError(
                f"--time-budget leaves {format_duration(budget_seconds)} for detectors, which is "
                f"too short for {MIN_DETECTOR_IMAGES} training images. Raise it."
            )
        return spec.model_copy(update={"max_images": max_images})
