"""A simulation: `train`'s stages on as many images as EyePACS has, against 64 stub workers."""

import multiprocessing
import resource
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import simplejpeg
from distributed import Client
from threadpoolctl import threadpool_limits
from upath import UPath

from benchmarks import eyepacs_mock
from benchmarks.harness import Bench
from benchmarks.inputs import ensure_directory
from benchmarks.stub_cluster import SECONDS, WORKER_COUNT, run_stub_task, start_stub_cluster
from drpipe.cache.crops import CropCache
from drpipe.compute import Config, InlineCompute, Proposer, Trial
from drpipe.datasets import ingestion
from drpipe.datasets.options import DataOptions
from drpipe.datasets.snapshot import Snapshot
from drpipe.engines.dask_cluster import run_batches
from drpipe.garbage import raise_gc_thresholds
from drpipe.imaging.synthetic import draw_fundus
from drpipe.jobs import cached_features
from drpipe.recipes.loading import load_recipe
from drpipe.registry import promotion, release
from drpipe.registry.candidate import Candidate
from drpipe.registry.reuse import resolve_job
from drpipe.registry.versions import ModelRegistry
from drpipe.selection import search
from drpipe.sources.s3 import cache_metadata
from drpipe.workspace import create_workspace

# One trial: with a core for each, a search takes as long as its slowest.
OVERRIDES = (
    "features.dinov2=null",
    "classifiers.ridge.space={link: identity, gamma: 0.3, penalty: 0.3}",
)
CONVNEXT_SECONDS = 0.6
TARGET_EFFICIENCY, TARGET_BYTES = 0.85, 4e9


@dataclass
class StageTimes:
    task_seconds: float = 0  # summed over all tasks
    parallel_seconds: float = 0  # from submitting tasks to their last result
    driver_seconds: float = 0  # the rest, in which every worker is idle

    def describe(self) -> str:
        single_seconds = self.task_seconds + self.driver_seconds
        seconds = self.parallel_seconds + self.driver_seconds
        return (
            f"tasks {self.task_seconds:,.0f} s, driver {self.driver_seconds:.1f} s "
            f"(serial share {self.driver_seconds / single_seconds:.2%}), elapsed {seconds:.1f} s, "
            f"efficiency {single_seconds / (WORKER_COUNT * seconds):.1%}"
        )


def _run_trial(trial: Trial, config: Config, shared: Any) -> list[dict[str, Any]]:
    with threadpool_limits(1):
        return list(trial(config, shared))


class SimulatedCompute(InlineCompute):
    def __init__(self, client: Client) -> None:
        super().__init__("float32")
        self.client, self.times = client, StageTimes()
        self.stages: dict[str, StageTimes] = {}

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        self.stages[name] = self.times = StageTimes()
        start_time = time.monotonic()
        yield
        self.times.driver_seconds = time.monotonic() - start_time - self.times.parallel_seconds
        print(f"  {name}: {self.times.describe()}, {_get_peak_bytes() / 1e9:.1f} GB", flush=True)

    def count_workers(self, *, gpu: bool = False) -> int:
        return WORKER_COUNT

    def map(
        self, function: Callable[[Any], Any], batches: Sequence[Any], *, gpu: bool = False
    ) -> Iterator[Any]:
        start_time, task = time.monotonic(), partial(run_stub_task, function)
        for result, seconds in run_batches(self.client, task, batches, gpu):
            self.times.task_seconds += seconds
            yield result
        self.times.parallel_seconds += time.monotonic() - start_time

    def tune(self, trial: Trial, shared: Any, proposer: Proposer, **resources: Any) -> None:
        """Trials are real, and run on one core of another process in place of a Ray worker."""
        start_time = time.monotonic()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            while (config := proposer.ask()) is not None:
                *_, result = pool.submit(_run_trial, trial, config, shared).result()
                self.times.task_seconds += result["seconds"]
                proposer.tell(config, result)
        self.times.parallel_seconds += time.monotonic() - start_time


def _get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _write_listing(tables: dict[str, pd.DataFrame], directory: Path) -> None:
    """EyePACS's directories and label tables. Only the stubs would read an image."""
    for (split, table), name in zip(
        tables.items(), ("trainLabels", "retinopathy_solution"), strict=True
    ):
        (directory / split).mkdir()
        table.to_csv(directory / f"{name}.csv", index=False)
        for image in table["image"]:
            (directory / split / f"{image}.jpeg").write_text(image)


def _run_stages(data: Path, workspace: UPath, compute: SimulatedCompute) -> None:
    """What the tasks of `flows/train.py` call, in their order."""

    def create_directory() -> UPath:
        return workspace / "candidates" / uuid.uuid4().hex

    recipe, registry = load_recipe("default", OVERRIDES), ModelRegistry(workspace, "dr")
    crops, source = CropCache(workspace, recipe.crop_size), ([str(data)], DataOptions(), None)
    with compute.measure_stage("discover"), cache_metadata():
        snapshot = Snapshot.from_paths(workspace, *source)
        listing = ingestion.list_and_hash_images(workspace, *source, compute)
    with compute.measure_stage("preprocess"):
        ingestion.fill_crops(listing.images, crops, 0, compute)
    with compute.measure_stage("catalog"):
        uri = ingestion.write_catalog(listing, crops, snapshot, None, compute).uri
        del listing
    with compute.measure_stage("extract"):
        job = resolve_job(workspace, uri, recipe, compute, create_directory)
        job.check_trainable()
        cached_features.fill_all_caches(job, compute)
    with compute.measure_stage("search"):
        ranked = search.search_classifiers(job, compute)
    with compute.measure_stage("fit"):
        candidate = Candidate.save(create_directory(), job, search.fit_model(job, ranked, compute))
    with compute.measure_stage("evaluate"):
        assessment = release.evaluate_candidate(job, candidate, compute, synthetic=True)
    with compute.measure_stage("register"):
        decision = promotion.evaluate_promotion(
            job, assessment, candidate.out_of_fold, registry, compute
        )
        lineage = release.build_lineage(job, job, {"recipe_name": "scaling"})
        release.register_candidate(job, registry, candidate, assessment, decision, lineage)


def _print_totals(stages: dict[str, StageTimes]) -> None:
    # Longer tasks would only dilute the scheduler's overhead, which this scales up with them.
    factor, extract = CONVNEXT_SECONDS / SECONDS["features"], stages["extract"]
    scaled = replace(
        extract,
        task_seconds=factor * extract.task_seconds,
        parallel_seconds=factor * extract.parallel_seconds,
    )
    print(f"  extract, scaled to ConvNeXt-T: {scaled.describe()}")
    for title, times in ("whole", stages), ("whole, scaled", stages | {"extract": scaled}):
        total = StageTimes(*np.sum([astuple(stage) for stage in times.values()], axis=0))
        print(f"  {title}: {total.describe()} (aim: {TARGET_EFFICIENCY:.0%})")
    print(f"  driver: {_get_peak_bytes() / 1e9:.2f} GB (aim: under {TARGET_BYTES / 1e9:.0f})")


def run(bench: Bench) -> None:
    raise_gc_thresholds()
    tables = dict(zip(("train", "test"), eyepacs_mock.load_tables(bench), strict=True))
    labels = pd.concat(tables.values())
    data = ensure_directory(
        bench.directory / f"listing-{len(labels)}", partial(_write_listing, tables)
    )
    grades = dict(zip(labels["image"], labels["level"], strict=True))
    photograph = simplejpeg.encode_jpeg(draw_fundus(2, np.random.default_rng(0))[0])
    with (
        tempfile.TemporaryDirectory(dir=bench.directory) as scratch,
        start_stub_cluster(Path(scratch), grades, photograph) as client,
        # The report's heat maps are real.
        mock.patch("drpipe.evaluation.assessment._read_if_unchanged", return_value=photograph),
    ):
        create_workspace(workspace := UPath(scratch, "workspace"))
        _run_stages(data, workspace, compute := SimulatedCompute(client))
    _print_totals(compute.stages)
