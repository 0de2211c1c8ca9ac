"""A container's limits, with its cgroup files mocked."""

import builtins
import io
import os

import pytest
from distributed import system

from drpipe.engines.settings import Settings
from drpipe.resources import count_cpus


@pytest.fixture
def cgroup_files(monkeypatch):
    files, open_file, exists = {}, builtins.open, os.path.exists

    def open_mocked(path, *arguments, **options):
        return io.StringIO(files[path]) if path in files else open_file(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", open_mocked)
    monkeypatch.setattr(os.path, "exists", lambda path: path in files or exists(path))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return files


def test_the_cpu_count_follows_the_quota(cgroup_files):
    cgroup_files["/sys/fs/cgroup/cpu.max"] = "250000 100000"
    assert count_cpus() == 3


def test_the_default_worker_count_follows_the_memory_limit(cgroup_files, monkeypatch):
    cgroup_files["/sys/fs/cgroup/memory.max"] = str(4 * 2**30)
    monkeypatch.setattr(system, "MEMORY_LIMIT", system.memory_limit())  # as at import
    monkeypatch.setattr("dask.system.CPU_COUNT", 64)
    assert Settings(None, None, None).workers == 1
