"""A version in a real MLflow registry, on SQLite."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pandas as pd
import pytest

import drpipe
from drpipe.registry.mlflow_model import ALIAS_PATTERN

pytestmark = pytest.mark.skipif(not find_spec("mlflow"), reason="needs the mlflow extra")
LOAD = """
import sys, mlflow, pandas
from drpipe.registry import mlflow_model, versions
from drpipe.workspace import resolve_workspace

uri, workspace, images, out = sys.argv[1:]
version = versions.resolve_version(resolve_workspace(workspace), "dr")
assert mlflow_model.export_to_mlflow(version, [], uri) == 1  # no second version
resolve_workspace(workspace).rename(workspace + "-moved")
mlflow.set_tracking_uri(uri)
model = mlflow.pyfunc.load_model("models:/dr@champion")
model.predict(pandas.DataFrame({"image": [images]})).to_parquet(out)
"""


@pytest.mark.slow
def test_mlflow_gives_the_same_predictions_without_the_workspace(stages, synthetic, cli, tmp_path):
    stages.train(synthetic)
    expected = drpipe.load("dr", workspace=stages.workspace).predict(synthetic / "images")
    uri, elsewhere = f"sqlite:///{tmp_path}/registry.db", tmp_path / "elsewhere"
    elsewhere.mkdir()
    export = "models", "export", "dr", "--mlflow", uri, "--workspace", stages.workspace, "--json"
    assert cli(*export, cwd=elsewhere).json["mlflow"] == "models:/dr/1"
    assert not list(elsewhere.iterdir())
    assert not list(tmp_path.rglob("*.pkl"))
    out = tmp_path / "grades.parquet"
    arguments = uri, str(stages.workspace), synthetic / "images", out
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", LOAD, *arguments], env=env, cwd=elsewhere, check=True)
    pd.testing.assert_frame_equal(
        pd.read_parquet(out).drop(columns="flags"), expected.drop(columns="flags"), atol=1e-5
    )
    [artifact] = (tmp_path / "registry-artifacts").rglob("*.drpipe")
    assert "seen.parquet" not in zipfile.ZipFile(artifact).namelist()

    model_directory, target = artifact.parents[1], tmp_path / "site-packages"
    pins = (model_directory / "requirements.txt").read_text().split()
    [wheel] = [line for line in pins if line.endswith(".whl")]
    assert f"pandas=={pd.__version__}" in pins
    assert not [pin for pin in pins if pin.startswith("drpipe") or "+" in pin]
    install = "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", target
    subprocess.run([sys.executable, *install, wheel], cwd=model_directory, check=True)
    assert "drpipe.plugins" in next(target.glob("*.dist-info/entry_points.txt")).read_text()
    for name in ("flows/train.py", "tasks/stage.py", "recipes/fast.yaml", "grading/model.py"):
        assert (target / "drpipe" / name).is_file()


def test_an_invalid_alias_is_refused_before_anything_is_created(trained_copy, tmp_path):
    workspace, uri = trained_copy[0].workspace, f"sqlite:///{tmp_path}/registry.db"
    drpipe.models.promote_version("dr:1", alias="v1", workspace=workspace)
    with pytest.raises(drpipe.InputError, match="--skip-alias v1"):
        drpipe.models.export_version("dr", mlflow=uri, workspace=workspace)
    assert not (tmp_path / "registry.db").exists()
    aliases = "champion", "v1", "V22", "Latest", "a.b", "v1b", "latest-2"
    assert [*filter(ALIAS_PATTERN.fullmatch, aliases)] == ["champion", "v1b", "latest-2"]
