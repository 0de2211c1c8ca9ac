"""A training job: references to its data, recipe and weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.cache.crops import CropCache
from drpipe.datasets.catalog import Catalog
from drpipe.datasets.rows import list_assessable_rows, load_catalog, select_graded
from drpipe.datasets.splits import assign_grouped_folds, require_every_grade
from drpipe.errors import InputError
from drpipe.extraction.blocks import build_extractions
from drpipe.grading.grader import Policy
from drpipe.jobs.reuse import IN_SAMPLE, ReusedNetworks
from drpipe.networks.spec import OnFeatures
from drpipe.networks.weights import Weights
from drpipe.recipes.schema import Recipe
from drpipe.spec import compute_digest


@dataclass(frozen=True)
class Job:
    workspace: UPath
    catalog_uri: str
    recipe: Recipe
    precision: str = "float32"
    weights: Mapping[str, Weights] = field(default_factory=dict)  # ready for extraction
    pretrained: Mapping[str, Weights] = field(default_factory=dict)  # initial weights of networks
    fold: tuple[int, int] | None = None  # hold out fold i of n of the training patients
    resolution: int | None = None  # to which larger crops are reduced
    reused: ReusedNetworks | None = None
    learning_curves: Mapping[str, list[dict[str, float]]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached tables, which are large."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def extracted_features(self) -> list[str]:
        """The names of the features that can be extracted from crops with the current `weights`."""
        return list(build_extractions(self.recipe, self.weights, self.precision, None))

    @property
    def network_inputs(self) -> list[str]:
        """The names of the features that networks read."""
        return [
            spec.input for spec in self.recipe.networks.values() if isinstance(spec, OnFeatures)
        ]

    @property
    def reused_features(self) -> dict[str, str]:
        """MODEL:VERSION by the name of each feature that comes from a registered model."""
        return self.reused.sources if self.reused else {}

    def get_reused_folds(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of `ReusedNetworks.folds` for `rows`, with their index."""
        if not self.reused:
            return pd.DataFrame(index=rows.index)
        return self.reused.folds.reindex(rows["sha256"]).set_axis(rows.index)

    def check_trainable(self) -> None:
        require_every_grade(self.catalog.images, self.catalog.target)
        training = self.training.assign(status="used", grade=self.training["label"])
        require_every_grade(training, self.catalog.target, 1)
        self.assign_search_folds()

    @property
    def catalog(self) -> Catalog:
        return load_catalog(self.catalog_uri)

    @property
    def crops(self) -> CropCache:
        return CropCache(self.workspace, self.recipe.crop_size)

    @property
    def policy(self) -> Policy:
        return Policy(
            target=self.catalog.target,
            objective=self.recipe.search.objective,
            grade_by=self.recipe.grade_by,
            fellow_eye=self.recipe.fellow_eye,
            sensitivity=self.recipe.sensitivity,
        )

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Without the held-out rows that a reused network has seen."""
        rows = self._split_rows()
        is_seen = self.get_reused_folds(rows).notna().any(axis=1)
        return rows[~(rows["held_out"] & is_seen)].reset_index(drop=True)

    @property
    def excluded_count(self) -> int:
        return len(self._split_rows()) - len(self.rows) if self.reused else 0

    def _split_rows(self) -> pd.DataFrame:
        rows = list_assessable_rows(self.catalog)
        if self.fold is None:
            return rows.assign(held_out=rows["split"] == "test")
        rows = rows[rows["split"] != "test"].reset_index(drop=True)
        fold_index, fold_count = self.fold  # a fixed seed gives all recipes the same folds
        return rows.assign(
            held_out=assign_grouped_folds(rows["label"], rows["group"], fold_count, 0) == fold_index
        )

    @cached_property
    def training(self) -> pd.DataFrame:
        return select_graded(self.rows[~self.rows["held_out"]]).reset_index(drop=True)

    @property
    def held_out(self) -> pd.DataFrame:
        return self.rows[self.rows["held_out"]].reset_index(drop=True)

    @cached_property
    def training_digest(self) -> str:
        return compute_digest(
            self.training[["sha256", "label", "group", "patient", "eye"]].to_csv()
        )

    def assign_folds(self, rows: pd.DataFrame, fold_count: int) -> np.ndarray:
        return assign_grouped_folds(rows["label"], rows["group"], fold_count, self.recipe.seed)

    def assign_folds_with_copies(self, fold_count: int) -> np.ndarray:
        """Of `search_rows`, then of each augmented copy of them."""
        return np.tile(self.assign_folds(self.search_rows, fold_count), 1 + self.recipe.copies)

    def assign_detector_folds(self, name: str) -> np.ndarray:
        """For each training row, the fold of detectors that left it out. -1 selects all folds."""
        if name in self.recipe.in_sample_names:
            return np.full(len(self.training), -1)
        if name not in self.reused_features:
            return self.assign_folds(self.training, self.recipe.detectors[name].folds)
        return (
            self.get_reused_folds(self.training)
            .reindex(columns=[name])[name]
            .fillna(-1)
            .to_numpy(int)
        )

    @cached_property
    def roles(self) -> np.ndarray:
        """Each training row's use by networks: "learn" (training), "stop" (early stopping) or
        "unseen" (reserved, so that the classifier is selected and calibrated out of sample)."""
        is_seen = (self.get_reused_folds(self.training) == IN_SAMPLE).any(axis=1).to_numpy()
        if self.recipe.in_sample_names <= self.reused_features.keys():
            return np.where(is_seen, "learn", "unseen")
        unseen_share, stop_share = self.recipe.search.get_reserved_shares(len(self.training))
        fold_count = min(round(1 / stop_share), max(10, self.training["group"].nunique()))
        unseen_count = max(1, round(fold_count * unseen_share))
        folds = self.assign_folds(self.training, fold_count)
        conditions = [(folds < unseen_count) & ~is_seen, folds == fold_count - 1]
        return np.select(conditions, ["unseen", "stop"], "learn")

    @cached_property
    def search_rows(self) -> pd.DataFrame:
        """The rows of `training` that the classifiers train on."""
        is_unseen = self.roles == "unseen"
        return self.training[is_unseen | self.recipe.needs_seen_rows(is_unseen.sum())]

    def assign_search_folds(self) -> np.ndarray:
        """The fold of each of `search_rows`; -1 where a network was trained or stopped on it."""
        rows, fold_count = self.search_rows, self.recipe.search.folds
        is_unseen = self.roles[rows.index] == "unseen"
        labels, folds = rows["label"].to_numpy(), np.full(len(rows), -1)
        if (patient_count := rows["group"][is_unseen].nunique()) >= fold_count:
            folds[is_unseen] = self.assign_folds(rows[is_unseen], fold_count)
            subsets = is_unseen, *(folds != fold for fold in range(fold_count))
            if all(len(set(labels[subset])) > 1 for subset in subsets):
                return folds
        raise InputError(
            f"{patient_count} training patients are left to choose the classifier on: too few, "
            f"or too alike, for {fold_count} folds. Add images, or lower search.folds"
            + (", or raise search.unseen." if self.recipe.in_sample_names else ".")
        )
