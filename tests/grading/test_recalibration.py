"""Refitting a grader on simulated scores, whose true sensitivity is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from drpipe.errors import InputError
from drpipe.grading import recalibration
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.grader import Grader, Policy
from drpipe.targets import TARGETS

POLICY = Policy(target=TARGETS["icdr"])


def simulate_rows(seed, grades, offset=0.0, noise=1.0):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(grades)), grades)
    scores = labels + offset + rng.normal(0, noise, len(labels))
    rows = pd.DataFrame({"label": labels, "patient": "", "eye": ""})
    return rows, np.column_stack([scores, np.zeros((len(labels), 2))])


def fit_source(noise):
    rows, outputs = simulate_rows(0, [200] * 5, noise=noise)
    fellows = FellowEyes.from_columns(rows["patient"], rows["eye"])
    return Grader.fit(POLICY, outputs, rows["label"].to_numpy(), fellows)


def test_the_threshold_follows_a_shift_and_stays_in_the_stated_range():
    source, sensitivities = fit_source(1.0), []
    for seed in range(100):
        grader = recalibration.refit_grader(source, POLICY, *simulate_rows(seed, [200, 0, 49], 3))
        sensitivities.append(norm.sf(grader.lone.refer_from, 2 + 3))
    low, high = recalibration.estimate_sensitivity_range(49, 0.9)
    assert np.mean(sensitivities) == pytest.approx(0.9, abs=0.015)
    assert 0.82 <= np.mean([low <= value <= high for value in sensitivities]) <= 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_grade_that_the_clinic_lacks_can_still_be_predicted(seed):
    rows, outputs = simulate_rows(seed, [100, 100, 100, 50], offset=2, noise=0.4)
    lone = recalibration.refit_grader(fit_source(0.4), POLICY, rows, outputs).lone
    assert lone.predict_grades(np.array([2.0, 4.0, 7.5])).tolist() == [0, 2, 4]
    assert lone.predict_probabilities(np.array([7.5]), POLICY.target)[0].argmax() == 4


@pytest.mark.parametrize(
    ("grades", "sensitivity", "message"),
    [
        ([88, 0, 12], 0.9, r"there are 12, and 20 are required. Add 8 more \(about 67 images"),
        ([70, 0, 30], 0.95, "Add 10 more"),
        ([50, 50], 0.9, "Add 20 more"),
        ([4, 0, 30], 0.9, "non-referable patients.*Add 6 more"),
    ],
)
def test_too_few_patients_are_refused_with_the_missing_count(grades, sensitivity, message):
    labels = simulate_rows(0, grades)[0]["label"]
    policy = POLICY.model_copy(update={"sensitivity": sensitivity})
    with pytest.raises(InputError, match=message):
        recalibration.check_sample_size(labels, labels.index.to_series(), policy)
