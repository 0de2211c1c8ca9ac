"""`drpipe serve` with `fast`: latency, throughput beside `predict`, and memory over time."""

import http.client
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

import drpipe
from benchmarks import inputs
from benchmarks.harness import Bench, run_in_subprocess

CLIENT_COUNT = 16
MAX_LATENCY_SECONDS, MIN_THROUGHPUT_RATIO = 0.15, 0.8
MAX_BATCH_SIZE = 320
MEMORY_SAMPLE_COUNT = 20
Post = Callable[[int], float]  # grades the original with this index, and returns its score


def prepare_predict(model: str, workspace: str | None, directory: str) -> Callable[[], list[float]]:
    predictor = drpipe.load(model, workspace=workspace)
    return lambda: predictor.predict(directory)["score"].tolist()


@contextmanager
def start_server(model: str, workspace: Path | None) -> Iterator[tuple[psutil.Process, Any]]:
    command = [sys.executable, "-m", "drpipe", "serve", "--model", model, "--port=0", "--json"]
    command += [f"--workspace={workspace}"] if workspace else []
    environment = os.environ | {"DRPIPE_SERVE_TOKEN": ""}  # so that it generates and prints one
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            lines = itertools.takewhile(lambda line: line != b"}\n", process.stdout)
            yield psutil.Process(process.pid), json.loads(b"".join(lines) + b"}")
        finally:
            process.terminate()


def create_client(address: dict[str, str], originals: list[Path]) -> Post:
    """The bodies are encoded once, because the clients share the server's cores."""
    url, headers = httpx.URL(address["url"]), {"Authorization": f"Bearer {address['token']}"}
    requests = [
        httpx.Request("POST", url, headers=headers, files={"images": (p.name, p.read_bytes())})
        for p in originals
    ]
    bodies = [request.read() for request in requests]

    def post_original(index: int) -> float:
        index %= len(originals)
        with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
            connection.request("POST", "/v1/grade", bodies[index], dict(requests[index].headers))
            return json.load(connection.getresponse())["images"][0]["score"]

    return post_original


def post_concurrently(post: Post, count: int) -> list[float]:
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return list(pool.map(post, range(count)))


def measure_latency(post: Post, count: int) -> None:
    seconds = []
    for index in range(count):
        start_time = time.perf_counter()
        post(index)
        seconds.append(time.perf_counter() - start_time)
    median, tail = 1000 * np.percentile(seconds, [50, 95])
    verdict = "meets" if median < 1000 * MAX_LATENCY_SECONDS else "SHORT OF"
    print(
        f"  one original: median {median:.0f} ms, 95th percentile {tail:.0f} ms "
        f"({verdict} {1000 * MAX_LATENCY_SECONDS:.0f} ms)",
        flush=True,
    )


def measure_memory(post: Post, process: psutil.Process, request_count: int) -> None:
    sizes = []
    for _ in range(MEMORY_SAMPLE_COUNT):
        post_concurrently(post, max(request_count // MEMORY_SAMPLE_COUNT, 1))
        sizes.append(process.memory_info().rss / 2**20)
    # The first quarter is the allocator's warm-up.
    _, early, _, late = map(np.median, np.array_split(sizes, 4))
    print(f"  RSS in MiB over {request_count:,} requests: {' '.join(f'{s:.0f}' for s in sizes)}")
    print(f"  last quarter against second quarter: {late - early:+.0f} MiB", flush=True)


def run(bench: Bench) -> None:
    model, workspace = bench.model, None
    if model is None:
        model, workspace = "dr:1", inputs.get_fast_workspace(bench)
    originals, count = inputs.list_originals(bench), min(bench.request_count, MAX_BATCH_SIZE)

    def copy_originals(directory: Path) -> None:
        """Under names that give no patient, so that `predict` pairs no eyes either."""
        for index in range(count):
            content = originals[index % len(originals)].read_bytes()
            (directory / f"{index:05d}.jpeg").write_bytes(content)

    batch = inputs.ensure_directory(bench.directory / f"batch-{count}", copy_originals)
    with start_server(model, workspace) as (process, address):
        post = create_client(address, originals)
        post_concurrently(post, CLIENT_COUNT)
        measure_latency(post, min(count, 100))
        prepare = "serving.prepare_predict"
        with run_in_subprocess(prepare, model, workspace, batch) as predict:
            sides = {"ours": lambda: post_concurrently(post, count), "peer": predict}
            ours, peer = bench.time_alternately(sides).values()
        error = np.abs(np.subtract(ours.result, peer.result)).max()
        title = f"{count} originals from {CLIENT_COUNT} clients, beside a loaded `predict`"
        check = f"scores differ by up to {error:.1g}", bool(error < 0.02)
        bench.report(title, ours, peer, MIN_THROUGHPUT_RATIO, check)
        measure_memory(post, process, bench.request_count)
