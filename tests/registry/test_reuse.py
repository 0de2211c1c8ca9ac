"""Registered networks are not trained again, and what they saw counts as seen."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import drpipe
from drpipe.evaluation.external import evaluate_external
from drpipe.evaluation.overlap import read_training_record
from drpipe.finetuning import training
from drpipe.grading.model import Model
from drpipe.imaging.synthetic import write_dataset
from drpipe.recipes.loading import load_recipe
from drpipe.registry import archive, changes, reproduction, review
from drpipe.registry.reuse import derive_recipe, plan_network_reuse
from drpipe.registry.versions import ModelRegistry, resolve_version

RECIPE = {
    "features": {
        "texture": {"kind": "glcm", "size": 128},
        "net": {
            "kind": "dense",
            "input": "texture",
            "width": 16,
            "epochs": 8,
            "batch_size": 8,
            "learning_rate": 0.01,
        },
        "spots": {
            "kind": "detectors",
            "backbone": "mobilenetv2_100.ra_in1k",
            "size": 64,
            "stages": 2,
            "epochs": 1,
        },
    },
    "classifiers": {
        "ridge": {
            "kind": "kernel-ridge",
            "inputs": ["texture", "net", "spots"],
            "space": {"gamma": 0.3, "penalty": 0.1},
        }
    },
    "search": {"folds": 3, "unseen": 0.4},
}


@pytest.fixture(scope="module")
def original(make_stages, synthetic, tmp_path_factory):
    stages = make_stages(tmp_path_factory.mktemp("workspace"))
    assert stages.train(synthetic, recipe=RECIPE)["champion"]
    return stages, stages.job(synthetic, recipe=RECIPE)


@pytest.fixture
def stages(original, make_stages, tmp_path, monkeypatch):
    """A copy of that workspace, in which training a network fails."""
    for name in ("run_network_trial", "run_detector_trial"):
        monkeypatch.delattr(training, name)
    return make_stages(shutil.copytree(original[0].workspace.path, tmp_path / "workspace"))


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    write_dataset(directory := tmp_path_factory.mktemp("clinic"), 30, seed=5)
    return directory


def test_another_clinic_refits_on_all_its_patients_and_inherits_the_record(
    stages, clinic, synthetic, original
):
    recipe = derive_recipe(stages.workspace, "dr", None)
    assert set(stages.job(clinic, recipe=recipe).roles) == {"unseen"}
    summary = stages.train(clinic, recipe=recipe, name="local")
    assert summary["metrics"]["qwk"] > 0.5
    manifest, files = archive.open_model(stages.workspace, "local:1")
    model = Model.from_files(files)
    assert model.weights == drpipe.load("dr", workspace=stages.workspace).model.weights
    assert json.loads(files["lineage.json"])["reused"] == {"net": "dr:1", "spots": "dr:1"}
    evaluated = pd.read_csv(summary["predictions"])
    predicted = drpipe.load("local:1", workspace=stages.workspace).predict(evaluated["image"])
    np.testing.assert_allclose(predicted["score"], evaluated["score"], atol=1e-3)
    job = stages.job(synthetic, test_fraction=1.0)
    assert evaluate_external(job, model, manifest, files, stages.compute)["excluded"] == len(
        original[1].training
    )
    registry = ModelRegistry(stages.workspace, "local")
    assert changes.warn_about_removed_images(stages.job(clinic), registry) is None
    arguments = registry.get_latest(), stages.compute, stages.create_directory
    assert reproduction.reproduce_version(stages.workspace, *arguments, True)["reproduced"]


def test_seen_images_neither_test_nor_validate(stages, synthetic, original):
    first = original[1]
    recipe = derive_recipe(stages.workspace, "dr", None)
    job = stages.job(synthetic, recipe=recipe)
    np.testing.assert_array_equal(job.roles == "unseen", first.roles == "unseen")
    np.testing.assert_array_equal(
        job.assign_detector_folds("spots"), first.assign_detector_folds("spots")
    )
    larger_test = stages.job(synthetic, recipe=recipe, test_fraction=0.4)
    assert larger_test.held_out["sha256"].tolist() == first.held_out["sha256"].tolist()
    assert larger_test.excluded_count == len(first.training) - len(larger_test.training) > 0


def test_an_exported_network_is_a_feature_of_any_recipe_and_target(stages, clinic, tmp_path):
    archive.export_archive(resolve_version(stages.workspace, "dr"), path := tmp_path / "a.drpipe")
    feature = f"features.lesions={{kind: registered, model: {path}, feature: spots}}"
    summary = stages.train(clinic, feature, "task=any-dr", name="any")
    assert "cannot check overlap" in str(summary["warnings"])
    assert not read_training_record(archive.open_model(stages.workspace, "any:1")[1])[
        "inherited"
    ].any()
    with pytest.raises(drpipe.InputError, match="one of the networks of dr:1: net, spots"):
        stages.job(clinic, "features.lesions={kind: registered, model: dr}")
    with pytest.raises(drpipe.InputError, match="needs its own features"):
        stages.job(
            clinic,
            "features.texture.size=64",
            "features.n={kind: registered, model: dr, feature: net}",
        )


def test_retraining_reuses_networks_until_the_data_grows_or_loses_an_image(
    stages, synthetic, tmp_path, original
):
    data, registry = (
        shutil.copytree(synthetic, tmp_path / synthetic.name),
        ModelRegistry(stages.workspace, "dr"),
    )

    def plan(*overrides):
        job = stages.job(data, *overrides, recipe=RECIPE)
        return plan_network_reuse(job, load_recipe(RECIPE, overrides), registry, 0.1)

    write_dataset(data, 62)
    recipe, image_count = plan()
    assert image_count == len(original[1].training)
    assert stages.train(data, recipe=recipe.model_dump(mode="json"), name="nightly")["champion"]
    assert plan("seed=1") is None
    (data / "images" / original[1].training["location"][0].rpartition("/")[2]).unlink()
    assert plan() is None
    write_dataset(data, 70)
    assert plan() is None


def test_trained_networks_are_reproduced_and_do_not_score_their_own_labels(original):
    stages, version = original[0], resolve_version(original[0].workspace, "dr")
    arguments = stages.workspace, version, stages.compute, stages.create_directory
    assert reproduction.reproduce_version(*arguments)["reproduced"]
    job = review._create_frozen_job(
        original[1], Model.from_files(version.read_files()), stages.compute
    )
    assert list(job.recipe.features) == ["texture"]
