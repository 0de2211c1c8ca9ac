"""Checks on real data sets. They run when DRPIPE_TEST_DATA names the directory that holds them."""

import io
import os
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from drpipe.datasets.filter_kinds import build_filter_columns, reject_other_filters
from drpipe.imaging.fingerprint import find_copies
from drpipe.imaging.preprocess import preprocess_image

DATA_DIRECTORY = Path(os.environ.get("DRPIPE_TEST_DATA", ""))
IMAGE_DIRECTORIES = ["aptos/train_images", "eyepacs/train", "rahim/images", "hrdc/images"]

pytestmark = pytest.mark.skipif("DRPIPE_TEST_DATA" not in os.environ, reason="needs real data")


def sample_files(directory, count):
    files = sorted((DATA_DIRECTORY / directory).iterdir())
    return files[:: max(1, len(files) // count)]


def inspect_file(file):
    return preprocess_image(file.read_bytes())[1]


def test_of_the_unusual_images_only_the_near_black_one_is_refused():
    refused = [file.name for file in sample_files("odd", 99) if inspect_file(file).status != "ok"]
    assert refused == ["near-black.jpeg"]


@pytest.mark.parametrize("directory", IMAGE_DIRECTORIES)
def test_at_most_one_percent_are_refused(directory):
    files = sample_files(directory, 150)
    assert sum(inspect_file(file).status != "ok" for file in files) <= 0.01 * len(files)


@pytest.mark.parametrize("directory", [*IMAGE_DIRECTORIES, "eyepacs-originals"])
def test_a_small_copy_is_recognised(directory):
    for file in sample_files(directory, 10):
        image, copy = Image.open(file), io.BytesIO()
        image.thumbnail((224, 224))
        image.save(copy, "JPEG")
        assert find_copies(
            [inspect_file(file).fingerprint, preprocess_image(copy.getvalue())[1].fingerprint]
        )


def test_different_eyes_are_not_merged():
    assert (
        find_copies([inspect_file(file).fingerprint for file in sample_files("rahim/images", 300)])
        == []
    )


@pytest.mark.parametrize("kind", ["none", "gaussian", "clahe", "equalized"])
def test_97_percent_of_a_filtered_repack_are_used(apply_filter, kind):
    inspections = []
    for file in (file for name in IMAGE_DIRECTORIES for file in sample_files(name, 40)):
        (image := Image.open(file).convert("RGB")).thumbnail((400, 400))
        Image.fromarray(apply_filter(np.asarray(image), kind)).save(copy := io.BytesIO(), "JPEG")
        inspections.append(preprocess_image(copy.getvalue())[1])
    statuses = ["used" if inspection.status == "ok" else "rejected" for inspection in inspections]
    images = pd.DataFrame(build_filter_columns(inspections))
    images = images.assign(status=statuses, image="", location="", reason="", verdict="")
    assert reject_other_filters(images, None) == kind
    assert (images["status"] == "used").mean() >= 0.97


def get_reason(image, quality=85):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return preprocess_image(file.getvalue())[1].reason


def test_widefield_scans_and_their_variants_are_refused():
    reasons = []
    for file in sample_files("widefield", 24):
        image = Image.open(file)
        variants = (image, image.resize((224, 224)), ImageOps.crop(image, image.height // 10))
        reasons += [get_reason(variant, 50) for variant in variants]
    assert reasons.count("ultra-widefield scan") >= 0.95 * len(reasons)


def test_most_greyscale_widefield_scans_are_refused():
    green_channels = [Image.open(file).getchannel("G") for file in sample_files("widefield", 24)]
    assert sum(map(bool, map(get_reason, green_channels))) >= 0.75 * len(green_channels)


@pytest.mark.parametrize("directory", IMAGE_DIRECTORIES)
def test_pairs_of_eyes_are_refused(directory):
    eyes = [np.asarray(Image.open(file).resize((300, 224))) for file in sample_files(directory, 12)]
    for pair, axis in product(pairwise(eyes), (0, 1)):
        frame = Image.fromarray(np.concatenate(pair, axis))
        assert get_reason(frame) == "several eyes in one frame"
