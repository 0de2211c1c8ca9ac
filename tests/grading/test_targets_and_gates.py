import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

import drpipe
from drpipe.cli.summaries import format_metrics
from drpipe.errors import InputError
from drpipe.grading.model import Model
from drpipe.grading.predictor import Predictor
from drpipe.registry.archive import export_archive, open_model
from drpipe.registry.versions import resolve_version

LESIONS = {"target": "lesions", "grades": "clear,<few>,many", "refer_from": "many"}


@pytest.fixture(scope="module")
def data(synthetic, tmp_path_factory):
    """With more label columns. Quality is a function of the grade, so that it can be learned."""
    directory = shutil.copytree(synthetic, tmp_path_factory.mktemp("targets") / "data")
    (path,) = directory.glob("*.csv")
    table = pd.read_csv(path)
    level = table.iloc[:, 1]
    table.assign(
        lesions=level.map({0: "clear", 1: "<few>", 2: "<few>", 3: "many", 4: "many"}),
        quality=level.map({0: 0, 1: 0, 2: 1, 3: 2, 4: 2}),
        camera=np.where(table.index // 2 % 2, "Canon", "<i>Topcon"),
    ).to_csv(path, index=False)
    return directory


@pytest.fixture(scope="module")
def shared_stages(trained_original, make_stages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace") / "workspace"
    return make_stages(shutil.copytree(trained_original[0], directory))


def test_custom_target_with_group_metrics(shared_stages, data):
    summary = shared_stages.train(data, name="lesions", by=["camera"], **LESIONS)
    assert summary["task"] == "lesions"
    predictions = pd.read_csv(summary["predictions"])
    for group in summary["metrics"]["slices"]["by:camera"]:
        rows = predictions[predictions["by:camera"] == group["name"]]
        assert group["accuracy"] == pytest.approx((rows["grade_name"] == rows["label_name"]).mean())
        low, high = group["intervals"]["accuracy"]
        assert low <= group["accuracy"] <= high
    assert "By camera" in "\n".join(format_metrics(summary["metrics"], summary["basis"]))
    report = Path(summary["report"]).read_text()
    assert "&lt;few&gt;" in report and "&lt;i&gt;Topcon" in report and "<few>" not in report

    table = drpipe.load("lesions:1", workspace=shared_stages.workspace).predict(
        sorted((data / "images").iterdir())[:12]
    )
    assert table["grade_name"].tolist() == [("clear", "<few>", "many")[g] for g in table["grade"]]
    changed = shared_stages.train(data, name="lesions", **LESIONS | {"refer_from": "<few>"})
    assert not changed["champion"] and "another --name" in changed["decision"]


def test_quality_gate(shared_stages, data, tmp_path):
    workspace = shared_stages.workspace
    shared_stages.train(data, name="quality", target="gradability")
    summary = shared_stages.train(data, "quality_gate=quality", name="gated")
    assert 0 < summary["metrics"]["coverage"] < 1
    export_archive(resolve_version(workspace, "gated:1"), exported := tmp_path / "gated.drpipe")
    paths = sorted((data / "images").iterdir())[:20]
    quality = drpipe.load("quality", workspace=workspace).predict(paths)
    assert not quality["paired"].any()
    predictor = drpipe.load(exported)
    assert predictor.model.recipe.quality_gate == "quality:1"
    table = predictor.predict(paths)
    is_refused = table["reason"] == "rejected by the quality gate"
    assert is_refused.tolist() == quality["referable"].tolist()
    assert is_refused.any() and table["grade"].isna().equals(is_refused)
    with pytest.raises(InputError, match="would refuse diseased eyes"):
        shared_stages.job(data, "quality_gate=dr")


def test_filtered_and_unfiltered_images_are_never_mixed(
    shared_stages, data, apply_filter, tmp_path
):
    directory = shutil.copytree(data, tmp_path / "mixed")
    paths = sorted((directory / "images").iterdir())
    for path in paths[:16]:
        cv2.imwrite(str(path), apply_filter(cv2.imread(str(path)), "gaussian"))
    with pytest.raises(InputError, match=r"--contrast-filter none.*16 Gaussian-filtered"):
        shared_stages.job(directory)
    catalog = shared_stages.job(directory, contrast_filter="gaussian").catalog
    assert catalog.summarize()["reasons"] == {"another contrast filter": 104}
    assert catalog.contrast_filter == "gaussian"

    files = open_model(shared_stages.workspace, "dr")[1]
    description = json.loads(files["model.json"])
    assert description["contrast_filter"] == "none"
    for kind, statuses in {
        "none": ["ungradable", "graded"],
        "gaussian": ["graded", "ungradable"],
        None: ["graded", "graded"],
    }.items():
        document = json.dumps(description | {"contrast_filter": kind}).encode()
        predictor = Predictor(Model.from_files(files | {"model.json": document}))
        tables = [predictor.predict(batch) for batch in (paths[:1], paths[-10:])]
        assert [set(table["status"]) for table in tables] == [{status} for status in statuses]
        assert ("filter-mismatch" in tables[0]["flags"][0]) == (kind is None)
