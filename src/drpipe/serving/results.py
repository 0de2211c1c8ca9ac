"""From an upload to the response's rows, through the code that `predict` uses."""

import posixpath
from typing import Any

import pandas as pd

from drpipe.datasets.names import normalize_name
from drpipe.datasets.patients import infer_identities
from drpipe.datasets.walk import File
from drpipe.grading.pictures import render_pictures
from drpipe.grading.predictor import BasePredictor
from drpipe.grading.tables import list_rows
from drpipe.grading.work_list import list_entries
from drpipe.serving.uploads import Upload

PICTURE_SIZE = 640  # pixels


def _infer_patients_and_eyes(upload: Upload) -> tuple[list[str], list[str]]:
    """From the file names. As on disk, an id is unique only within its directory."""
    paths = [posixpath.split(name) for name in upload.names]
    files = [File(name, str(index), ("", name)) for index, (_, name) in enumerate(paths)]
    stated_eyes = dict(zip(files, upload.eyes, strict=True))
    identities, _ = infer_identities(files, stated_eyes, for_split=False)
    spellings: dict[str, str] = {}
    patients = []
    for file, (directory, _) in zip(files, paths, strict=True):
        patient = identities[file].patient and posixpath.join(directory, identities[file].patient)
        patients.append(spellings.setdefault(normalize_name(patient), patient))
    return patients, [stated_eyes[file] or identities[file].eye for file in files]


def grade_upload(predictor: BasePredictor, upload: Upload) -> dict[str, Any]:
    patients, eyes = _infer_patients_and_eyes(upload)
    contents = {str(index): content for index, content in enumerate(upload.contents)}
    listing = pd.DataFrame(
        {
            "image": upload.names,
            "location": list(contents),
            "patient": upload.patient or patients,
            "eye": eyes,
            "guessed": True,  # DICOM tags take precedence, so two people are never merged
        }
    )
    table = predictor.predict_listing(listing, contents.__getitem__)
    images, warnings = list_rows(table), table.attrs["warnings"]
    if upload.patient and len(named := sorted(set(patients) - {""})) > 1:
        warnings.append(
            f"The file names suggest {len(named)} patients ({', '.join(named)}). Check that all "
            "the photographs are of one person."
        )
    if upload.explain:
        for location, image in zip(contents, images, strict=True):
            image |= render_pictures(predictor, image, contents.__getitem__, location, PICTURE_SIZE)
    entries = list_entries(images, predictor.targets, predictor.title)
    return {
        "model": predictor.title,
        "images": images,
        "patients": [entry.row for entry in entries],
        "grade_names": {f"{prefix}grade": t.grades for prefix, t in predictor.targets.items()},
        "warnings": warnings,
    }
