"""Calibrating, reviewing, reproducing, comparing, importing and deleting registered versions."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import drpipe
from drpipe import models
from drpipe.cli import clinic as clinic_commands
from drpipe.cli import models as model_commands
from drpipe.datasets.splits import ALL_TEST
from drpipe.evaluation.external import evaluate_external
from drpipe.evaluation.summary import list_cautions
from drpipe.grading.model import Model
from drpipe.imaging.synthetic import write_dataset
from drpipe.recipes.loading import load_recipe
from drpipe.registry import calibrated, changes, promotion, reproduction, review
from drpipe.registry.archive import open_model
from drpipe.registry.versions import ModelRegistry, resolve_version
from drpipe.selection import search
from drpipe.sweeps.holdout import infer_test_fraction


@pytest.fixture(scope="module")
def clinic_data(tmp_path_factory):
    """21 referable patients and 14 others, none of them in `synthetic`."""
    write_dataset(directory := tmp_path_factory.mktemp("data") / "clinic", 35, first=100)
    return directory


@pytest.fixture(autouse=True)
def skip_heat_maps(monkeypatch):
    monkeypatch.setattr("drpipe.evaluation.assessment.Assessment.build_error_cases", lambda _: [])


def run_calibration(stages, data, reference="dr:1", sensitivity=None):
    job, registry = stages.job(data, test_fraction=ALL_TEST), ModelRegistry(stages.workspace, "new")
    summary = calibrated.register_calibration(
        job, reference, registry, sensitivity, {}, stages.compute
    )
    return job.catalog.summarize() | {"rejections": ""} | summary


def run_reproduction(stages, reference, use_cache=True):
    version = resolve_version(stages.workspace, reference)
    return reproduction.reproduce_version(
        stages.workspace, version, stages.compute, stages.create_directory, use_cache
    )


def test_calibration_registers_a_new_grader_with_its_lineage(trained_copy, clinic_data, tmp_path):
    stages, data = trained_copy
    summary = run_calibration(stages, clinic_data, sensitivity=0.8)
    assert (summary["version"], summary["champion"], summary["referable_patients"]) == (1, True, 21)
    assert "after (cross-validated)" in "\n".join(clinic_commands.format_calibration(summary))
    json.dumps(summary, allow_nan=False)
    (_, source_files), (manifest, files) = (open_model(stages.workspace, n) for n in ("dr", "new"))
    model = Model.from_files(files)
    assert files["classifier-0.safetensors"] == source_files["classifier-0.safetensors"]
    assert model.grader.lone != Model.from_files(source_files).grader.lone
    assert model.grader.policy.sensitivity == model.recipe.sensitivity == 0.8
    assert json.loads(files["lineage.json"])["calibrated_from"] == "dr:1"
    assert run_reproduction(stages, "new:1")["reproduced"]
    assert infer_test_fraction(stages.workspace) is None

    job = stages.job(clinic_data, test_fraction=ALL_TEST)
    with pytest.raises(drpipe.InputError, match="trained on all 70"):
        evaluate_external(job, model, manifest, files, stages.compute)
    with pytest.raises(drpipe.InputError, match=r"Add \d+ more.*left out, as dr:1 trained on them"):
        run_calibration(stages, data)
    assert run_calibration(stages, clinic_data, "new:1")["excluded"] == 0

    models.export_version("new", out=(path := tmp_path / "new.drpipe"), workspace=stages.workspace)
    assert "calibration" not in models.show_version(path)["lineage"]
    from_export = run_calibration(stages, clinic_data, str(path))
    assert "cannot check overlap" in str(from_export["warnings"])
    assert models.verify_versions(workspace=stages.workspace)["intact"]


def test_review_ranks_wrong_labels_first_and_train_reads_the_corrections(trained_copy, tmp_path):
    stages, data = trained_copy
    digest, labels = stages.job(data).catalog.digest, pd.read_csv(data / "labels.csv", index_col=0)
    true_grades, wrong_grades = labels["grade"].copy(), {"0_left": 4, "9_right": 0, "14_left": 0}
    labels.loc[list(wrong_grades), "grade"] = list(wrong_grades.values())
    shutil.copy(data / "images/5_left.jpeg", data / "images/copy.jpeg")
    labels.loc["copy"] = 3, 5, "left"
    labels.to_csv(data / "labels.csv")
    job, (_, files) = stages.job(data, test_fraction=ALL_TEST), open_model(stages.workspace, "dr")
    table, counts = review.rank_labels(job, files, stages.compute)
    names = table["image"].str.extract(r"(\w+)\.jpeg")[0]
    assert (len(table), counts["conflicting_copies"]) == (121, 2)
    assert set(names[:2]) == {"5_left", "copy"}
    assert table["reason"][0].startswith("conflicting grades")
    assert set(names[2:5]) == set(wrong_grades)
    assert "the fellow eye is labelled" in table["reason"][2]

    table["label"] = names.map(true_grades).astype("Int64")
    table.to_csv(corrected := tmp_path / "review.csv", index=False)
    assert stages.job(data, labels=str(corrected)).catalog.digest == digest


def test_reproduce_recomputes_and_names_missing_or_changed_inputs(trained_copy, monkeypatch):
    stages, data = trained_copy
    result = run_reproduction(stages, "dr:1", use_cache=False)
    assert (result["reproduced"], result["max_score_difference"] < 1e-6) == (True, True)
    assert len(stages.compute.trials) == 2
    assert "the scores agree" in next(model_commands._format_reproduction(result))
    assert ModelRegistry(stages.workspace, "dr").list_numbers() == [1]
    monkeypatch.setattr(search, "_select_best", lambda _, ranked: ranked[-1:])
    assert not run_reproduction(stages, "dr:1")["reproduced"]
    monkeypatch.undo()

    monkeypatch.setattr("drpipe.datasets.hashing.MIN_FILE_AGE_NS", 0)
    moved = shutil.copytree(data, data.with_name("moved"), dirs_exist_ok=True)
    (data / "images/3_left.jpeg").unlink()
    (data / "images/4_left.jpeg").write_bytes(b"edited")
    assert run_reproduction(stages, "dr:1")["problems"] == [
        f"{data}/images/3_left.jpeg is missing.",
        f"{data}/images/4_left.jpeg has changed.",
    ]
    stages.job(moved)
    assert run_reproduction(stages, "dr:1")["reproduced"]


def test_diff_minimum_metrics_promotion_reason_and_deletion(trained_copy):
    stages, data = trained_copy
    options, registry = {"workspace": stages.workspace}, ModelRegistry(stages.workspace, "dr")
    labels = pd.read_csv(data / "labels.csv")
    labels.loc[labels["image"] == "5_left", "grade"] = 1
    labels[labels["patient"] != 7].to_csv(data / "labels.csv", index=False)
    counts = {"new": 0, "changed": 0, "removed": 2, "relabelled": 1}
    assert changes.describe_changes(registry.get_latest(), stages.job(data))["images"] == counts
    summary = stages.train(data, "promotion.min_qwk=1", "pca=2")
    assert not summary["champion"]
    assert "promotion.min_qwk is 1" in summary["decision"]
    assert set(list_cautions(summary | {"warnings": [], "data": {}})) <= set(summary["warnings"])
    assert summary["warnings"]

    diff = models.diff_versions("dr:1", "dr:2", **options)
    assert (diff["data"], diff["environment"]) == (counts, [])
    assert {"key": "pca", "from": None, "to": 2} in diff["recipe"]
    assert diff["metrics"]["to"]["qwk"] == pytest.approx(summary["metrics"]["qwk"])
    assert "  pca: null -> 2" in model_commands._format_diff(diff)

    models.promote_version("dr:2", reason="Approved on 3 May", **options)
    assert models.show_version("dr", **options)["champions"][-1]["reason"] == "Approved on 3 May"
    with pytest.raises(drpipe.InputError, match="has the alias champion"):
        models.delete_version("dr:2", **options)
    models.promote_version("dr:1", **options)
    directory = registry.get_version(2).directory
    assert len(models.delete_version("dr:2", dry_run=True, **options)["removed"]) == 2
    assert directory.exists()
    models.delete_version("dr:2", **options)
    assert not directory.exists()
    assert not (stages.workspace / "reports/dr-2").exists()
    with pytest.raises(drpipe.InputError, match="dr:2 was deleted"):
        drpipe.load("dr:2", **options)
    assert models.verify_versions(**options)["intact"]
    assert models.roll_back_alias("dr", **options)["version"] == 1
    assert registry.register(lambda _: {}, {}).number == 3


def test_minimum_metrics_change_no_key_and_an_undefined_metric_fails(trained_copy, tiny):
    stages, data = trained_copy
    assert "promotion" not in load_recipe(tiny).model_dump()
    job = stages.job(data, "promotion={min_sensitivity: 0.8, min_specificity: 0.5}")
    search.search_classifiers(job, stages.compute)
    assert (stages.extracted, stages.compute.trials) == (0, [])
    metrics = {"sensitivity": 0.8, "specificity": 0.6}
    assert promotion.check_minimum_metrics(job.recipe, metrics) is None
    reason = promotion.check_minimum_metrics(job.recipe, metrics | {"specificity": None})
    assert "specificity is undefined" in reason


def test_an_exported_file_is_shown_verified_and_imported_once(trained_copy, tmp_path):
    (stages, data), path, other = trained_copy, tmp_path / "dr.drpipe", tmp_path / "other"
    models.export_version("dr", out=path, workspace=stages.workspace)
    assert next(model_commands._format_details(models.show_version(path))) == "dr:1"
    assert models.verify_versions(path)["intact"]
    for _ in range(2):
        result = models.import_version(path, name="partner", workspace=other)
        assert (result["version"], result["champion"]) == (1, True)
    assert models.verify_versions(workspace=other)["intact"]
    assert models.show_version("partner", workspace=other)["lineage"]["imported_from"] == "dr:1"
    models.export_version("partner", out=(again := tmp_path / "again.drpipe"), workspace=other)
    image = data / "images/4_left.jpeg"
    np.testing.assert_allclose(*(drpipe.load(p).predict(image)["score"] for p in (path, again)))
    with pytest.raises(drpipe.InputError, match="was imported"):
        models.reproduce_version("partner", workspace=other)

    models.import_version(path, name="partner", workspace=stages.workspace)
    assert "cannot be compared" in stages.train(data, name="partner")["decision"]
    path.write_bytes(path.read_bytes()[:-200])
    assert "is damaged" in models.verify_versions(path)["versions"][0]["problem"]


@pytest.mark.slow
def test_the_commands_run_on_the_real_engines(trained_copy, clinic_data, cli, tiny, tmp_path):
    stages, data = trained_copy
    options, out = ("--workspace", stages.workspace), tmp_path / "review.csv"
    result = cli("calibrate", clinic_data, "--model", "dr", "--name", "new", "--json", *options)
    assert (result.json["model"], result.json["version"]) == ("new", 1)
    assert "Correct its" in cli("review", data, "--model", "new", "--out", out, *options).stdout
    assert list(pd.read_csv(out))[:4] == ["image", "label", "grade", "reason"]
    assert "agree on" in cli("models", "reproduce", "dr:1", "--use-cache", *options).stdout
    output = cli("train", data, "--recipe", tiny, *options).stdout
    assert "Since dr:1: 0 new, 0 changed, 0 removed, 0 relabelled" in output
