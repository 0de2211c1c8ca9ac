"""A model's results on labelled images, and the pages that report them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.compute import Compute
from drpipe.datasets.export import write_table
from drpipe.datasets.extra_columns import GROUP_PREFIX
from drpipe.datasets.rows import get_locations, select_graded
from drpipe.errors import InputError
from drpipe.evaluation.metrics import compute_metrics
from drpipe.evaluation.report import render_errors, render_report, select_worst_errors
from drpipe.evaluation.shortcut import compute_shortcut_score
from drpipe.grading.heat_maps import render_photograph
from drpipe.grading.model import PATIENT_COLUMNS, Model, build_results
from drpipe.grading.patients import add_patient_results
from drpipe.grading.predictor import Predictor, list_warnings
from drpipe.imaging.inspection import Inspection
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.progress import track_progress
from drpipe.sources.files import read_image
from drpipe.storage import write_atomic

CHUNK_ROWS = 4096
SHORTCUT_FOLDS = 5
PRIVATE_FILES = {"errors": "errors.html", "predictions": "predictions.csv"}
IMAGE_COLUMNS = ["image", "source", "patient", "eye", "label", "status", "reason", "flags"]


def compute_outcomes(
    model: Model, job: Job, rows: pd.DataFrame, compute: Compute
) -> tuple[pd.DataFrame, set[str]]:
    """Grades rows of the job's catalog through the cache. Also returns the cache misses."""
    own, labels = model.grader.target, job.catalog.target
    if (len(own.grades), own.referable_from) != (len(labels.grades), labels.referable_from):
        raise InputError(
            f"It grades {', '.join(own.grades)} and refers from {own.grades[own.referable_from]}, "
            "unlike this run. Give this one another --name."
        )
    return _grade_rows(model, job, rows, compute)


def _grade_rows(
    model: Model, job: Job, rows: pd.DataFrame, compute: Compute
) -> tuple[pd.DataFrame, set[str]]:
    model_job = cached_features.create_job(
        job.workspace, job.catalog_uri, model.recipe, compute, model.weights
    )
    model_job.crops.fill(locations := get_locations(select_graded(rows)), compute)
    cached, absent = model_job.crops.get_inspections(locations), Inspection(status="unreadable")
    inspections = [cached.get(key, absent) for key in rows["sha256"]]
    sides = pd.Series([inspection.box[2] for inspection in inspections], rows.index, float)
    gate_results, computed_keys = None, set[str]()
    if model.gate:
        gate_results, computed_keys = _grade_rows(model.gate, job, rows, compute)
    usable = select_graded(rows := model.refuse_images(rows, inspections, gate_results))
    outputs = np.empty((len(usable), 3))
    # Only retinas above `model.resolution` need features of their own; the rest share the cache.
    is_larger = sides[usable.index].to_numpy() > (model.resolution or np.inf)
    for resolution, is_selected in ((None, ~is_larger), (model.resolution, is_larger)):
        subset_job = replace(model_job, resolution=resolution)
        computed_keys |= cached_features.fill_caches(subset_job, usable[is_selected], compute)
        blocks = cached_features.load_blocks(subset_job, usable[is_selected])
        indices = np.flatnonzero(is_selected)
        for start in range(0, len(indices), CHUNK_ROWS):
            chunk = {name: block[start : start + CHUNK_ROWS] for name, block in blocks.items()}
            outputs[indices[start : start + CHUNK_ROWS]] = model.predict_outputs(chunk)
    return build_results(model.grader, rows, outputs), computed_keys


def _read_if_unchanged(location: str, sha256: str) -> bytes | None:
    """Another photograph must not appear under the graded one's result."""
    try:
        data = read_image(location)
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == sha256 else None


def get_majority_grade(rows: pd.DataFrame) -> int:
    return int(np.bincount(rows["label"]).argmax())


@dataclass(frozen=True)
class Assessment:
    model: Model
    outcomes: pd.DataFrame
    facts: dict[str, Any]  # the report's content, except its title and lineage

    @classmethod
    def from_outcomes(
        cls, model: Model, job: Job, outcomes: pd.DataFrame, majority_grade: int, **facts: Any
    ) -> "Assessment":
        target, images = model.grader.target, select_graded(job.rows)
        shortcut = None
        if images["group"].nunique() >= SHORTCUT_FOLDS:
            folds = job.assign_folds(images, SHORTCUT_FOLDS)
            shortcut = compute_shortcut_score(images.assign(grade=images["label"]), folds, target)
        screening = {
            "target_sensitivity": model.recipe.sensitivity,
            **model.grader.get_referral_probabilities(),
        }
        facts = {
            "metrics": compute_metrics(outcomes, target, majority_grade),
            "data": job.catalog.summarize_for_sharing(),
            "shortcut": shortcut,
            "screening": screening,
            "excluded": 0,
            "synthetic": False,
            **facts,
            "warnings": [*list_warnings(outcomes), *facts.get("warnings", ())],
        }
        return cls(model, outcomes, facts)

    def render_report(self, title: str, lineage: dict[str, Any]) -> bytes:
        facts = self.facts | {"title": title, "lineage": lineage}
        return render_report(facts, self.outcomes, self.model.grader.target).encode()

    def build_error_cases(self) -> list[dict[str, Any]]:
        cases = select_worst_errors(self.outcomes).to_dict("records")
        predictor = Predictor(self.model)
        advance = track_progress("Heat maps", len(cases))
        for case in cases:
            if original := _read_if_unchanged(case["location"], case["sha256"]):
                case |= {
                    "photograph": render_photograph(original),
                    "heat_map": predictor.render_heat_map(original),
                }
            advance(1)
        return cases

    def write_private_files(
        self, directory: UPath, title: str, cases: list[dict[str, Any]]
    ) -> dict[str, str]:
        """Writes the files that identify patients to `directory`, outside the model's files."""
        paths = {key: directory / name for key, name in PRIVATE_FILES.items()}
        write_atomic(
            paths["errors"], render_errors(title, cases, self.model.grader.target).encode()
        )
        probabilities = [f"p_{grade}" for grade in range(len(self.model.grader.target.grades))]
        results = ["grade", "score", "p_referable", "referable", *probabilities]
        table = add_patient_results(self.outcomes)
        if "grade_name" in table:
            table["label_name"] = np.take(self.model.grader.target.grades, table["label"])
        optional = table.filter(regex=f"^(label_name$|grade_name$|{GROUP_PREFIX})")
        columns = [*IMAGE_COLUMNS, *results, *PATIENT_COLUMNS, *optional]
        write_table(table[columns], paths["predictions"])
        return {key: str(path) for key, path in paths.items()}
