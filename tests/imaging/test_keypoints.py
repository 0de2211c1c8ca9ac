import io
import os
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from drpipe.imaging import keypoint_matching
from drpipe.imaging.keypoint_matching import group_signatures
from drpipe.imaging.keypoints import VIEW, compute_signature
from drpipe.imaging.preprocess import preprocess_image
from drpipe.imaging.synthetic import draw_fundus


def zoom(image, factor):
    x, y = (round(length * (1 - 1 / factor) / 2) for length in image.size)
    return image.crop((x, y, image.width - x, image.height - y)).resize(image.size)


def rotate(image, rng):
    return image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)


AUGMENTATIONS = {
    "mirror": lambda image, rng: ImageOps.mirror(image),
    "rotate": rotate,
    "zoom and dim": lambda image, rng: ImageEnhance.Brightness(zoom(image, 1.12)).enhance(0.8),
    "rotate and stretch": lambda image, rng: rotate(image, rng).resize((330, 224)),
    "combined": lambda image, rng: ImageEnhance.Brightness(
        zoom(rotate(ImageOps.flip(image), rng), rng.choice([0.88, 1.12]))
    ).enhance(rng.uniform(0.7, 1.2)),
}


def compute_image_signature(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    crop, _ = preprocess_image(buffer.getvalue())
    return crop and compute_signature(crop)


def match_augmented(images, originals, name):
    """Whether each image is grouped with its copy, and the number of groups of the originals."""
    rng = np.random.default_rng(0)
    copies = [compute_image_signature(AUGMENTATIONS[name](image, rng)) for image in images]
    original_groups, copy_groups = np.split(group_signatures(originals + copies), 2)
    return original_groups == copy_groups, len(set(original_groups))


@pytest.fixture(scope="module")
def eyes():
    rng = np.random.default_rng(0)
    images = [Image.fromarray(draw_fundus(n % 5, rng)[0]) for n in range(15)]
    return images, [compute_image_signature(image) for image in images]


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmented_copies_match_only_their_original(eyes, name):
    is_matched, group_count = match_augmented(*eyes, name)
    assert is_matched.all() and group_count == 15


def test_shared_lens_dust_does_not_merge_distinct_eyes():
    rng, signatures = np.random.default_rng(0), []
    spots = rng.integers((60, 60, 2), (130, 196, 5), (40, 3)).tolist()
    for _ in range(6):
        frame = draw_fundus(0, rng)[0]
        for x, y, radius in spots:
            cv2.circle(frame, (x, y), radius, (240, 190, 150), cv2.FILLED)
        signatures.append(compute_image_signature(Image.fromarray(frame)))
    first, second = (np.frombuffer(data, VIEW)[0]["keypoints"] for data in signatures[:2])
    assert keypoint_matching._estimate_transform(first, second)[0] >= 10
    assert len(set(group_signatures(signatures))) == 6


def test_identical_signatures_match_and_empty_ones_never_do(eyes):
    first, second = eyes[1][:2]
    groups = group_signatures([b"", first, b"", second, first])
    assert groups[1] == groups[4] and len(set(groups)) == 4
    assert (len(group_signatures([])), len(group_signatures([b""]))) == (0, 1)


def test_workers_give_the_same_groups(eyes, monkeypatch):
    images, originals = eyes
    rng, verified_counts = np.random.default_rng(0), []
    signatures = originals + [compute_image_signature(rotate(image, rng)) for image in images[:6]]

    def map_in_reverse(function, batches):
        if function is keypoint_matching._verify_pairs:
            verified_counts.append(len(batches))
        return map(function, batches[::-1])

    expected = group_signatures(signatures)
    monkeypatch.setattr(keypoint_matching, "MIN_PARALLEL_VIEW_COUNT", 0)
    monkeypatch.setattr(keypoint_matching, "_PAIRS_PER_TASK", 2)
    assert np.array_equal(group_signatures(signatures, Mock(map=map_in_reverse)), expected)
    assert verified_counts[0] >= 3 and len(set(expected)) == len(originals)


@pytest.mark.parametrize("brightness", [0, 120])
def test_a_crop_without_detail_has_an_empty_signature(brightness):
    Image.new("RGB", (64, 64), (brightness,) * 3).save(buffer := io.BytesIO(), "JPEG")
    assert compute_signature(buffer.getvalue()) == b""


def test_verification_count_is_linear_when_all_descriptors_repeat(eyes, monkeypatch):
    rng, calls = np.random.default_rng(0), []
    views = np.repeat(np.frombuffer(eyes[1][0], VIEW), 500)
    views["keypoints"]["descriptor"] ^= np.uint64(1) << rng.integers(0, 64, (500, 64), np.uint64)
    monkeypatch.setattr(keypoint_matching, "_is_same_retina", lambda *pair: calls.append(1))
    assert len(set(group_signatures([view.tobytes() for view in views]))) == 500
    assert 250 <= len(calls) <= 750


@pytest.mark.parametrize("directory", ["eyepacs/train", "aptos/train_images", "rahim/images"])
def test_real_photographs_match_their_augmented_copies(directory):
    if not (root := os.environ.get("DRPIPE_TEST_DATA")):
        pytest.skip("DRPIPE_TEST_DATA does not name the real data")
    images = [
        Image.open(path).convert("RGB") for path in sorted(Path(root, directory).iterdir())[:40]
    ]
    for image in images:
        image.thumbnail((600, 600))
    originals = [compute_image_signature(image) for image in images]
    for name in AUGMENTATIONS:
        is_matched, group_count = match_augmented(images, originals, name)
        # A stretch is undone by fitting the rim, which a tight frame hides.
        min_recall = 0.85 if name == "rotate and stretch" else 0.95
        assert is_matched.mean() >= min_recall and group_count >= 39, name
