import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from drpipe.datasets.rows import get_locations
from drpipe.datasets.splits import ALL_TEST
from drpipe.errors import InputError
from drpipe.evaluation.external import evaluate_external
from drpipe.evaluation.overlap import read_training_record
from drpipe.grading.calibration import Calibration
from drpipe.grading.model import Model
from drpipe.imaging.synthetic import write_dataset
from drpipe.registry import checks, promotion
from drpipe.registry.archive import open_model
from drpipe.registry.duplication import find_original, register_copy
from drpipe.registry.versions import ModelRegistry
from drpipe.selection import search


@pytest.fixture
def data(stages, synthetic, tmp_path):
    directory = shutil.copytree(synthetic, tmp_path / "clinic")
    assert stages.train(directory)["champion"]
    return directory


def test_an_equal_version_is_promoted_and_a_worse_one_is_not(stages, data):
    assert "no worse than dr:1" in stages.train(data)["decision"]
    worse = stages.train(data, "classifiers.ridge.space={gamma: 30, penalty: 1}", "pca=2")
    assert worse["decision"].startswith("worse than dr:2")
    registry = ModelRegistry(stages.workspace, "dr")
    assert registry.get_aliases() == {"champion": 2}
    assert registry.get_version(3).manifest["decision"]["reason"] == worse["decision"]


def test_a_loss_of_specificity_or_coverage_is_not_promoted(stages, data, monkeypatch):
    monkeypatch.setattr(search, "SUFFICIENT_OVERSAMPLING", 9)
    sides = (
        stages.job(data)
        .crops.get_retina_sides(get_locations(stages.job(data).rows), stages.compute)
        .values()
    )
    monkeypatch.setattr(search, "MIN_RESOLUTION_SHARE", np.median([*sides]) / min(sides))
    assert not stages.train(data)["champion"]
    monkeypatch.undo()
    fit = Calibration.fit
    monkeypatch.setattr(
        Calibration, "fit", lambda *a: fit(*a).model_copy(update={"refer_from": -9.0})
    )
    assert "specificity 0.000 against" in stages.train(data)["decision"]
    assert ModelRegistry(stages.workspace, "dr").get_aliases() == {"champion": 1}


def test_small_permitted_losses_do_not_accumulate(stages, data, monkeypatch):
    measure, offsets = promotion._compute_metrics, itertools.cycle([-0.006, 0])
    compare = promotion._compare_outcomes

    def measure_with_loss(*arguments):
        metrics = measure(*arguments)
        return metrics | {"qwk": metrics["qwk"] + next(offsets)}

    def compare_with_loss(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(promotion, "_compute_metrics", measure_with_loss)
            return compare(*arguments)

    monkeypatch.setattr(promotion, "_compare_outcomes", compare_with_loss)
    registry = ModelRegistry(stages.workspace, "dr")
    assert stages.train(data)["champion"]
    job, run = stages.job(data), {"recipe_name": "test"}
    assert register_copy(job, registry, find_original(job, registry, run), run)["champion"]
    refused = stages.train(data)
    assert "dr:3 already trails an earlier champion by 0.006 in QWK" in refused["decision"]
    registry.promote(refused["version"], "promoted by hand")
    assert stages.train(data)["champion"]


NETWORK = (
    "features.net={kind: dense, input: texture, epochs: 10, batch_size: 8, learning_rate: 0.01}",
    "classifiers.ridge.inputs=[net, texture, colour]",
)


@pytest.mark.parametrize(("added_count", "overrides"), [(20, ()), (60, ()), (20, NETWORK)])
def test_a_batch_with_scrambled_labels_is_not_promoted(stages, data, added_count, overrides):
    write_dataset(data, patients=60 + added_count)
    table = pd.read_csv(data / "labels.csv")
    table.loc[120:, "grade"] = np.random.default_rng(0).permutation(table["grade"][120:])
    table.to_csv(data / "labels.csv", index=False)
    summary = stages.train(data, *overrides)
    assert not summary["champion"]
    assert "look scrambled" in summary["decision"]


def test_a_version_with_no_test_patients_cannot_challenge(stages, data):
    assert "only 0 held-out images" in stages.train(data, test_fraction=0)["decision"]


def test_a_model_name_has_one_task(stages, data):
    with pytest.raises(InputError, match="has the task icdr, and this run has any-dr"):
        checks.check_task(ModelRegistry(stages.workspace, "dr"), "any-dr")


def test_evaluation_excludes_training_images_their_copies_and_patients(stages, data, tmp_path):
    manifest, files = open_model(stages.workspace, "dr")
    trained_on = stages.job(data).training["image"]
    write_dataset(external := tmp_path / "outside", patients=10, first=100)
    Image.new("RGB", (300, 300)).save(external / "images" / "101_left.jpeg")
    for patient, source in ((102, trained_on[0]), (107, trained_on[9])):
        photograph = Image.open(source).resize((230, 230))
        photograph.save(external / "images" / f"{patient}_left.jpeg", quality=85)
    job = stages.job(external)
    summary = evaluate_external(job, Model.from_files(files), manifest, files, stages.compute)
    assert summary["excluded"] == 4
    assert (summary["metrics"]["images"], summary["metrics"]["graded"]) == (16, 15)
    assert json.loads(files["lineage.json"])["training_images"] == len(trained_on)


def test_an_id_is_the_same_patient_only_in_the_same_data(stages, data, tmp_path):
    manifest, files = open_model(stages.workspace, "dr")

    def evaluate(directory):
        job = stages.job(directory, test_fraction=ALL_TEST)
        return evaluate_external(job, Model.from_files(files), manifest, files, stages.compute)

    ledger = list((stages.workspace / "splits").iterdir())
    write_dataset(unrelated := tmp_path / "elsewhere" / data.name, patients=4, seed=1)
    (unrelated / "images" / "0_left.jpeg").unlink()
    (unrelated / "images" / "0_left.jpeg").symlink_to(tmp_path / "gone")
    summary = evaluate(unrelated)
    assert (summary["excluded"], summary["metrics"]["coverage"]) == (0, 7 / 8)
    assert "also occur in the training data" in str(summary["warnings"])
    write_dataset(data, patients=60, seed=2)  # a second visit of everyone
    assert evaluate(data)["excluded"] == len(read_training_record(files))
    assert list((stages.workspace / "splits").iterdir()) == ledger


def test_a_model_contains_no_text_from_the_users_files(stages, synthetic, tmp_path):
    directory = shutil.copytree(synthetic, tmp_path / "clinic")
    (directory / "patients.csv").write_text("Surname,1950-02-03,44812\n")
    stages.train(directory)
    for content in open_model(stages.workspace, "dr")[1].values():
        assert b"Surname" not in content
        assert bytes(tmp_path) not in content
