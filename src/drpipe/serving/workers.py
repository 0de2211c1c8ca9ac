"""A bounded queue of requests, and the threads that grade them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from fastapi import HTTPException

from drpipe.resources import count_cpus

MIN_WORKERS, MAX_WORKERS = 2, 4  # with more, the GIL is the bottleneck
Result = TypeVar("Result")


class WorkerPool:
    """Only the event loop's thread changes `queue_length`, so it needs no lock."""

    def __init__(self, max_queue: int) -> None:
        self.max_queue, self.queue_length = max_queue, 0
        worker_count = min(max(count_cpus(), MIN_WORKERS), MAX_WORKERS)
        self._executor = ThreadPoolExecutor(worker_count, "grade")

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Call before reading the body, so that `max_queue` also bounds the uploads in memory."""
        if self.queue_length >= self.max_queue:
            message = f"The queue is full ({self.max_queue} requests). Try again in a moment."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.queue_length += 1
        try:
            yield
        finally:
            self.queue_length -= 1

    async def run_job(self, job: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._executor.submit(job))
