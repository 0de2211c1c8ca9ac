import subprocess
import sys

from drpipe.grading.threads import map_chunks

OVERLAPPING_CALLS = """
from concurrent.futures import ThreadPoolExecutor

import numpy
from threadpoolctl import threadpool_info, threadpool_limits

from drpipe.grading.threads import map_chunks

threads = [ThreadPoolExecutor(1) for _ in range(2)]
calls = [map_chunks(lambda *_: None, ["a", "b"]) for _ in threads]
with ThreadPoolExecutor() as setup:  # threadpoolctl ignores other threads while this one lives
    setup.submit(threadpool_limits, 2).result()
for method, arguments in ("__enter__", []), ("__exit__", [None] * 3):
    for thread, call in zip(threads, calls):
        thread.submit(getattr(call, method), *arguments).result()
    print(*{pool["num_threads"] for pool in threadpool_info()})
"""


def test_overlapping_calls_on_two_threads_restore_the_blas_thread_count():
    # In a new process, because the limit is global.
    output = subprocess.check_output([sys.executable, "-c", OVERLAPPING_CALLS], text=True)
    assert output.split() == ["1", "2"]


def test_a_lone_image_gets_every_core_only_without_other_calls(monkeypatch):
    monkeypatch.setattr("drpipe.grading.threads.count_cpus", lambda: 4)

    def get_thread_count(_chunk, thread_count):
        return thread_count

    with map_chunks(get_thread_count, ["a"]) as first:
        assert list(first) == [(1, 4)]
        with map_chunks(get_thread_count, ["b"]) as second:
            assert list(second) == [(1, 1)]
