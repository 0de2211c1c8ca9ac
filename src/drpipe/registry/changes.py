"""How the data differs from that of an earlier version, and whether it has drifted."""

import json
from typing import Any

import numpy as np
import pandas as pd
import scipy
from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.compute import Compute
from drpipe.datasets.catalog import Catalog
from drpipe.datasets.rows import load_catalog, select_graded
from drpipe.errors import DrpipeError, InputError
from drpipe.evaluation.assessment import compute_outcomes
from drpipe.evaluation.overlap import TRAINING_RECORD_FILE, read_training_record
from drpipe.grading.familiarity import EXPECTED_FRACTION, get_batch_warning
from drpipe.grading.model import UNFAMILIAR, Model
from drpipe.jobs.job import Job
from drpipe.registry.release import compute_inputs_digest
from drpipe.registry.versions import CHAMPION, ModelRegistry, Version
from drpipe.registry.withdrawn import list_withdrawal_warnings

CHANGE_KINDS = ("new", "changed", "removed", "relabelled")
MIN_IMAGES = 10  # new or changed, for drift to be tested
MAX_IMAGES = 2000  # sample size for feature drift
# Both must hold. The level is strict because a patient's eyes are not independent.
MIN_SHIFT, SIGNIFICANCE_LEVEL = 0.1, 0.001


def is_up_to_date(job: Job, version: Version | None) -> bool:
    """Only the latest version counts, promoted or not: after a patient is added and removed again
    an old version matches, but a later one has learned from them."""
    return version is not None and version.manifest["inputs"] == compute_inputs_digest(job)


def count_differences(
    previous: pd.DataFrame, current: pd.DataFrame
) -> tuple[dict[str, int], pd.DataFrame]:
    """By content, so that moving or renaming files changes nothing. Also returns the new rows."""
    previous, current = previous.drop_duplicates("sha256"), current.drop_duplicates("sha256")
    previous_grades = current["sha256"].map(previous.set_index("sha256")["grade"])
    added = current[previous_grades.isna()]
    removed = previous[~previous["sha256"].isin(current["sha256"])]
    changed = int(added["location"].isin(removed["location"]).sum())
    relabelled = int((previous_grades.notna() & (previous_grades != current["label"])).sum())
    counts = len(added) - changed, changed, len(removed) - changed, relabelled
    return dict(zip(CHANGE_KINDS, counts, strict=True)), added


def _measure_grade_drift(previous: pd.Series, added: pd.Series, grade_count: int) -> dict[str, Any]:
    counts = np.array([np.bincount(labels, minlength=grade_count) for labels in (previous, added)])
    proportions = counts / counts.sum(1, keepdims=True)
    shift = float(np.abs(proportions[0] - proportions[1]).sum() / 2)
    p_value = float(scipy.stats.chi2_contingency(counts[:, counts.any(0)]).pvalue)
    return {
        "before": proportions[0].tolist(),
        "new": proportions[1].tolist(),
        "shift": shift,
        "p": p_value,
        "drifted": shift >= MIN_SHIFT and p_value < SIGNIFICANCE_LEVEL,
    }


def _measure_feature_drift(
    model: Model, job: Job, added: pd.DataFrame, compute: Compute
) -> dict[str, Any]:
    rows = added.sample(min(len(added), MAX_IMAGES), random_state=0).reset_index(drop=True)
    flags = compute_outcomes(model, job, rows, compute)[0]["flags"]
    unfamiliar_count = int(flags.str.contains(UNFAMILIAR).sum())
    return {
        "images": len(rows),
        "unfamiliar": unfamiliar_count / len(rows),
        "usual": EXPECTED_FRACTION,
        "drifted": get_batch_warning(unfamiliar_count, len(rows)) is not None,
    }


def load_version_catalog(workspace: UPath, version: Version) -> Catalog:
    if not (path := json.loads(version.read_files()[LINEAGE]).get("catalog")):
        raise InputError(f"{version} was imported, and so has no catalog.")
    return load_catalog(str(workspace / path))


def describe_changes(version: Version, job: Job, compute: Compute | None = None) -> dict[str, Any]:
    """Drift is measured only with `compute`, as it needs the version's features of the new images.
    It never stops a run: the promotion rule evaluates the result."""
    report: dict[str, Any] = {"since": str(version), "warnings": []}
    try:
        model = Model.from_files(version.read_files()) if compute else None
        previous = load_version_catalog(job.workspace, version).used
    except DrpipeError as error:
        return report | {"warnings": [f"Cannot tell what changed since {version}. {error}"]}
    report["images"], added = count_differences(previous, select_graded(job.rows))
    if model is None or compute is None or len(added) < MIN_IMAGES:
        return report
    grade_count = len(job.catalog.target.grades)
    grades = report["grades"] = _measure_grade_drift(previous["grade"], added["label"], grade_count)
    features = report["features"] = _measure_feature_drift(model, job, added, compute)
    if grades["drifted"]:
        report["warnings"].append(
            f"Drift in grades: {grades['shift']:.0%} of the new images would need another grade "
            f"for their mix to be that of {version}."
        )
    if features["drifted"]:
        report["warnings"].append(
            f"Drift in features: {features['unfamiliar']:.0%} of the new images look unlike those "
            f"that {version} trained on ({EXPECTED_FRACTION:.0%} is usual)."
        )
    return report


def warn_about_removed_images(job: Job, registry: ModelRegistry) -> str | None:
    """A champion that is not replaced retains what it learned from removed patients."""
    if warnings := list_withdrawal_warnings(job.workspace, registry):
        return warnings[0]
    if (number := registry.get_aliases().get(CHAMPION)) is None:
        return None
    try:
        files = registry.get_version(number).read_files()
    except DrpipeError as error:
        return str(error)
    if TRAINING_RECORD_FILE not in files:  # an imported version
        return None
    seen = read_training_record(files)
    if not (count := (~seen["sha256"][~seen["inherited"]].isin(job.catalog.used["sha256"])).sum()):
        return None
    return (
        f"The champion, {registry.name}:{number}, trained on {count:,} images that are no longer "
        f"in the data. To retire it: `drpipe models promote {registry.get_latest()}`."
    )
