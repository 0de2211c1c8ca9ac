"""A withdrawn patient is erased from the workspace, and stays out of later runs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import drpipe
from drpipe import models
from drpipe.cache.leases import hold_run_lease
from drpipe.cli.clinic import format_withdrawal
from drpipe.datasets import withdrawals
from drpipe.datasets.splits import ALL_TEST
from drpipe.evaluation.report import render_errors
from drpipe.imaging.synthetic import write_dataset
from drpipe.maintenance.pruning import prune_workspace
from drpipe.registry import changes, reproduction
from drpipe.registry.versions import ModelRegistry


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def find_traces(workspace, texts):
    """The files outside the registry and the withdrawal record that contain one of `texts`."""
    return [
        path
        for path, data in read_files(workspace).items()
        if not {"models", "withdrawals"} & set(path.parts)
        for content in [
            pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else data
        ]
        if any(text.encode() in content for text in texts)
    ]


def get_patient_rows(rows):
    return rows[rows["patient"] == rows["patient"].iloc[-1]]


def test_forget_erases_traces_and_the_next_version_replaces_the_champion(trained_copy):
    stages, data = trained_copy
    options, registry = {"workspace": stages.workspace}, ModelRegistry(stages.workspace, "dr")
    rows = get_patient_rows((job := stages.job(data)).training)
    patient, traces = rows["patient"].iloc[0], [*rows["sha256"], *rows["location"]]
    before, photographs = read_files(stages.workspace), read_files(data)
    plan = drpipe.forget(patient.split("/")[1], dry_run=True, **options)
    assert read_files(stages.workspace) == before
    assert find_traces(stages.workspace, traces)
    with hold_run_lease(stages.workspace), pytest.raises(drpipe.DrpipeError, match="A run is"):
        drpipe.forget(patient, **options)

    result = drpipe.forget(patient, **options)
    assert result == plan | {key: result[key] for key in ("patient", "dry_run", "withdrawal")}
    assert result["versions"] == [
        {"model": "dr", "version": 1, "images": 2, "aliases": ["champion"]}
    ]
    assert "  dr:1 @champion" in format_withdrawal(result)
    assert find_traces(stages.workspace, traces) == []
    assert read_files(data) == photographs
    assert drpipe.forget(patient, **options)["versions"] == result["versions"]
    prune_workspace(stages.workspace, 30)
    assert models.verify_versions(**options)["intact"]
    assert len(drpipe.read_catalog("dr", **options)) == 118
    assert "withdrawn" in models.show_version("dr", **options)["warnings"][0]
    assert "withdrawn" in changes.warn_about_removed_images(job, registry)
    arguments = registry.get_latest(), stages.compute, stages.create_directory
    assert (
        "withdrawn" in reproduction.reproduce_version(stages.workspace, *arguments)["problems"][0]
    )

    summary = stages.train(data, "pca=8")
    assert summary["decision"] == "it replaces dr:1, which learned from withdrawn patients"
    assert (stages.preprocessed, stages.extracted) == (0, 0)
    assert find_traces(stages.workspace, traces) == []
    assert stages.job(data).held_out["sha256"].equals(job.held_out["sha256"])
    assert models.show_version("dr", **options)["warnings"] == []
    assert "withdrawn" in models.roll_back_alias("dr", **options)["warnings"][0]


def test_a_test_patient_is_removed_from_reports(trained_copy):
    stages, data = trained_copy
    options, path = {"workspace": stages.workspace}, stages.workspace / "reports/dr-1/errors.html"
    predictions = drpipe.read_predictions("dr", **options)
    rows = get_patient_rows(predictions)
    cases = predictions.assign(photograph=b"kept", heat_map=b"kept").to_dict("records")
    for index in rows.index:
        cases[index]["photograph"] = b"erased"
    path.write_text(render_errors("dr:1", cases, stages.job(data).catalog.target))
    assert drpipe.forget(rows["patient"].iloc[0], **options)["versions"] == []
    assert "ZXJhc2Vk" not in path.read_text()  # `erased` in Base64
    assert path.read_text().count('class="case"') == len(predictions) - 2
    assert find_traces(stages.workspace, rows["image"]) == []
    assert drpipe.read_predictions("dr", **options).equals(
        predictions.drop(rows.index).reset_index(drop=True)
    )


def test_a_source_of_several_paths_has_one_root():
    locations = "/a/train/1.png", "/a/test/2.png", "/b/scans.zip//x/3.png"
    images = pd.DataFrame({"source": ["train", "train", "scans"], "location": locations})
    assert withdrawals.add_roots(images)["root"].tolist() == ["/a/train", "/a/train", "/b/scans"]


def test_copies_are_followed_into_other_sources_and_equal_ids_are_not(stages, tmp_path):
    def write_source(name, seed, copy_from=None):
        write_dataset(directory := tmp_path / name, 3, seed=seed)
        if copy_from:  # re-encoded, and filed under patient 2
            Image.open(copy_from).save(directory / "images/2_left.jpeg", quality=70)
        return directory

    def list_names(directory):
        images = stages.job(directory, test_fraction=ALL_TEST).catalog.images
        return {Path(image).stem for image in images["image"]}

    first = write_source("first", 1)
    second = write_source("second", 2, original := first / "images/1_left.jpeg")
    assert len(list_names(first)) == len(list_names(second)) == 6
    with pytest.raises(drpipe.InputError, match=r"several patients.*first/1 .*, second/1 "):
        drpipe.forget("1", workspace=stages.workspace)
    with pytest.raises(drpipe.InputError, match="no patient or image named '9'"):
        drpipe.forget("9", workspace=stages.workspace)
    result = drpipe.forget("first/1", workspace=stages.workspace)
    assert (result["patients"], len(result["images"])) == (["first/1", "second/2"], 4)
    assert len(list_names(write_source("another clinic/first", 5))) == 6
    later = write_source("later", 3, original)
    for directory in (second, later, later):
        assert list_names(directory) == {"0_left", "0_right", "1_left", "1_right"}
    assert stages.preprocessed == 0
    assert find_traces(stages.workspace, ["later/images/2_"]) == []

    # In the patient's own source, a copy under another id withdraws only that file.
    renamed = shutil.move(first, tmp_path / "renamed")
    shutil.copy(Path(renamed, "images/1_right.jpeg"), Path(renamed, "images/0_right.jpeg"))
    assert list_names(renamed) == {"0_left", "2_left", "2_right"}

    next((stages.workspace / withdrawals.DIRECTORY).iterdir()).write_bytes(b"damaged")
    with pytest.raises(drpipe.DrpipeError, match="records a withdrawn patient"):
        list_names(write_source("last", 4))
