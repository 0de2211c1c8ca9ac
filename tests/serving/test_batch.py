import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

import drpipe
from drpipe.cli import app
from drpipe.extraction.pipeline import Extraction
from drpipe.grading import predictor as predictor_module


def test_the_command_writes_a_work_list_that_agrees_with_the_images(
    workspace, photographs, tmp_path
):
    out, patients = tmp_path / "images.csv", tmp_path / "patients.csv"
    options = f"--model=dr --out={out} --patients={patients} --workspace={workspace}"
    result = CliRunner().invoke(app, ["predict", str(photographs), *options.split()])
    assert "5 patients: 1 refer, 3 photograph again, 1 routine" in result.stdout, result.exception
    work_list, images = pd.read_csv(patients), pd.read_csv(out)
    assert work_list["patient"].iloc[[0, -1]].tolist() == [2, 1]
    assert set(work_list["model"]) == {"dr:1"}
    expected = images.dropna(subset="patient").groupby("patient").first()
    actual = work_list.set_index("patient").loc[expected.index]
    for name in ("grade", "referable"):
        assert actual[name].fillna(-1).tolist() == expected[f"patient_{name}"].fillna(-1).tolist()


def test_a_patient_id_stays_text_in_a_spreadsheet(workspace, photographs, tmp_path):
    image = shutil.copy(photographs / "1_left.jpg", tmp_path / "=1+1_left.jpg")
    paths = {"out": tmp_path / "out.csv", "patients": tmp_path / "patients.csv"}
    drpipe.predict(image, model="dr", workspace=workspace, **paths)
    assert pd.read_csv(paths["patients"])["patient"].tolist() == ["'=1+1"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("list.pdf", "--patients must name"), ("out.csv", "both name"), ("mine.csv", "no earlier")],
)
def test_a_bad_work_list_path_is_refused_before_grading(
    workspace, photographs, tmp_path, name, message
):
    (tmp_path / "mine.csv").write_text("notes")
    paths = {"out": tmp_path / "out.csv", "patients": tmp_path / name}
    with pytest.raises(drpipe.InputError, match=message):
        drpipe.predict(photographs, model="dr", workspace=workspace, **paths)
    assert not paths["out"].exists()


def test_several_models_share_crops_and_features_and_any_of_them_refers(
    workspace, photographs, monkeypatch
):
    tables = {n: drpipe.load(n, workspace=workspace).predict(photographs) for n in ("dr", "other")}
    calls = []
    run, preprocess = Extraction.run, predictor_module.preprocess_image
    monkeypatch.setattr(
        Extraction, "run", lambda *a, **k: calls.extend(["extract"] * len(a[1])) or run(*a, **k)
    )
    monkeypatch.setattr(
        predictor_module, "preprocess_image", lambda *a: calls.append("crop") or preprocess(*a)
    )
    group = drpipe.load(["dr", "other"], workspace=workspace)
    table = group.predict(photographs)
    assert calls.count("crop") == len(table)
    feature_count = len(group.members["dr."].model.recipe.features)
    assert calls.count("extract") == feature_count * (table["status"] == "graded").sum()
    for name, expected in tables.items():
        for column in ("grade", "score", "referable", "patient_referable"):
            pd.testing.assert_series_equal(
                table[f"{name}.{column}"], expected[column], check_names=False
            )
    assert table["reason"].tolist() == tables["dr"]["reason"].tolist()
    patient = group.build_work_list(table).set_index("patient").loc["1"]
    assert (patient["dr.referable"], patient["action"]) == (False, "refer")
    assert patient["reason"].startswith("other: <b>G0")
    assert patient["model"] == "dr:1, other:1"


def test_versions_of_one_model_get_their_own_columns_and_heat_maps(
    workspace, photographs, tmp_path
):
    group = drpipe.load(["dr:1", "dr:2"], workspace=workspace)
    row = group.predict(photographs / "1_left.jpg", explain_to=tmp_path / "heat").iloc[0]
    paths = sorted(map(str, (tmp_path / "heat").glob("*.heat.jpg")))
    assert paths == [row["dr:1.heat_map"], row["dr:2.heat_map"]]
    with pytest.raises(drpipe.InputError, match="Two of the models are dr:1"):
        drpipe.load(["dr", "dr:1"], workspace=workspace)
