"""A fitted model before registration. Later stages load it from its files, as prediction does."""

import io
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.bundle import TRIALS, Bundle
from drpipe.evaluation.overlap import TRAINING_RECORD_FILE, serialize_training_record
from drpipe.grading.model import Files, Model
from drpipe.jobs.job import Job
from drpipe.registry.gates import load_gate
from drpipe.selection.search import FitResult

OUT_OF_FOLD = "out-of-fold.parquet"


class Candidate(Bundle):
    @classmethod
    def save(cls, directory: UPath, job: Job, fit_result: FitResult) -> "Candidate":
        gate = load_gate(job.workspace, name) if (name := job.recipe.quality_gate) else None
        model = replace(fit_result.model, contrast_filter=job.catalog.contrast_filter, gate=gate)
        files = model.to_files() | {
            TRAINING_RECORD_FILE: serialize_training_record(job),
            TRIALS: json.dumps(fit_result.trials, indent=1).encode(),
            OUT_OF_FOLD: fit_result.out_of_fold.to_parquet(),
        }
        return cls.write(directory, files)

    @cached_property
    def _files(self) -> Files:
        return self.read()

    @property
    def shareable_files(self) -> Files:
        """Without the table that names training images."""
        return {name: data for name, data in self._files.items() if name != OUT_OF_FOLD}

    @cached_property
    def model(self) -> Model:
        return Model.from_files(self._files)

    @property
    def trials(self) -> list[dict[str, Any]]:
        return list(json.loads(self._files[TRIALS]))

    @property
    def out_of_fold(self) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self._files[OUT_OF_FOLD]))
