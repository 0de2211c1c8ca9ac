"""The headline figure of `fast`, from the real command on real photographs."""

import os
from pathlib import Path

import pytest

DATA = os.environ.get("DRPIPE_TEST_DATA")


@pytest.mark.slow
@pytest.mark.skipif(not DATA, reason="DRPIPE_TEST_DATA is not set")
def test_fast_reaches_its_target_on_eyepacs(cli, tmp_path):
    options = "--recipes", "fast", "--test-fraction", 0, "--workspace", tmp_path, "--json"
    [row] = cli("compare", Path(DATA, "eyepacs"), *options).json["leaderboard"]
    assert row["qwk"] >= 0.48
    assert row["coverage"] >= 0.98
