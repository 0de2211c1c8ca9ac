"""Whole layouts as people bring them, from pixels to a catalog, with no options."""

import io
import json
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from drpipe.imaging.synthetic import draw_fundus

CLASSES = ["No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"]
STAGES = ["No DR signs", "Mild (or early) NPDR", "Moderate NPDR", "Severe NPDR", "Very Severe NPDR"]
STAGES += ["PDR", "Advanced PDR"]
PATIENT_COUNT, IMAGE_COUNT = 10, 20


class Eye(NamedTuple):
    index: int
    patient: int
    side: str
    grade: int
    pixels: np.ndarray


def encode_image(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def encode_table(eyes, columns, encoding="utf-8", **options):
    table = pd.DataFrame({name: map(get_cell, eyes) for name, get_cell in columns.items()})
    return table.to_csv(index=False, **options).encode(encoding)


def name_images(eyes, get_name):
    return {get_name(eye): encode_image(eye.pixels) for eye in eyes}


def add_table(eyes, get_name, columns=None, **options):
    columns = {"image": get_name, **(columns or {"grade": lambda eye: eye.grade})}
    return name_images(eyes, get_name) | {"labels.csv": encode_table(eyes, columns, **options)}


def get_export_name(eye, copy=0):
    return f"{eye.patient}_{eye.side}_jpeg.rf.{(7919 * eye.index + copy) ** 9 % 16**32:032x}.jpg"


def build_export_directories(eyes, _):
    files = name_images(
        eyes,
        lambda e: f"{'train' if e.index % 5 else 'test'}/{CLASSES[e.grade]}/{get_export_name(e)}",
    )
    mirrored = f"train/{CLASSES[eyes[1].grade]}/{get_export_name(eyes[1], 1)}"
    return files | {mirrored: encode_image(eyes[1].pixels[:, ::-1])}


def build_export_one_hot(eyes, _):
    one_hot = {name: lambda e, name=name: int(CLASSES[e.grade] == name) for name in sorted(CLASSES)}
    files = name_images(eyes, lambda eye: f"train/{get_export_name(eye)}")
    return files | {
        "train/_classes.csv": encode_table(eyes, {"filename": get_export_name} | one_hot)
    }


def build_camera_names(eyes, _):
    return add_table(
        eyes, lambda e: f"{e.patient}_20250601_09{e.index:02}05_{e.side[0].upper()}.jpg"
    )


def build_gaussian_repack(eyes, apply_filter):
    eyes = [eye._replace(pixels=apply_filter(eye.pixels, "gaussian")) for eye in eyes]
    return name_images(eyes, lambda e: f"{CLASSES[e.grade]}/{e.patient}_{e.side}.jpg")


def build_seven_stages(eyes, _):
    def get_name(eye):
        stage = eye.grade if eye.grade < 3 else 2 * eye.grade - 3 + eye.index % 2
        return f"{stage + 1}. {STAGES[stage]}/{eye.patient}_{eye.side}.jpg"

    return name_images(eyes, get_name)


def build_unnumbered_stages(eyes, _):
    return {name[3:]: data for name, data in build_seven_stages(eyes, None).items()}


def build_masks(eyes, _):
    columns = {"image": lambda e: f"{e.patient}_{e.side}.jpg", "grade": lambda e: e.grade}
    files = name_images(eyes, lambda eye: f"Originals/{columns['image'](eye)}")
    for eye in eyes:
        (mask := np.zeros_like(eye.pixels))[40 : 46 + eye.index, 50:56] = 255
        files[f"Exudate_Masks/{columns['image'](eye)}"] = encode_image(mask)
    return files | {"grading.csv": encode_table(eyes, columns, header=False)}


def build_regraded_table(eyes, _):
    def get_name(eye):
        return f"{eye.patient}_{eye.side}.jpg"

    header = "DR_grade(International_Clinical_DR_Severity_Scale)"
    files = add_table(eyes, get_name, {header: lambda e: 5 if e.index > 17 else e.grade})
    regraded = encode_table(eyes[18:], {"image": get_name, header: lambda eye: eye.grade})
    return files | {"reclassified.csv": regraded}


def build_parquet_shard(eyes, _):
    names = sorted(CLASSES)
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    images = [{"bytes": encode_image(e.pixels), "path": f"{e.patient}_{e.side}.jpg"} for e in eyes]
    table = pa.table(
        {"image": images, "label": [names.index(CLASSES[eye.grade]) for eye in eyes]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, buffer := io.BytesIO())
    return {"data/train-00000-of-00001.parquet": buffer.getvalue()}


def build_two_scales(eyes, _):
    columns = {
        "patient_id": lambda eye: eye.patient,
        "exam_eye": lambda eye: 1 if eye.side == "right" else 2,
        "DR_SDRG": lambda eye: min(eye.grade, 2),
        "DR_ICDR": lambda eye: eye.grade,
    }
    return add_table(eyes, lambda eye: f"img{eye.index:05}.jpg", columns)


def build_pairing_table(eyes, _):
    def get_name(eye):
        return f"IM{13 * eye.index % 47:06}.jpg"

    columns = {"left": get_name, "right": lambda eye: get_name(eyes[eye.index + 1])}
    return add_table(eyes, get_name) | {"pairs.csv": encode_table(eyes[::2], columns, sep=";")}


def build_patient_directories(eyes, _):
    return add_table(eyes, lambda e: f"P{e.patient}/IMG{e.index:04}_{e.side[0].upper()}.jpg")


def build_legacy_encoding(eyes, _):
    columns = {
        "Grade": lambda eye: eye.grade,
        "Patient No": lambda eye: eye.patient,
        "Remarque": lambda _: "la photographie a été vérifiée par le médecin",
    }
    return add_table(eyes, lambda e: f"cliché {e.index}.jpg", columns, encoding="cp1252", sep=";")


@pytest.fixture(scope="module")
def eyes():
    rng = np.random.default_rng(0)
    return [
        Eye(index, 4100 + index // 2, ("left", "right")[index % 2], index // 4, pixels)
        for index in range(IMAGE_COUNT)
        for pixels in [draw_fundus(index // 4, rng)[0]]
    ]


@pytest.mark.parametrize(
    "build", [value for name, value in [*vars().items()] if name.startswith("build_")]
)
def test_every_image_gets_its_grade_and_patient(eyes, apply_filter, write_files, stages, build):
    catalog = stages.ingest(write_files("data", build(eyes, apply_filter)))
    copy_count = build is build_export_directories
    labelled = catalog.images[catalog.images["grade"] >= 0]
    assert np.bincount(labelled["grade"]).tolist() == [4 + copy_count, 4, 4, 4, 4]
    # The quality gate refuses about 1 in 20 Gaussian-filtered synthetic eyes.
    assert len(labelled) - len(catalog.used) <= (build is build_gaussian_repack)
    assert catalog.summarize()["patients"] == PATIENT_COUNT
