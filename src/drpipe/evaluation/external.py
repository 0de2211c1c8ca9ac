"""Evaluates a saved model on an external data set."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from drpipe.bundle import LINEAGE, REPORT, TRIALS, Manifest
from drpipe.compute import Compute
from drpipe.datasets import filter_kinds
from drpipe.datasets.rows import select_graded
from drpipe.errors import InputError
from drpipe.evaluation.assessment import Assessment, compute_outcomes
from drpipe.evaluation.overlap import (
    TRAINING_RECORD_FILE,
    UNCHECKED_WARNING,
    count_shared_ids,
    find_overlap,
    has_complete_record,
    read_training_record,
    restore_keypoints,
)
from drpipe.evaluation.summary import list_cautions
from drpipe.grading.model import Files, Model
from drpipe.jobs.job import Job
from drpipe.storage import write_atomic


def _list_data_warnings(rows: pd.DataFrame, model: Model, files: Files) -> Iterator[str]:
    if not has_complete_record(files):
        yield UNCHECKED_WARNING
    elif shared_id_count := count_shared_ids(rows, read_training_record(files)):
        yield (
            f"{shared_id_count:,} patient ids also occur in the training data, and are taken "
            "for different people. If they are the same, these results are too good."
        )
    if rows["label"].max() == 1 and len(names := model.grader.target.grades) > 2:
        yield (
            f"The labels are only 0 and 1, and are read as {names[0]} and {names[1]}. If they mean "
            "no and yes, these results are wrong: use a model with a binary task."
        )


def evaluate_external(
    job: Job, model: Model, manifest: Manifest, files: Files, compute: Compute
) -> dict[str, Any]:
    title, lineage = f"{manifest['name']}:{manifest['version']}", json.loads(files[LINEAGE])
    is_seen = (
        find_overlap(job.rows, restore_keypoints(read_training_record(files), job.crops, compute))
        if TRAINING_RECORD_FILE in files
        else pd.Series(False, job.rows.index)
    )
    rows = job.rows[~is_seen].reset_index(drop=True)
    if not len(select_graded(rows)):
        raise InputError(
            f"{title} was trained on all {int(is_seen.sum())} usable images here, or on their "
            "patients, so they cannot test it. Give data that it has not seen."
        )
    outcomes, computed_keys = compute_outcomes(model, job, rows, compute)
    if not len(select_graded(outcomes)) and (
        reasons := [
            reason for reason in outcomes["reason"] if reason.startswith(filter_kinds.REASON)
        ]
    ):
        raise InputError(f"{title} cannot grade these images, which have {reasons[0]}.")
    facts = {
        "basis": "outside data",
        "excluded": int(is_seen.sum()),
        "warnings": list(_list_data_warnings(rows, model, files)),
        "trials": json.loads(files[TRIALS]),
    }
    assessment = Assessment.from_outcomes(model, job, outcomes, lineage["commonest_grade"], **facts)
    suffix = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{job.catalog.digest[:6]}"
    directory = job.workspace / "reports" / f"{manifest['name']}-{manifest['version']}-on-{suffix}"
    write_atomic(directory / REPORT, assessment.render_report(title, lineage))
    summary_keys = ("basis", "metrics", "shortcut", "synthetic", "excluded")
    return {
        "model": manifest["name"],
        "version": manifest["version"],
        "task": manifest["task"],
        "computed": {"features": len(computed_keys)},
        **{key: assessment.facts[key] for key in summary_keys},
        "warnings": list(list_cautions(assessment.facts)),
        "overlap_checked": has_complete_record(files),
        "report": str(directory / REPORT),
        **assessment.write_private_files(directory, title, assessment.build_error_cases()),
    }
