"""Hosts without a network or a Hugging Face cache get pretrained weights from the workspace."""

import json
import pickle

import pytest
from typer.testing import CliRunner

from drpipe.cli.recipes import app
from drpipe.errors import DrpipeError, InputError
from drpipe.jobs import cached_features, preflight
from drpipe.maintenance.pruning import prune_workspace
from drpipe.networks import weights
from drpipe.recipes.loading import load_recipe


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    """Every backbone is in the Hugging Face cache, until the returned function is called."""
    (file := tmp_path / "model.safetensors").write_bytes(b"pretrained")

    def download_weights(backbone):
        if not file.exists():
            raise InputError("Cannot download the weights.")
        return file

    monkeypatch.setattr(weights, "download_weights", download_weights)
    monkeypatch.setattr(weights, "find_in_hub_cache", lambda _: file if file.exists() else None)
    return file.unlink


def test_workers_and_drivers_read_the_workspace_copy(stages, go_offline):
    recipe = load_recipe("frozen-cnn-svm")
    job = cached_features.create_job(stages.workspace, "catalog", recipe, stages.compute)
    go_offline()
    (reference,) = pickle.loads(pickle.dumps(job)).weights.values()  # as a Dask or Ray worker
    assert b"pretrained" not in pickle.dumps(reference)
    assert reference.read() == b"pretrained"

    preflight.check_recipe(recipe, stages.workspace)  # as the driver on a work pool
    offline_job = cached_features.create_job(stages.workspace, "catalog", recipe, stages.compute)
    assert offline_job.weights == job.weights

    reference.source.write_bytes(b"damaged")
    with pytest.raises(DrpipeError, match="damaged"):
        reference.read()
    with pytest.raises(InputError, match="Cannot download"):
        preflight.check_recipe(recipe, stages.workspace)


def test_fetched_weights_survive_pruning(trained_copy, go_offline):
    workspace = trained_copy[0].workspace
    result = CliRunner().invoke(app, ["fetch", "fast", "--workspace", str(workspace), "--json"])
    backbones = json.loads(result.stdout)["weights"]
    go_offline()
    prune_workspace(workspace, days=0)
    assert {weights.load_pretrained(b, None, workspace).read() for b in backbones} == {
        b"pretrained"
    }
