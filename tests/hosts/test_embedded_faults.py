"""Embedded runs with injected faults end with the same predictions as a run without."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from drpipe.registry.versions import ModelRegistry
from drpipe.workspace import resolve_workspace

from .watching import FEATURES, KEYPOINT_STORE, MANIFEST, TRIAL, TRIAL_RECORD, wait_until

IMAGE_COUNT, TRIAL_COUNT = 120, 6


@pytest.fixture(scope="module")
def expected(bench, reference_workspace):
    return bench.predict(reference_workspace)


@pytest.fixture(autouse=True)
def assert_no_leaked_processes(bench):
    yield
    assert not bench.kill_leaked_processes()


@pytest.fixture
def workspace(make_workspace, tmp_path):
    return make_workspace(tmp_path / "workspace")


def list_versions(workspace):
    return ModelRegistry(resolve_workspace(workspace), "dr").list_numbers()


def list_feature_files(workspace, pattern):
    paths = workspace.glob(f"cache/*/features/*/{pattern}")
    return [path for path in paths if KEYPOINT_STORE not in path.parts]


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_a_run_survives_killed_dask_and_ray_workers(bench, spy, workspace, expected):
    traps = spy.set_trap(FEATURES, after=2), spy.set_trap(TRIAL, after=1)
    run = bench.train(workspace)
    for trap in traps:
        blocked_write = run.wait_for_trap(trap)
        os.kill(blocked_write.pid, signal.SIGKILL)
    run.wait_for_result()
    assert blocked_write.path in [write.path for write in spy.list_writes(TRIAL)]  # retried
    bench.assert_same_predictions(workspace, expected)


def test_a_run_resumes_after_a_kill_in_each_stage(bench, spy, workspace, expected):
    def get_runner_process(run):
        children = psutil.Process(run.process.pid).children()
        return next(child for child in children if "drpipe.engines.runner" in child.cmdline())

    # In the features, the command itself: the flow's process must notice, and stop the engines.
    trap = spy.set_trap(FEATURES, after=3)
    (run := bench.train(workspace)).wait_for_trap(trap)
    run.process.kill()
    assert not bench.kill_leaked_processes()
    kept = {write.path for write in spy.list_writes(FEATURES)}

    # In the search and while registering, the flow's process, which gets no time to clean up.
    for trap in (spy.set_trap(TRIAL_RECORD, after=3), spy.set_trap(MANIFEST)):
        (run := bench.train(workspace)).wait_for_trap(trap)
        get_runner_process(run).kill()
        assert "The run was killed" in run.wait_for_result(code=1)["error"]
        assert not bench.kill_leaked_processes()
        assert list_versions(workspace) == []

    summary = bench.train(workspace).wait_for_result()
    assert summary["computed"] == {"preprocess": 0, "features": 0}
    assert (summary["version"], summary["champion"]) == (1, True)
    bench.assert_same_predictions(workspace, expected)
    # Nothing that had been finished was done again.
    segments = list_feature_files(workspace, "*.json")
    assert len(kept) >= 3 and kept <= set(map(str, segments))
    assert sum(len(json.loads(file.read_text())["keys"]) for file in segments) == 2 * IMAGE_COUNT
    records = spy.list_writes(TRIAL_RECORD)
    artifact_paths = [write.path for write in spy.list_writes(TRIAL)]
    assert len(records) == TRIAL_COUNT
    for record in records[:3]:
        assert artifact_paths.count(record.path.replace(".json", ".artifact")) == 1


@pytest.fixture
def small_disk(tmp_path, spy):
    """A directory, a function that fills its disk, and a file whose removal frees the space."""
    (directory := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=384m", "tmpfs", directory]).returncode:
        flag = spy.directory / "disk-full"  # with no right to mount, drpipe's own writes fail
        yield directory, flag.touch, flag
        return

    def fill():
        with suppress(OSError), (directory / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))

    yield directory, fill, directory / "filler"
    subprocess.run(["umount", "--lazy", directory], check=True)


def test_a_full_disk_fails_clearly_and_the_next_run_recovers(
    bench, spy, small_disk, make_workspace, expected
):
    directory, fill, filler = small_disk
    workspace, trap = make_workspace(directory / "workspace"), spy.set_trap(FEATURES, after=3)
    (run := bench.train(workspace)).wait_for_trap(trap)
    fill()
    trap.release()
    assert "The disk is full" in run.wait_for_result(code=1)["error"]
    assert list_versions(workspace) == []
    filler.unlink()
    assert bench.train(workspace).wait_for_result()["computed"]["preprocess"] == 0
    bench.assert_same_predictions(workspace, expected)


def test_a_damaged_cache_is_computed_again(bench, spy, reference_workspace, workspace, expected):
    shutil.copytree(reference_workspace / "cache", workspace / "cache")
    flip_bit(min(list_feature_files(workspace, "*.zarr/c/0/0")))
    for chunk in workspace.glob("cache/*/crops/*/*.zarr/c/0"):  # so also the one that it came from
        flip_bit(chunk)
    assert 0 < bench.train(workspace).wait_for_result()["computed"]["features"] < IMAGE_COUNT
    assert len(spy.list_writes(FEATURES)) == 1
    bench.assert_same_predictions(workspace, expected)


def test_a_damaged_model_is_refused_and_can_be_made_again(
    bench, reference_workspace, tmp_path, expected
):
    workspace = shutil.copytree(reference_workspace, tmp_path / "workspace")
    out = tmp_path / "grades.csv"
    flip_bit(next(workspace.glob("models/dr/1-*/*.safetensors")))
    options = "--model", "dr", "--out", out, "--workspace", workspace
    assert (
        "dr:1 is damaged"
        in bench.start_command("predict", bench.data, *options).wait_for_result(1)["error"]
    )
    assert not out.exists()
    assert bench.train(workspace).wait_for_result()["version"] == 2
    bench.assert_same_predictions(workspace, expected, "dr:2")


def test_concurrent_runs_get_different_version_numbers(bench, spy, workspace, expected):
    """They fill one cache at once, and the first to register version 1 is blocked."""
    trap = spy.set_trap(MANIFEST)
    runs = {name: bench.train(workspace, name=name) for name in ("first", "second")}
    wait_until(lambda: any(run.has_ended() for run in runs.values()), "a run to end")
    loser = runs.pop(wait_until(trap.get_caught_write, "a run to register").writer)
    assert runs.popitem()[1].wait_for_result()["version"] == 1
    trap.release()
    assert loser.wait_for_result()["version"] == 2
    assert len(list(workspace.glob("models/dr/[0-9]*"))) == 2
    for model in ("dr", "dr:2"):
        bench.assert_same_predictions(workspace, expected, model)
