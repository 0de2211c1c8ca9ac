"""A patient's result from the results of their images, for predictions and metrics alike."""

import numpy as np
import pandas as pd

EYES = ("left", "right")
_TYPES = {"grade": "Int64", "p_referable": "Float64", "referable": "boolean"}


def _aggregate_results(images: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, dict]:
    """The patients' ids, each image's index among them, and the result columns by patient.

    In NumPy, because on the few rows of a request `groupby` costs a quarter of the network's time.
    """
    patients, eyes = (images[name].to_numpy(object, na_value="") for name in ("patient", "eye"))
    ids, indices = np.unique(patients, return_inverse=True)

    def count_by_patient(is_counted: np.ndarray) -> np.ndarray:
        return np.bincount(indices[is_counted], minlength=len(ids))

    values = {name: images[name].to_numpy(float, na_value=np.nan) for name in _TYPES}
    worst = {name: np.full(len(ids), np.nan) for name in _TYPES}
    for name, column in values.items():
        np.fmax.at(worst[name], indices[patients != ""], column[patients != ""])
    # An image of unknown laterality counts as an eye of its own.
    eye_count = count_by_patient(eyes == "") + sum(count_by_patient(eyes == e) > 0 for e in EYES)
    is_incomplete = (count_by_patient(np.isnan(values["grade"])) > 0) | (eye_count < len(EYES))
    worst["grade"][is_incomplete] = np.nan
    worst["referable"][is_incomplete & (worst["referable"] == 0)] = np.nan
    return ids, indices, {name: pd.array(worst[name], dtype) for name, dtype in _TYPES.items()}


def aggregate_patients(images: pd.DataFrame) -> pd.DataFrame:
    """One row for each known patient, with the worst `grade`, `p_referable` and `referable`.

    A patient is complete if every image is graded and the images cover both eyes. An incomplete
    patient has no `grade` and is never negative: `referable` is true or missing.
    """
    ids, _, columns = _aggregate_results(images)
    return pd.DataFrame(columns, pd.Index(ids, name="patient"))[ids != ""]


def add_patient_results(images: pd.DataFrame) -> pd.DataFrame:
    _, indices, columns = _aggregate_results(images)
    return images.assign(
        patient_grade=columns["grade"][indices], patient_referable=columns["referable"][indices]
    )
