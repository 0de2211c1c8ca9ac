import cv2
import numpy as np
import pandas as pd
import pytest
from skimage import data

from drpipe.datasets.filter_kinds import resolve_filters
from drpipe.imaging.preprocess import preprocess_image

EYE = cv2.resize(data.retina(), (320, 320), interpolation=cv2.INTER_AREA)


def inspect_frame(frame):
    return preprocess_image(cv2.imencode(".png", frame[..., ::-1])[1].tobytes())[1]


@pytest.mark.parametrize("kind", ["none", "gaussian", "clahe", "equalized"])
def test_a_filtered_retina_is_graded_and_recognised(apply_filter, kind):
    inspection = inspect_frame(apply_filter(EYE, kind))
    assert (inspection.status, inspection.contrast_filter) == ("ok", kind)


def test_the_crop_of_a_gaussian_filtered_retina_is_whole(apply_filter):
    frame = cv2.copyMakeBorder(EYE, 0, 0, 90, 90, cv2.BORDER_CONSTANT)
    left, _, side = inspect_frame(apply_filter(frame, "gaussian")).box
    assert 50 < left <= 95
    assert 310 < side < 400


def test_gaussian_filtered_non_retinas_are_refused(apply_filter):
    for frame in np.hstack([EYE, EYE]), np.dstack([data.brick()] * 3), EYE * 0:
        assert inspect_frame(apply_filter(frame, "gaussian")).status == "ungradable"


@pytest.mark.parametrize(("high_contrast_count", "expected"), [(1, "none"), (10, "clahe")])
def test_a_rare_high_contrast_is_not_taken_for_clahe(high_contrast_count, expected):
    kinds = ["clahe"] * high_contrast_count + ["none"] * 50
    images = pd.DataFrame({"contrast_filter": kinds, "is_filter_certain": True, "location": ""})
    assert resolve_filters(images)[0] == expected
