"""Fine-tuning on several Ray Train workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from drpipe.compute import DataParallelism
from drpipe.engines.settings import Settings
from drpipe.engines.train_plan import plan_group
from drpipe.errors import InputError

CPU_NODE, GPU_NODE = {"CPU": 2}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "parallelism", "requested_count", "expected"),
    [
        ([CPU_NODE], (16, 4), None, (1, {"CPU": 2}, {})),
        ([CPU_NODE] * 3, (16, 4), None, (2, {"CPU": 2}, {})),
        ([CPU_NODE] * 3, (16, 4), 1, (1, {"CPU": 2}, {})),
        ([CPU_NODE] * 3, (16, 1), 3, (1, {"CPU": 2}, {})),
        ([CPU_NODE] * 9, (3, 16), None, (3, {"CPU": 2}, {})),
        ([{"CPU": 8}] * 3, (16, 4), None, (1, {"CPU": 8}, {})),
        ([CPU_NODE], (16, 4), 9, (2, {"CPU": 1}, {"OMP_NUM_THREADS": "2"})),
        ([CPU_NODE, GPU_NODE, GPU_NODE], (32, 1), None, (8, {"CPU": 4, "GPU": 1}, {})),
        ([GPU_NODE], (32, 1), 9, (4, {"CPU": 4, "GPU": 1}, {})),
        ([GPU_NODE], (2, 4), None, (2, {"CPU": 4, "GPU": 1}, {})),
    ],
)
def test_group_planning(monkeypatch, nodes, parallelism, requested_count, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert plan_group(nodes, DataParallelism(*parallelism), requested_count) == expected


def test_an_invalid_worker_count_is_refused(monkeypatch):
    monkeypatch.setenv("DRPIPE_TRAIN_WORKERS", "0")
    with pytest.raises(InputError, match="DRPIPE_TRAIN_WORKERS is '0'"):
        Settings.from_environment()


@pytest.mark.slow
def test_two_workers_survive_a_kill_and_give_the_weights_of_one(stages, synthetic, tmp_path):
    overrides = "features.network.size=64", "features.network.epochs=3"
    job = stages.job(synthetic, *overrides, recipe="fine-tuned")
    environment = os.environ | {"DRPIPE_WORKERS": "2", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("OMP_NUM_THREADS", None)  # Ray derives it from a worker's CPUs
    script = Path(__file__).with_name("ray_train_driver.py")
    command = [sys.executable, script, stages.workspace.path, job.catalog.uri, *overrides]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
