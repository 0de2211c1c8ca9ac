"""A real Dask scheduler, and workers that sleep in place of all work on pixels.

The workers run drpipe's own task functions, so batches, results and Zarr segments are real. All of
them are threads of one process, which would be too slow for anything else."""

import asyncio
import hashlib
import logging
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import dask
import numpy as np
from distributed import Client, Scheduler, Security, Worker

from drpipe.garbage import raise_gc_thresholds
from drpipe.imaging import keypoints, preprocess
from drpipe.imaging.inspection import Inspection

WORKER_COUNT = 64
# Measured on one AVX2 core, for EyePACS originals.
SECONDS = {
    "hash": 0.001,  # assumed, for a file of 1 MB
    "crop": 0.037,
    "signature": 0.005,
    "features": 0.075,
    "table": 3.6e-6,  # for each view, in each of copy matching's tables
    "pair": 0.00041,
}
FEATURE_WIDTH = 4608  # of the `default` recipe's ConvNeXt-T
VOTES_PER_VIEW = 30  # that each task of copy matching returns for EyePACS
DASK_CONFIG = {
    # Per-process chores, which 64 workers would repeat in one process.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_task = threading.local()


def run_stub_task(function: Callable[[Any], Any], batch: Any) -> tuple[Any, float]:
    """Returns the result, no sooner than after the seconds that the real task takes, and those."""
    start_time, _task.seconds = time.monotonic(), 0.0
    result = function(batch)
    time.sleep(max(0, start_time + _task.seconds - time.monotonic()))
    return result, _task.seconds


def _install_stubs(grades: dict[str, int], inspection: Inspection) -> None:
    """An image's bytes, and its crop, are its name."""

    def charge_time(kind: str, count: int = 1) -> None:
        _task.seconds += SECONDS[kind] * count

    def read_image(location: str) -> bytes:
        return location.rpartition("/")[2].removesuffix(".jpeg").encode()

    def prefetch_images(locations: Iterable[str]) -> Any:
        return nullcontext(SimpleNamespace(result=partial(read_image, name)) for name in locations)

    def hash_batch(locations: Sequence[str]) -> dict[str, tuple[str, int, str]]:
        charge_time("hash", len(locations))
        return {name: (hashlib.sha256(read_image(name)).hexdigest(), 10, "") for name in locations}

    def preprocess_image(data: bytes, size: int) -> tuple[bytes, Inspection]:
        charge_time("crop")
        fingerprint = hashlib.shake_128(data).hexdigest(len(inspection.fingerprint) // 2)
        return data, inspection.model_copy(update={"fingerprint": fingerprint})

    def compute_signature(crop: bytes) -> bytes:
        charge_time("signature")
        return hashlib.shake_128(crop).digest(keypoints.VIEW.itemsize)

    def extract_features(_: Any, crops: Sequence[bytes], *_arguments: Any) -> np.ndarray:
        charge_time("features", len(crops))
        rows = np.random.default_rng(list(crops[0])).random((len(crops), FEATURE_WIDTH), np.float32)
        rows[:, :100] += np.array([[grades[crop.decode()] / 20] for crop in crops])
        return rows

    def collect_votes(descriptors: np.ndarray, permutations: np.ndarray) -> np.ndarray:
        """As in EyePACS: many single votes, and about one pair to verify for each view."""
        view_count, keypoint = len(descriptors), int(permutations[0, 0])
        charge_time("table", view_count * len(permutations))
        random_pairs = np.random.default_rng(keypoint).integers(
            view_count**2, size=VOTES_PER_VIEW * view_count
        )
        adjacent_pairs = np.arange(view_count - 1) * (view_count + 1) + 1
        return np.concatenate([random_pairs, adjacent_pairs]) * keypoints.KEYPOINT_COUNT + keypoint

    def is_same_retina(*_: Any) -> bool:
        charge_time("pair")
        return False

    for target, stub in {
        "datasets.hashing._hash_local_files": hash_batch,
        "cache.crops.prefetch_images": prefetch_images,
        "imaging.preprocess.preprocess_image": preprocess_image,
        "imaging.keypoints.compute_signature": compute_signature,
        "imaging.keypoint_matching._collect_votes": collect_votes,
        "imaging.keypoint_matching._is_same_retina": is_same_retina,
        "extraction.pipeline.Extraction.run": extract_features,
    }.items():
        mock.patch(f"drpipe.{target}", stub).start()


def _serve_forever(start_servers: Callable[[], Any]) -> None:
    async def serve() -> None:
        await start_servers()
        await asyncio.Event().wait()

    logging.getLogger("distributed").setLevel(logging.ERROR)
    with dask.config.set(DASK_CONFIG):
        asyncio.run(serve())


def _run_scheduler(options: dict[str, Any]) -> None:
    _serve_forever(lambda: Scheduler(port=0, **options))


def _run_workers(options: dict[str, Any], grades: dict[str, int], photograph: bytes) -> None:
    import drpipe.cache.features  # noqa: F401 - a cluster's workers have imported drpipe before

    raise_gc_thresholds()
    _install_stubs(grades, preprocess.preprocess_image(photograph)[1])
    options |= {"nthreads": 1, "memory_limit": 0}
    _serve_forever(lambda: asyncio.gather(*(Worker(**options) for _ in range(WORKER_COUNT))))


@contextmanager
def start_stub_cluster(
    directory: Path, grades: dict[str, int], photograph: bytes
) -> Iterator[Client]:
    """On loopback, with TLS. Every image gets the inspection of `photograph`."""
    connection = {"security": Security.temporary(), "scheduler_file": str(directory / "scheduler")}
    options = connection | {"protocol": "tls", "host": "127.0.0.1", "dashboard": False}
    options["dashboard_address"] = "127.0.0.1:0"
    worker_arguments = options | {"local_directory": str(directory)}, grades, photograph
    with ExitStack() as stack:
        for target, arguments in (_run_scheduler, (options,)), (_run_workers, worker_arguments):
            process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        client = stack.enter_context(Client(**connection, set_as_default=False))
        client.wait_for_workers(WORKER_COUNT, timeout=120)
        yield client
