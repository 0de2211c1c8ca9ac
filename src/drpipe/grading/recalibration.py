"""Refits a grader on a clinic's own labels, whose scores the model has already computed."""

import math

import numpy as np
import pandas as pd
import scipy

from drpipe.errors import InputError
from drpipe.grading.calibration import NEVER, Calibration
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.grader import Grader, Policy

MIN_REFERABLE_PATIENTS, MIN_NONREFERABLE_PATIENTS = 20, 10
MIN_EXPECTED_MISSES = 2  # referable patients below the threshold, which is their quantile
MIN_STEP_IMAGES = 5  # on each side of a grade's boundary, for it to be fitted locally


def count_patients(labels: pd.Series, groups: pd.Series, policy: Policy) -> tuple[int, int]:
    """The numbers of patients with a referable image, and with a non-referable one."""
    is_referable = labels >= policy.target.referable_from
    return groups[is_referable].nunique(), groups[~is_referable].nunique()


def check_sample_size(labels: pd.Series, groups: pd.Series, policy: Policy, note: str = "") -> None:
    referable_count, nonreferable_count = count_patients(labels, groups, policy)
    required = math.ceil(MIN_EXPECTED_MISSES / (1 - policy.sensitivity) - 1e-9)
    for kind, count, minimum in (
        ("referable", referable_count, max(MIN_REFERABLE_PATIENTS, required)),
        ("non-referable", nonreferable_count, MIN_NONREFERABLE_PATIENTS),
    ):
        if count < minimum:
            image_count = math.ceil((minimum - count) * len(labels) / count) if count else 0
            raise InputError(
                f"Too few {kind} patients to calibrate for sensitivity {policy.sensitivity:g}: "
                f"there are {count}, and {minimum} are required. Add {minimum - count} more"
                + (f" (about {image_count:,} images at this prevalence)." if count else ".")
                + note
            )


def estimate_sensitivity_range(referable_count: int, sensitivity: float) -> list[float]:
    """The central 90% of the true sensitivity of a threshold fitted on `referable_count`
    independent patients. An order statistic's coverage follows a beta distribution."""
    rank = max(1.0, (1 - sensitivity) * (referable_count + 1))
    return list(map(float, scipy.stats.beta.ppf([0.05, 0.95], referable_count + 1 - rank, rank)))


def _transfer_rare_steps(
    local: Calibration, source: Calibration, labels: np.ndarray, referable_from: int
) -> Calibration:
    """A grade that the local data lacks would never be predicted again. Its boundary is taken from
    `source`, through the linear map that aligns the two curves of referable disease."""
    anchor = referable_from - 1
    (local_slope, local_intercept), (slope, intercept) = local.curves[anchor], source.curves[anchor]
    scale, offset = 1.0, 0.0  # source score = scale * local score + offset
    if local_slope > 0 and slope > 0:
        scale, offset = local_slope / slope, (local_intercept - intercept) / slope
    curves, cuts = list(local.curves), np.array(local.cuts)
    for step, ((slope, intercept), cut) in enumerate(zip(source.curves, source.cuts, strict=True)):
        if step != anchor and min(np.sum(labels > step), np.sum(labels <= step)) < MIN_STEP_IMAGES:
            curves[step] = slope * scale, intercept + slope * offset
            cuts[step] = cut if abs(cut) >= NEVER else (cut - offset) / scale
    cuts[anchor:] = np.maximum.accumulate(cuts[anchor:])
    cuts[anchor::-1] = np.minimum.accumulate(cuts[anchor::-1])
    return local.model_copy(update={"curves": tuple(curves), "cuts": tuple(cuts.tolist())})


def refit_grader(source: Grader, policy: Policy, rows: pd.DataFrame, outputs: np.ndarray) -> Grader:
    """`outputs` has a row for each of `rows`, which have `label`, `patient` and `eye`."""
    labels, referable_from = rows["label"].to_numpy(int), policy.target.referable_from
    fellows = FellowEyes.from_columns(rows["patient"], rows["eye"])
    grader = Grader.fit(policy, outputs, labels, fellows)
    changes = {"lone": _transfer_rare_steps(grader.lone, source.lone, labels, referable_from)}
    if grader.paired:
        paired_labels = labels[~np.isnan(fellows.get_fellow_scores(outputs[:, 0]))]
        changes["paired"] = _transfer_rare_steps(
            grader.paired, changes["lone"], paired_labels, referable_from
        )
    return grader.model_copy(update=changes)
