"""Divides prediction among the cores, so that one thread decodes while another runs a network."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import TypeVar

from threadpoolctl import get_cached_controller

from drpipe.resources import count_cpus

CHUNK_ROWS = 8
MAX_THREADS = 16  # with more, the GIL is the bottleneck
Result = TypeVar("Result")
_blas_lock = threading.Lock()
_active_calls: set[ExitStack] = set()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Idle BLAS threads busy-wait, which slows the networks down. Libraries that are already
    limited are skipped: restoring that value could outlast the overlapping call that set it."""
    with _blas_lock:
        pools = get_cached_controller().select(user_api="blas")
        paths = [pool["filepath"] for pool in pools.info() if pool["num_threads"] > 1]
        limit = pools.select(filepath=paths).limit(limits=1)
    with limit:
        yield


@contextmanager
def map_chunks(
    function: Callable[[Sequence[str], int], Result], locations: Sequence[str]
) -> Iterator[Iterator[tuple[int, Result]]]:
    """Yields each chunk's length and `function(chunk, thread_count)`, in order. One thread for each
    image has the best throughput. A lone image in a lone call gets every core, for latency."""
    core_count = min(count_cpus(), MAX_THREADS)
    chunk_size = max(1, min(CHUNK_ROWS, len(locations) // core_count))
    chunks = [locations[i : i + chunk_size] for i in range(0, len(locations), chunk_size)]
    with limit_blas_threads(), ExitStack() as stack:
        _active_calls.add(stack)
        stack.callback(_active_calls.remove, stack)
        thread_count = core_count if len(locations) == len(_active_calls) == 1 else 1
        if len(chunks) > 1:
            executor = ThreadPoolExecutor(core_count)
            stack.callback(executor.shutdown, cancel_futures=True)
            results = executor.map(function, chunks, repeat(thread_count))
        else:
            results = map(function, chunks, repeat(thread_count))
        yield zip(map(len, chunks), results, strict=True)
