import shutil

import numpy as np
import pytest
from PIL import Image

from drpipe.datasets.discovery import discover_images
from drpipe.datasets.options import DataOptions
from drpipe.errors import InputError
from drpipe.imaging.synthetic import draw_fundus

NUMBERS = range(6)


@pytest.fixture(scope="module")
def images():
    return [Image.fromarray(draw_fundus(0, np.random.default_rng(i))[0]) for i in range(12)]


def draw_mask(image):
    mask = Image.new("L", image.size)
    mask.paste(255, (90, 120, 99, 126))
    return mask


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.parametrize("has_table", [True, False])
def test_masks_and_copies_are_found_by_their_pixels(images, tmp_path, has_table):
    for number in NUMBERS:
        name = f"{'' if has_table else ('No_DR/', 'Mild/')[number % 2]}{number}.png"
        save_image(images[number], tmp_path / "scans" / name)
        save_image(images[number].resize((160, 160)), tmp_path / "160" / name)
        save_image(draw_mask(images[number]), tmp_path / "EX" / name)
    if has_table:
        (tmp_path / "t.csv").write_text("image,grade\n" + "".join(f"{n},1\n" for n in NUMBERS))
    listing = discover_images([str(tmp_path)], DataOptions()).images
    used = listing.loc[listing["status"] == "used", "image"]
    assert len(used) == len(NUMBERS)
    assert used.str.contains("/scans/").all()


def test_different_photographs_with_equal_names_are_not_companions(images, tmp_path):
    for number, image in enumerate(images):
        name = f"{('No_DR', 'Mild')[number % 2]}/{number % 6}.png"
        save_image(image.resize((200 + number,) * 2), tmp_path / "ab"[number // 6] / name)
    assert (discover_images([str(tmp_path)], DataOptions()).images["status"] == "used").all()
    (tmp_path / "t.csv").write_text("image,grade\n0,1")
    with pytest.raises(InputError, match="matches both"):
        discover_images([str(tmp_path)], DataOptions())


@pytest.mark.parametrize(
    "template",
    [
        "20240312_10{n:02}17_{patient}_{eye}.jpg",
        "IMG{n:04}_{eye}_P{patient}.jpg",
        "{name}_John_{eye}_{n}.jpg",
        "{patient}-{eye}E.jpg",
    ],
)
def test_the_patient_may_be_any_token_of_the_name(write_files, template):
    names = [
        template.format(n=n, patient=900 + n // 2, eye="LR"[n % 2], name="ABCDEF"[n // 2] + "son")
        for n in range(12)
    ]
    table = "image,grade\n" + "".join(f"{name},0\n" for name in names)
    listing = discover_images([write_files("d", *names, {"t.csv": table})], DataOptions()).images
    assert listing.groupby("patient")["eye"].agg(sorted).tolist() == [["left", "right"]] * 6


def test_two_icdr_grades_are_not_a_complete_scale(write_files):
    root = write_files("d", "No_DR/a.jpg", "Mild/b.jpg", "Grave/c.jpg")
    with pytest.raises(InputError, match="'Grave'"):
        discover_images([root], DataOptions())
    shutil.move(f"{root}/Mild", f"{root}/DR")
    assert "'Grave' is not a grade" in discover_images([root], DataOptions()).notes[0]
