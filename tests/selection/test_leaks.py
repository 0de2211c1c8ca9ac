"""Invariant: nothing is fitted or selected on the patients that evaluate it."""

import shutil

import numpy as np
import pandas as pd
import pytest

import drpipe
from drpipe.classifiers import classifier
from drpipe.extraction.blocks import add_derived_blocks
from drpipe.finetuning import training
from drpipe.grading.grader import Grader
from drpipe.imaging.synthetic import write_dataset
from drpipe.registry.reuse import derive_recipe
from drpipe.registry.versions import resolve_version
from drpipe.selection import search

OVERFITTING_OVERRIDES = (
    "features.pixels={kind: pixels, size: 16}",
    "classifiers.knn={kind: knn, balance: smote, space: {neighbours: 1}}",
    "classifiers.ridge={balance: smote, space: {link: softmax}}",
    "augment={rotate: 3}",
    "copies=2",
)


def change_labels(directory, change):
    table = pd.read_csv(directory / "labels.csv")
    table.assign(grade=change(table)).to_csv(directory / "labels.csv", index=False)


@pytest.fixture
def shuffled(tmp_path):
    """Both eyes share a random grade, so a leak between eyes, copies or SMOTE rows would score."""
    write_dataset(tmp_path / "shuffled", patients=200, size=128)
    grades = np.random.default_rng(0).choice(5, 200, p=[0.5, 0.15, 0.15, 0.1, 0.1])
    change_labels(tmp_path / "shuffled", lambda table: grades[table["patient"]])
    return tmp_path / "shuffled"


@pytest.mark.parametrize("test_fraction", [0.5, 0])
@pytest.mark.slow
def test_shuffled_labels_give_chance_qwk_with_smote_and_augmentation(
    stages, shuffled, test_fraction
):
    summary = stages.train(shuffled, *OVERFITTING_OVERRIDES, test_fraction=test_fraction)
    assert abs(summary["metrics"]["qwk"]) < 0.17
    assert summary["basis"] == ("held-out patients" if test_fraction else "out-of-fold")
    assert not summary["champion"]


def test_test_patients_change_nothing_in_the_model(stages, synthetic, tmp_path):
    data = shutil.copytree(synthetic, tmp_path / "data")
    first = stages.train(data, *OVERFITTING_OVERRIDES)
    test_patients = pd.read_csv(first["predictions"])["patient"].str.split("/").str[1].astype(int)
    change_labels(
        data,
        lambda table: table["grade"].mask(table["patient"].isin(test_patients), 4 - table["grade"]),
    )
    (data / "images" / f"{test_patients[0]}_left.jpeg").unlink()
    shutil.rmtree(stages.workspace / "searches")
    second = stages.train(data, *OVERFITTING_OVERRIDES)
    assert second["metrics"]["qwk"] < 0 < first["metrics"]["qwk"]
    expected, actual = (resolve_version(stages.workspace, f"dr:{n}").read_files() for n in (1, 2))
    for name in expected:
        if name.endswith((".safetensors", "model.json")):
            assert actual[name] == expected[name], name


def test_smote_sees_only_the_training_rows_of_a_fold(stages, synthetic, monkeypatch):
    sizes, oversample = [], classifier.oversample_rows
    monkeypatch.setattr(
        classifier,
        "oversample_rows",
        lambda x, y, seed: sizes.append(len(y)) or oversample(x, y, seed),
    )
    job = stages.job(synthetic, "classifiers.ridge={balance: smote, space: {penalty: 1}}")
    search.search_and_fit(job, stages.compute)
    *folds, final = sizes
    assert (len(folds), sum(folds), final) == (3, 2 * len(job.training), len(job.training))


@pytest.mark.slow
def test_network_training_rows_are_excluded_from_selection_and_calibration(
    stages, shuffled, monkeypatch
):
    job = stages.job(
        shuffled,
        "features.pixels={kind: pixels, size: 16}",
        "features.net={kind: dense, input: pixels, epochs: 3, dropout: 0}",
        "classifiers.ridge.inputs=net",
    )
    job = training.train_networks(job, stages.compute)
    row_counts, fit = [], Grader.fit

    def record_fit(policy, outputs, *arguments):
        row_counts.append(len(outputs))
        return fit(policy, outputs, *arguments)

    monkeypatch.setattr(Grader, "fit", record_fit)
    fitted = search.search_and_fit(job, stages.compute)
    seen = job.training[job.roles != "unseen"]
    assert set(fitted.out_of_fold["group"]) == set(job.training["group"]) - set(seen["group"])
    assert (
        max(row_counts)
        == len(job.training) - len(seen)
        == pytest.approx(0.2 * len(job.training), abs=8)
    )
    problem = training._build_network_problem(job, job.recipe.features["net"], 0, None, None)
    assert len(problem.training.y) + len(problem.validation.y) == len(seen)


@pytest.mark.slow
def test_detector_outputs_for_training_patients_are_out_of_fold(stages, shuffled):
    changes = "features={texture: null, colour: null}", "classifiers.ridge={kind: head}"
    changes += (
        "features.spots={kind: detectors, backbone: resnet18.a1_in1k, size: 64, folds: 3}",
        "features.spots={teams: 1, dropout: 0, epochs: 12, learning_rate: 0.02}",
    )
    summary = stages.train(shuffled, *changes, test_fraction=0)
    assert summary["metrics"]["coverage"] == 1
    out_of_fold = pd.read_csv(summary["predictions"])
    assert len(out_of_fold) == 400
    assert abs(out_of_fold["score"].corr(out_of_fold["label"])) < 0.2
    in_sample = drpipe.load("dr:1", workspace=stages.workspace).predict(out_of_fold["image"])
    assert in_sample["score"].corr(out_of_fold["label"]) > 0.5


def test_detectors_without_folds_never_train_on_the_patients_that_validate(stages, shuffled):
    changes = (
        "features={texture: null, colour: null}",
        "classifiers.ridge={kind: head}",
        "features.spots={kind: detectors, backbone: resnet18.a1_in1k, size: 64, folds: 1}",
        "features.spots={teams: 1, dropout: 0, epochs: 12, learning_rate: 0.02}",
        "search.unseen=0.4",
    )
    unseen = pd.read_csv(stages.train(shuffled, *changes, test_fraction=0)["predictions"])
    assert abs(unseen["score"].corr(unseen["label"])) < 0.25
    job = stages.job(shuffled, *changes, test_fraction=0)
    assert len(unseen) == (job.roles == "unseen").sum()
    seen = job.training[job.roles == "learn"].reset_index()
    scores = drpipe.load("dr:1", workspace=stages.workspace).predict(seen["location"])["score"]
    assert scores.corr(seen["label"]) > 0.5
    reusing = stages.job(
        shuffled, recipe=derive_recipe(stages.workspace, "dr:1", None), test_fraction=0
    )
    np.testing.assert_array_equal(reusing.roles == "unseen", job.roles == "unseen")


def test_a_member_without_a_network_is_the_proxy_on_network_training_rows(
    stages, synthetic, monkeypatch
):
    changes = "features.net={kind: dense, input: texture, epochs: 1}", "search.combine=average"
    changes += "classifiers.head={kind: head, inputs: net}", "classifiers.ridge.inputs=texture"
    job = training.train_networks(stages.job(synthetic, *changes), stages.compute)
    fitted, seen = search.search_and_fit(job, stages.compute), job.roles != "unseen"
    assert len(fitted.out_of_fold) == (~seen).sum()
    assert fitted.model.grader.paired  # needs more eyes than the "unseen" rows have

    def add_corrupt_blocks(*arguments):
        blocks = add_derived_blocks(*arguments)
        blocks["net"][seen] = 99
        return blocks

    monkeypatch.setattr(search, "add_derived_blocks", add_corrupt_blocks)
    shutil.rmtree(stages.workspace / "searches")
    assert search.search_and_fit(job, stages.compute).model.grader == fitted.model.grader
