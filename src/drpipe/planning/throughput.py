"""Images per second, measured on the workers that will do the work."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from drpipe.compute import Compute, Config
from drpipe.extraction.pipeline import Extraction
from drpipe.finetuning.network_trial import DataSplit, NetworkProblem
from drpipe.selection.samplers import ListSampler
from drpipe.selection.trials import TrialScheduler

EXTRACTION_SECONDS, MAX_EXTRACTION_COUNT = 0.2, 256
TRAINING_SECONDS, MAX_TRAINING_STEPS = 4.0, 200
WARMUP_STEPS = 2  # which allocate memory and select kernels


class NetworkRates(NamedTuple):
    training: float
    inference: float


def _time_extraction(extraction: Extraction, crops: list[bytes]) -> float:
    extraction.run(crops[:1])  # loads the network
    count = 1
    while True:
        start_time = time.perf_counter()
        extraction.run([*islice(cycle(crops), count)])
        seconds = time.perf_counter() - start_time
        if seconds >= EXTRACTION_SECONDS or count >= MAX_EXTRACTION_COUNT:
            return count / seconds
        count *= 4


def measure_extraction_rate(extraction: Extraction, crops: list[bytes], compute: Compute) -> float:
    """Of all workers together. They are timed at once, as they compete for memory bandwidth."""
    batches = [crops] * compute.count_workers(gpu=extraction.uses_torch)
    function = partial(_time_extraction, extraction)
    return sum(compute.map(function, batches, gpu=extraction.uses_torch))


def _run_timing_trial(config: Config, problem: NetworkProblem) -> Iterator[dict[str, Any]]:
    start_time, trainer = time.monotonic(), problem.build_trainer({})
    batch_size, times = problem.spec.batch_size, []
    training = problem.build_dataset(problem.training, batch_size, trainer.device)
    validation = problem.build_dataset(problem.validation, batch_size, trainer.device)
    for _ in trainer.train_batches(training, validation):
        float(trainer.training_losses[-1])  # waits for a GPU
        times.append(time.monotonic())
        if len(timed := times[WARMUP_STEPS - 1 :]) > 1 and timed[-1] - timed[0] > TRAINING_SECONDS:
            break
    seconds = []
    for _ in range(2):  # the first includes the loader's start
        trainer.validation_outputs, validation_time = [], time.monotonic()
        trainer.validate(validation)
        seconds.append(time.monotonic() - validation_time)
    rates = batch_size / np.diff(timed).mean(), len(validation.grades) / seconds[-1]
    yield problem.store.write_result(config, 0.0, json.dumps(rates).encode(), start_time)


def measure_network_rates(problem: NetworkProblem, compute: Compute) -> NetworkRates:
    """Trains briefly on repeats of `problem.training`'s crops. The result is stored, so that a
    run that resumes gets the same plan."""
    crops = problem.training.inputs

    def repeat_crops(batch_count: int) -> DataSplit:
        count = batch_count * problem.spec.batch_size
        return DataSplit([*islice(cycle(crops), count)], np.arange(count) % 2)  # type: ignore[arg-type]

    spec = problem.spec.model_copy(update={"epochs": 1, "epoch_size": None, "max_steps": None})
    splits = {"training": repeat_crops(MAX_TRAINING_STEPS), "validation": repeat_crops(2)}
    scheduler = TrialScheduler(problem.store, ListSampler([{"timing": 1}]), lambda _: None, 1)
    if scheduler.next_config is not None:
        timed = replace(problem, spec=spec, **splits)  # type: ignore[arg-type]
        compute.tune(_run_timing_trial, timed, scheduler, network=True)
    return NetworkRates(*json.loads(problem.store.read_artifact({"timing": 1})))
