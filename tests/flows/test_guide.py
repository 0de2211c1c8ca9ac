"""Runs the commands of docs/guide.md. DRPIPE_TEST_VENV selects another installation of drpipe."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from drpipe import models
from drpipe.imaging.synthetic import write_dataset

GUIDE = Path(__file__).parents[2] / "docs" / "guide.md"


@pytest.mark.slow
def test_the_guide_ends_with_a_served_calibrated_model(tmp_path):
    write_dataset(tmp_path / "download", patients=50)
    write_dataset(tmp_path / "clinic", patients=40, first=500)
    write_dataset(tmp_path / "today", patients=3, first=1042)
    (tmp_path / "today" / "images").rename(tmp_path / "images")
    (tmp_path / "today" / "labels.csv").unlink()
    (tmp_path / "images").rename(tmp_path / "today")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    commands = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    script = "trap 'kill $(jobs -p); wait' EXIT\n" + commands.replace("8000", port)
    binaries = Path(os.environ.get("DRPIPE_TEST_VENV", sys.prefix), "bin")
    environment = os.environ | {"PATH": f"{binaries}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    result = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

    versions = models.list_versions(workspace=tmp_path / "drpipe-workspace")["models"]
    assert [f"{v['model']}:{v['version']}" for v in versions] == ["dr:1", "dr:2", "local:1"]
    assert "0 2 * * *" in result.stdout
    assert all((tmp_path / name).stat().st_size for name in ("crops.jpg", "work-list.html"))
    response = json.loads(result.stdout.splitlines()[-1])
    assert response["model"] == "local:1"
    expected_scores = pd.read_csv(tmp_path / "grades.csv")["score"][:2].tolist()
    assert [row["score"] for row in response["images"]] == pytest.approx(expected_scores, abs=0.02)
