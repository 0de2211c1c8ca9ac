import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import drpipe
from drpipe.evaluation.assessment import Assessment, compute_outcomes
from drpipe.grading.batch import predict_to_file
from drpipe.grading.heat_maps import warp_to_photograph
from drpipe.grading.predictor import Predictor
from drpipe.imaging.preprocess import preprocess_image
from drpipe.imaging.synthetic import draw_fundus, write_dataset
from drpipe.registry import archive
from drpipe.registry.versions import resolve_version

OFFLINE_SCRIPT = """
import pickle, socket, sys
import drpipe, timm
def fail_call(*_, **__):
    raise AssertionError("not allowed")
socket.socket.connect = pickle.load = pickle.loads = fail_call
table = drpipe.load(sys.argv[1]).predict(sys.argv[2])
assert not {"sklearn", "prefect", "distributed", "ray", "zarr"} & set(sys.modules)
table.to_parquet(sys.argv[3])
"""


@pytest.fixture(scope="module")
def trained(make_stages, synthetic, tmp_path_factory):
    stages = make_stages(tmp_path_factory.mktemp("workspace"))
    summary = stages.train(synthetic, "features.mobilenet.size=256", recipe="fast")
    shutil.rmtree(stages.workspace / "cache")
    shutil.rmtree(stages.workspace / "weights")
    return stages.workspace, summary


@pytest.fixture(scope="module")
def predictor(trained):
    return drpipe.load("dr@champion", workspace=trained[0])


def test_predict_reproduces_the_evaluations_scores(trained, predictor):
    evaluated = pd.read_csv(trained[1]["predictions"])
    predicted = predictor.predict(evaluated["image"])
    np.testing.assert_allclose(predicted["score"], evaluated["score"], atol=1e-3)
    assert predicted["grade"].tolist() == evaluated["grade"].tolist()
    assert predicted["paired"].all()


def test_an_exported_model_needs_no_network_cache_pickle_or_scikit_learn(
    trained, predictor, synthetic, tmp_path, monkeypatch
):
    archive.export_archive(resolve_version(trained[0], "dr"), tmp_path / "dr.drpipe")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    image, output_path = synthetic / "images" / "3_left.jpeg", tmp_path / "out.parquet"
    command = [sys.executable, "-c", OFFLINE_SCRIPT, "dr.drpipe", image, output_path]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert pd.read_parquet(output_path)["score"][0] == pytest.approx(
        predictor.predict(image)["score"][0], abs=1e-3
    )


def test_model_files_contain_no_image_name_or_patient_id(trained):
    for name, data in resolve_version(trained[0], "dr").read_files().items():
        assert b"_left" not in data, name
        assert b"synthetic/1" not in data, name


def test_every_image_gets_a_row_and_an_unusable_one_no_grade(predictor, synthetic, tmp_path):
    valid_jpeg = (synthetic / "images" / "4_left.jpeg").read_bytes()
    (tmp_path / "=valid.jpg").write_bytes(valid_jpeg)
    (tmp_path / "truncated.jpg").write_bytes(valid_jpeg[: len(valid_jpeg) // 2])
    (tmp_path / "empty.jpg").touch()
    Image.new("RGB", (300, 300)).save(tmp_path / "black.png")
    summary = predict_to_file(predictor, [str(tmp_path)], str(tmp_path / "out.csv"), explain=True)
    table = pd.read_csv(tmp_path / "out.csv")
    expected_columns = "image,status,reason,grade,score,p_referable,referable,p_0"
    assert list(table)[:8] == expected_columns.split(",")
    assert table["status"].tolist() == ["graded", "ungradable", "unreadable", "unreadable"]
    assert (
        table["grade"].isna().tolist() == table["reason"].notna().tolist() == [False, *[True] * 3]
    )
    assert (summary["graded"], summary["referable"]) == (1, 1)
    assert Image.open(table["heat_map"][0]).size == Image.open(tmp_path / "=valid.jpg").size
    assert predictor.predict(tmp_path / "truncated.jpg")["grade"].isna().all()


def test_predictions_never_replace_another_table(predictor, synthetic, tmp_path):
    labels = Path(shutil.copy(synthetic / "labels.csv", tmp_path))
    with pytest.raises(drpipe.InputError, match="holds no earlier predictions"):
        predict_to_file(predictor, [str(synthetic)], str(labels), explain=False)
    assert labels.read_bytes() == (synthetic / "labels.csv").read_bytes()


def test_an_annotated_heat_map_is_replaced_only_with_force(predictor, synthetic, tmp_path):
    image = synthetic / "images" / "4_left.jpeg"
    for _ in range(2):
        path = Path(predictor.predict(image, explain_to=tmp_path)["heat_map"][0])
    path.write_bytes(b"annotated")
    with pytest.raises(drpipe.InputError, match="has been modified"):
        predictor.predict(image, explain_to=tmp_path)
    assert path.read_bytes() == b"annotated"
    predictor.predict(image, explain_to=tmp_path, force=True)
    assert Image.open(path).size == Image.open(image).size


@pytest.mark.slow
def test_a_larger_photograph_is_reduced_to_the_training_resolution(stages, tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    write_dataset(large, patients=30, size=384)
    for path in shutil.copytree(large, small).glob("images/*"):
        Image.open(path).reduce(3).save(path, quality=98, subsampling=0)
    stages.train(small, "features.mobilenet.size=256", "classifiers.svm=null", recipe="fast")
    model = drpipe.load("dr:1", workspace=stages.workspace).model
    assert model.resolution <= 128
    expected, limited = (Predictor(model).predict(directory) for directory in (small, large))
    unlimited = Predictor(replace(model, resolution=None)).predict(large)
    errors = [(table["score"] - expected["score"]).abs().mean() for table in (limited, unlimited)]
    assert errors[0] < 0.7 * errors[1]

    job = stages.job(large)
    cached = compute_outcomes(model, job, job.rows, stages.compute)[0].set_index("image")["score"]
    np.testing.assert_allclose(cached[limited["image"]], limited["score"], atol=1e-3)


def test_a_photograph_smaller_than_the_training_images_is_refused(stages, synthetic, tmp_path):
    stages.train(synthetic)
    data = shutil.copytree(synthetic, tmp_path / "mixed")
    for path in data.glob("images/*_left.jpeg"):
        Image.open(path).reduce(2).save(path)
    predictor, job = drpipe.load("dr", workspace=stages.workspace), stages.job(data)
    cached = compute_outcomes(predictor.model, job, job.rows, stages.compute)[0]
    predicted = predictor.predict(cached["image"])
    for table in (predicted, cached):
        assert table["grade"].isna().tolist() == (table["eye"] == "left").tolist()
        assert table["reason"][table["eye"] == "left"].str.startswith("too small for this").all()
    np.testing.assert_allclose(predicted["score"], cached["score"], atol=1e-3)
    assert not predicted["patient_referable"].eq(False).any()


def test_the_worst_errors_page_never_shows_a_replaced_photograph(stages, synthetic, tmp_path):
    stages.train(data := shutil.copytree(synthetic, tmp_path / "clinic"))
    model, job = drpipe.load("dr", workspace=stages.workspace).model, stages.job(data)
    outcomes = compute_outcomes(model, job, job.held_out.head(3), stages.compute)[0]
    assessment = Assessment(model, outcomes.assign(label=(outcomes["grade"] + 1) % 5), {})
    replaced, removed, intact = outcomes["location"]
    shutil.copy(intact, replaced)
    Path(removed).unlink()
    shown = [case["location"] for case in assessment.build_error_cases() if "photograph" in case]
    assert shown == [intact]


@pytest.fixture(scope="module")
def detector_predictor(make_stages, synthetic, tmp_path_factory):
    stages = make_stages(tmp_path_factory.mktemp("workspace"))
    spots = (
        "kind: detectors, backbone: mobilenetv2_100.ra_in1k, size: 256, stages: 2, batch_size: 8"
    )
    changes = f"features={{texture: null, colour: null, spots: {{{spots}}}}}"
    stages.train(synthetic, changes, "classifiers.ridge={kind: head}")
    return drpipe.load("dr:1", workspace=stages.workspace)


@pytest.mark.parametrize("model", ["predictor", "detector_predictor"])
def test_heat_is_highest_on_the_lesions(model, request, tmp_path):
    predictor = request.getfixturevalue(model)
    ratios = []
    for seed in range(6):
        frame, lesions = draw_fundus(2, np.random.default_rng(seed))
        margins = ((10, 40), (150, 20))  # off centre, to test the mapping from crop to photograph
        Image.fromarray(np.pad(frame, (*margins, (0, 0)))).save(path := tmp_path / "eye.png")
        crop, inspection = preprocess_image(path.read_bytes())
        lesions, retina = np.pad(lesions, margins), np.pad(frame.max(2) > 20, margins)
        heat = warp_to_photograph(predictor.compute_heat(crop), inspection, lesions.shape).clip(0)
        ratios.append(heat[lesions].mean() / heat[retina & ~lesions].mean())
    assert min(ratios) > 2


def test_a_patient_is_negative_only_if_every_eye_was_graded(predictor, synthetic, tmp_path):
    eyes = {"1_left": 0, "1_right": 4, "2_left": 0, "3_left": 4, "4_left": 0, "unknown": 0}
    eyes |= {"5_left": 0, "5_right": 0}
    for name, patient in eyes.items():
        shutil.copy(synthetic / "images" / f"{patient}_left.jpeg", tmp_path / f"{name}.jpg")
    (tmp_path / "2_right.jpg").touch()
    (tmp_path / "3_right.jpg").touch()
    table = predictor.predict(tmp_path).drop_duplicates("patient")
    assert table["patient_referable"].tolist() == [True, pd.NA, True, pd.NA, False, pd.NA]
    assert table["patient_grade"].isna().tolist() == [False, True, True, True, False, True]
