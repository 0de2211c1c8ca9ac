"""A trained model: prediction from features, and serialisation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import ValidationError

from drpipe.classifiers.classifier import Arrays, ClassifierConfig, FittedClassifier, encode_arrays
from drpipe.classifiers.projection import apply_projection
from drpipe.datasets import filter_kinds
from drpipe.errors import InputError
from drpipe.extraction.blocks import Blocks, add_derived_blocks, select_inputs
from drpipe.features.extractor import Descriptor
from drpipe.grading.familiarity import find_unfamiliar
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.grader import Grader
from drpipe.grading.migration import migrate_model_files
from drpipe.imaging.inspection import Inspection
from drpipe.networks.weights import Weights
from drpipe.recipes.loading import format_errors
from drpipe.recipes.schema import Recipe
from drpipe.targets import RETINOPATHY_SCALES, Target

Files = dict[str, bytes]
UNFAMILIAR = "unfamiliar"
FILTER_MISMATCH = "filter-mismatch"
_GATE_PREFIX = "gate-"
_NULLABLE_TYPES = {"grade": "Int64", "referable": "boolean"}
PATIENT_COLUMNS = ("paired", "patient_grade", "patient_referable")


@dataclass(frozen=True)
class Member:
    projection: Arrays  # empty for a network's own head
    classifier: FittedClassifier
    weight: float  # of the model's score

    def project_inputs(self, blocks: Blocks, recipe: Recipe) -> np.ndarray:
        parts = select_inputs(blocks, self.classifier.config, recipe)
        return apply_projection(self.projection, parts) if self.projection else parts[0]


@dataclass(frozen=True)
class Model:
    recipe: Recipe  # with only the features in use, and the settings that the search chose
    weights: Mapping[str, Weights]
    members: list[Member]
    grader: Grader
    familiarity: dict[str, Arrays]  # by feature name
    resolution: int | None  # of the training images, if the recipe could see more
    min_resolution: int  # a retina that spans fewer pixels is refused
    contrast_filter: str | None = None  # of the training images; None if it was not recorded
    gate: "Model | None" = None  # the images that it finds referable are refused

    def refuse_images(
        self,
        images: pd.DataFrame,
        inspections: Sequence[Inspection],
        gate_results: pd.DataFrame | None,
    ) -> pd.DataFrame:
        """Refuses the images that are too small, have another contrast filter, or fail the gate.

        `inspections` and `gate_results`, from `build_results`, have a row for each of `images`.
        """
        is_small = np.array([i.box[2] for i in inspections]) < self.min_resolution
        reason = f"too small for this model, which needs a retina of {self.min_resolution} px"
        images = self._refuse_other_filters(_refuse_rows(images, is_small, reason), inspections)
        if self.gate:
            assert gate_results is not None, "gate_results is required for a model with a gate"
            is_rejected = gate_results["referable"].to_numpy(bool, na_value=True)
            reasons = gate_results["reason"].replace("", "rejected by the quality gate")
            images = _refuse_rows(images, is_rejected, reasons.to_numpy())
        return images

    def _refuse_other_filters(
        self, images: pd.DataFrame, inspections: Sequence[Inspection]
    ) -> pd.DataFrame:
        """An image that may have another filter is flagged instead."""
        expected = self.contrast_filter or "none"
        if all(inspection.contrast_filter == expected for inspection in inspections):
            return images
        rows = images.assign(**filter_kinds.build_filter_columns(inspections))
        rows = rows[rows["status"] == "graded"]
        filters = filter_kinds.resolve_filters(rows)
        others = filters[filters.notna() & (filters != expected)]
        if not self.contrast_filter:
            return _add_flag(images, others.index, FILTER_MISMATCH)
        reasons = others.map(
            lambda kind: (
                f"{filter_kinds.REASON}: it looks {filter_kinds.DESCRIPTIONS[kind]}, and the "
                f"model grades {filter_kinds.DESCRIPTIONS[expected]} fundus photographs"
            )
        )
        images = _refuse_rows(images, images.index.isin(others.index), reasons)
        is_doubtful = filters.isna() & (rows["contrast_filter"] != expected)
        return _add_flag(images, rows.index[is_doubtful], FILTER_MISMATCH)

    def predict_outputs(self, blocks: Blocks) -> np.ndarray:
        """For each row: the score, the classifier's own grade, and whether it is unfamiliar."""
        is_unfamiliar = find_unfamiliar(self.familiarity, blocks)
        blocks = add_derived_blocks(blocks, self.recipe, self.weights)
        predictions = [
            m.classifier.predict(m.project_inputs(blocks, self.recipe)) for m in self.members
        ]
        return np.column_stack(
            [np.average(predictions, 0, [m.weight for m in self.members]), is_unfamiliar]
        )

    def compute_evidence(self, blocks: Blocks) -> np.ndarray:
        """Evidence of disease, for rows that are variations of one image."""
        blocks = add_derived_blocks(blocks, self.recipe, self.weights)
        evidence = [
            m.classifier.compute_evidence(m.project_inputs(blocks, self.recipe))
            for m in self.members
        ]
        return np.average(evidence, 0, [m.weight for m in self.members])

    def to_files(self) -> Files:
        description = {
            "recipe": self.recipe.model_dump(mode="json"),
            "weights": {name: weights.sha256 for name, weights in self.weights.items()},
            "members": [
                member.classifier.config.model_dump(mode="json") for member in self.members
            ],
            "descriptor_versions": _get_descriptor_versions(self.recipe),
            "shares": [member.weight for member in self.members],
            "grader": self.grader.model_dump(mode="json"),
            "resolution": self.resolution,
            "min_resolution": self.min_resolution,
            "familiarity": list(self.familiarity),
            "contrast_filter": self.contrast_filter,
            "gate": bool(self.gate),
        }
        files = {"model.json": json.dumps(description, indent=1).encode()}
        for name, data in self.gate.to_files().items() if self.gate else ():
            # Weights are named by their content, so a shared network is stored once.
            files[name if name.startswith("weights-") else _GATE_PREFIX + name] = data
        for index, arrays in enumerate(self.familiarity.values()):
            files[f"familiarity-{index}.safetensors"] = encode_arrays(arrays)
        for index, member in enumerate(self.members):
            files[f"projection-{index}.safetensors"] = encode_arrays(member.projection)
            files[f"classifier-{index}.safetensors"] = encode_arrays(member.classifier.arrays)
        return files | {
            f"weights-{w.sha256[:12]}.safetensors": w.read() for w in self.weights.values()
        }

    @classmethod
    def from_files(cls, files: Files) -> "Model":
        files = migrate_model_files(files)
        description = json.loads(files["model.json"])
        recipe, grader = _parse_recipe(description), Grader(**description["grader"])
        members = [
            Member(
                safetensors.numpy.load(files[f"projection-{index}.safetensors"]),
                FittedClassifier(
                    ClassifierConfig(**config),
                    len(grader.target.grades),
                    safetensors.numpy.load(files[f"classifier-{index}.safetensors"]),
                ),
                description["shares"][index],
            )
            for index, config in enumerate(description["members"])
        ]
        familiarity = {
            name: safetensors.numpy.load(files[f"familiarity-{index}.safetensors"])
            for index, name in enumerate(description["familiarity"])
        }
        weights = {
            name: Weights(sha256, files[f"weights-{sha256[:12]}.safetensors"])
            for name, sha256 in description["weights"].items()
        }
        resolutions = description["resolution"], description["min_resolution"]
        gate = None
        if description.get("gate"):
            prefixes = _GATE_PREFIX, "weights-"
            gate = cls.from_files(
                {
                    k.removeprefix(_GATE_PREFIX): v
                    for k, v in files.items()
                    if k.startswith(prefixes)
                }
            )
        contrast_filter = description.get("contrast_filter")
        return cls(
            recipe, weights, members, grader, familiarity, *resolutions, contrast_filter, gate
        )


def read_target(files: Files) -> Target:
    """The target of a stored model, without loading its weights."""
    description = json.loads(migrate_model_files(files)["model.json"])
    return Target(**description["grader"]["policy"]["target"])


def _refuse_rows(images: pd.DataFrame, is_selected: np.ndarray, reasons: Any) -> pd.DataFrame:
    """Rows that are already refused keep their reason."""
    if not (is_refused := (images["status"].to_numpy() == "graded") & is_selected).any():
        return images
    return images.assign(
        status=images["status"].mask(is_refused, "ungradable"),
        reason=images["reason"].mask(is_refused, reasons),
    )


def _add_flag(images: pd.DataFrame, index: pd.Index, flag: str) -> pd.DataFrame:
    if index.empty:
        return images
    flags = images["flags"].copy()
    flags[index] = (flags[index] + f";{flag}").str.lstrip(";")
    return images.assign(flags=flags)


def _get_descriptor_versions(recipe: Recipe) -> dict[str, int]:
    return {name: f.version for name, f in recipe.features.items() if isinstance(f, Descriptor)}


def _parse_recipe(description: dict[str, Any]) -> Recipe:
    """Raises InputError unless the installed kinds are those that the model was trained with."""
    try:
        recipe = Recipe(**description["recipe"])
    except ValidationError as error:
        raise InputError(f"Cannot load the model: {format_errors(error)}.") from error
    for name, installed in _get_descriptor_versions(recipe).items():
        if (stored := description.get("descriptor_versions", {}).get(name, 1)) != installed:
            raise InputError(
                f"Cannot load the model: features.{name} needs version {stored} of its extractor, "
                f"not {installed}. Install that version, or train a model with another --name."
            )
    return recipe


def build_results(grader: Grader, images: pd.DataFrame, outputs: np.ndarray) -> pd.DataFrame:
    """Adds the result columns to `images`. `outputs` has a row for each graded image."""
    is_graded = images["status"].to_numpy() == "graded"
    identities = (images[name].to_numpy()[is_graded] for name in ("patient", "eye"))
    # In NumPy, because pandas' overhead on a request's few rows would rival the network's time.
    columns: dict[str, Any] = {}
    for name, values in grader.apply(outputs, FellowEyes.from_columns(*identities)).items():
        column = np.full(len(images), False if name == "paired" else np.nan)
        column[is_graded] = values
        columns[name] = pd.array(column, dtype) if (dtype := _NULLABLE_TYPES.get(name)) else column
    table = pd.concat([images, pd.DataFrame(columns, images.index)], axis=1)
    target = grader.target
    if not (target.is_builtin and target.name in RETINOPATHY_SCALES):
        names = table["grade"].map(dict(enumerate(target.grades))).astype("string")
        table.insert(table.columns.get_loc("grade") + 1, "grade_name", names)
    return _add_flag(table, images.index[is_graded][outputs[:, 2] > 0], UNFAMILIAR)
