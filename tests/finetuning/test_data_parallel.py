"""Real Gloo process groups, without Ray."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data-parallel")
    command = [sys.executable, Path(__file__).with_name("data_parallel_worker.py"), directory]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return directory


def read_weights(directory):
    [path] = directory.glob("*.artifact")
    return path.read_bytes()


def count_loaded_rows(directory):
    return Counter(row for log in directory.glob("rows-*") for row in log.read_text().split())


def test_the_weights_do_not_depend_on_the_number_of_workers(runs):
    assert read_weights(runs / "three") == read_weights(runs / "one")


def test_each_image_is_decoded_by_one_worker(runs):
    assert len(list(runs.glob("three/rows-*"))) == 3
    assert count_loaded_rows(runs / "three") == count_loaded_rows(runs / "one")


def test_a_killed_group_resumes_with_another_number_of_workers(runs):
    assert read_weights(runs / "resumed") == read_weights(runs / "one")
    assert len((runs / "resumed" / "rows-0-of-1").read_text().split()) == 7 + 7 + 3


def test_all_workers_stop_at_the_deadline_of_rank_0(runs):
    assert read_weights(runs / "late-two") == read_weights(runs / "late-one")
    assert read_weights(runs / "late-one") != read_weights(runs / "one")
