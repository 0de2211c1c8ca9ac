"""All metrics of a model's outcomes, as one JSON document."""

from typing import Any

import numpy as np
import pandas as pd

from drpipe.datasets.extra_columns import GROUP_PREFIX
from drpipe.evaluation import statistics
from drpipe.evaluation.bootstrap import compute_interval, to_optional_float
from drpipe.evaluation.scoring import Scorer
from drpipe.evaluation.slices import build_slices
from drpipe.evaluation.statistics import compute_confusion
from drpipe.grading.patients import aggregate_patients
from drpipe.targets import Target


def compute_metrics(outcomes: pd.DataFrame, target: Target, majority_grade: int) -> dict[str, Any]:
    """Metrics of the graded images, with None for those that are undefined.

    `majority_grade` is the training set's most frequent grade, which the baseline always predicts.
    `ece` is the calibration error for referable disease, over ten bins of equal width.
    """
    grade_count = len(target.grades)
    graded = outcomes[outcomes["status"] == "graded"]
    matrix = compute_confusion(graded["label"], graded["grade"], grade_count)
    rates = statistics.compute_per_grade_rates(matrix)
    patients = _compute_patient_metrics(outcomes, target)
    return {
        **compute_headline_metrics(outcomes, target),
        "images": len(outcomes),
        "graded": len(graded),
        "patients": patients["patients"],
        "per_grade": {
            str(grade): {name: to_optional_float(values[grade]) for name, values in rates.items()}
            | {"support": int(matrix[grade].sum())}
            for grade in range(grade_count)
        },
        "confusion": matrix.tolist(),
        "baseline": _compute_baseline_metrics(outcomes, target, majority_grade),
        "per_patient": patients,
        "refused_as_referred": _compute_refusal_metrics(outcomes, target),
        "slices": {
            kind: [_compute_slice_metrics(kind, name, rows, target) for name, rows in parts.items()]
            for kind, parts in build_slices(outcomes).items()
        },
    }


def compute_headline_metrics(outcomes: pd.DataFrame, target: Target) -> dict[str, Any]:
    """The headline metrics, and their 95% intervals under `intervals`."""
    scorer = Scorer(outcomes, target)
    return {**scorer.compute_estimates(), "intervals": scorer.compute_intervals()}


def _compute_baseline_metrics(outcomes: pd.DataFrame, target: Target, grade: int) -> dict[str, Any]:
    zeros = {f"p_{name}": 0.0 for name in ("referable", *range(len(target.grades)))}
    baseline = outcomes.assign(grade=grade, referable=grade >= target.referable_from, **zeros)
    # The baseline has no probabilities, so its calibration error is undefined.
    return {**Scorer(baseline, target).compute_estimates(), "ece": None, "grade": int(grade)}


def _compute_patient_metrics(outcomes: pd.DataFrame, target: Target) -> dict[str, Any]:
    """Scores the patient results of `predict` against the worst true grade."""
    patients = aggregate_patients(outcomes)
    labels = outcomes.groupby("patient").agg(label=("label", "max"), group=("group", "first"))
    patients = patients.join(labels)

    def score_where_present(column: str) -> dict[str, Any]:
        status = np.where(patients[column].notna(), "graded", "ungradable")
        return compute_headline_metrics(patients.assign(status=status), target)

    scores = score_where_present("referable")
    # An incomplete patient can be referred, but has no grade.
    if patients["grade"].count() < patients["referable"].count():
        complete = score_where_present("grade")
        for name in ("qwk", "accuracy", "macro_f1"):
            scores[name], scores["intervals"][name] = complete[name], complete["intervals"][name]
    # The larger of two eyes' probabilities ranks patients, but is not a patient's probability.
    scores["ece"] = scores["intervals"]["ece"] = None
    return scores | {"patients": len(patients), "graded": int(patients["referable"].count())}


def _compute_refusal_metrics(outcomes: pd.DataFrame, target: Target) -> dict[str, Any]:
    is_refused = (outcomes["status"] != "graded").to_numpy()
    labels = outcomes["label"].to_numpy(int)
    is_referred = outcomes["referable"].astype("boolean").to_numpy(bool, na_value=False)
    matrix = compute_confusion(labels >= target.referable_from, is_refused | is_referred, 2)
    specificity, sensitivity = statistics.compute_per_grade_rates(matrix)["recall"]
    counts = np.bincount(labels[is_refused], minlength=len(target.grades))
    return {
        "sensitivity": to_optional_float(sensitivity),
        "specificity": to_optional_float(specificity),
        "refused": int(is_refused.sum()),
        "grades": {str(grade): int(count) for grade, count in enumerate(counts)},
    }


def _compute_slice_metrics(
    kind: str, name: str, rows: pd.DataFrame, target: Target
) -> dict[str, Any]:
    scorer = Scorer(rows, target)
    if kind.startswith(GROUP_PREFIX):
        intervals = scorer.compute_intervals()
    else:
        kappas = scorer.groups.resample(lambda weights: {"qwk": scorer.compute_qwk(weights)})
        intervals = {"qwk": compute_interval(kappas["qwk"])}
    return {
        "name": name,
        "images": len(rows),
        "graded": int(scorer.is_graded.sum()),
        "referable": int(scorer.is_referable.sum()),
        **scorer.compute_estimates(),
        "intervals": intervals,
    }
