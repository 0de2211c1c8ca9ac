import numpy as np
import pytest
from PIL import Image

import drpipe


@pytest.fixture(scope="module")
def trained(make_stages, synthetic, tmp_path_factory):
    stages = make_stages(tmp_path_factory.mktemp("workspace"))
    return stages.workspace, stages.train(synthetic)


def test_the_catalog_and_the_test_predictions_are_dataframes(trained):
    workspace, summary = trained
    catalog = drpipe.read_catalog("dr", workspace=workspace)
    predictions = drpipe.read_predictions("dr:1", workspace=workspace)
    assert len(catalog) == 120
    test_rows = catalog[catalog["split"] == "test"].reset_index(drop=True)
    for column in ("image", "patient", "eye", "label", "reason"):
        assert predictions[column].tolist() == test_rows[column].tolist()
    assert (predictions["grade"] == predictions["label"]).mean() == summary["metrics"]["accuracy"]


def test_arrays_get_the_grades_of_their_files(trained, synthetic, tmp_path):
    predictor = drpipe.load("dr", workspace=trained[0])
    images = [Image.open(synthetic / "images" / f"3_{eye}.jpeg") for eye in ("left", "right")]
    for image, eye in zip(images, ("left", "right"), strict=True):
        image.save(tmp_path / f"3_{eye}.png")
    expected = predictor.predict(tmp_path)
    for given in (images, [*map(np.asarray, images)], np.stack(images)):
        table = predictor.predict(given, patients=[3, 3], eyes=["left", "right"])
        for column in ("score", "paired", "patient_referable"):
            assert table[column].tolist() == expected[column].tolist()
    single = predictor.predict(np.asarray(images[0]), explain_to=tmp_path / "heat")
    assert Image.open(single["heat_map"][0]).size == images[0].size
    assert predictor.predict(np.zeros((300, 300, 3), np.uint8))["status"][0] == "ungradable"


def test_a_pil_image_with_outdated_exif_gets_the_grade_of_its_file(trained, synthetic, tmp_path):
    exif = Image.Exif()
    exif.update({256: 4000, 257: 3000, 274: 6})  # width, height and orientation
    Image.open(synthetic / "images" / "3_left.jpeg").save(path := tmp_path / "a.png", exif=exif)
    predictor = drpipe.load("dr", workspace=trained[0])
    assert predictor.predict(Image.open(path))["score"][0] == predictor.predict(path)["score"][0]


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (np.zeros((300, 300, 3)), {}),
        (np.zeros((3, 300, 300), np.uint8), {}),
        (None, {}),
        ([np.zeros((300, 300, 3), np.uint8), "a.jpg"], {}),
        (np.zeros((300, 300, 3), np.uint8), {"eyes": ["lft"]}),
        (np.zeros((300, 300, 3), np.uint8), {"patients": ["a", "b"]}),
    ],
)
def test_an_invalid_array_is_an_input_error(trained, images, options):
    with pytest.raises(drpipe.InputError):
        drpipe.load("dr", workspace=trained[0]).predict(images, **options)


def test_training_data_as_an_array_is_an_input_error(tmp_path):
    with pytest.raises(drpipe.InputError, match="given by their path"):
        drpipe.train(np.zeros((2, 9, 9, 3), np.uint8), workspace=tmp_path)
