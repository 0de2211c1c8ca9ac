"""Grades photographs with saved models, in this process, with no engine and no cache."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.datasets.discovery import list_images
from drpipe.datasets.options import DataOptions
from drpipe.errors import InputError
from drpipe.extraction.blocks import Blocks, build_extractions
from drpipe.extraction.pipeline import Extraction
from drpipe.grading import heat_maps
from drpipe.grading.familiarity import get_batch_warning
from drpipe.grading.model import UNFAMILIAR, Model, build_results
from drpipe.grading.patients import add_patient_results
from drpipe.grading.tables import merge_tables, order_columns
from drpipe.grading.threads import map_chunks
from drpipe.grading.work_list import build_work_list
from drpipe.imaging.arrays import encode_array
from drpipe.imaging.dicom_patients import resolve_patients
from drpipe.imaging.inspection import Inspection
from drpipe.imaging.preprocess import preprocess_image
from drpipe.networks.devices import get_precision
from drpipe.outputs import check_outputs, resolve_output_path, write_output
from drpipe.progress import track_progress
from drpipe.sources.files import read_image, share_metadata
from drpipe.spec import parse_options
from drpipe.targets import Target

PathLike = str | os.PathLike[str]
Reader = Callable[[str], bytes]  # from a location
log = logging.getLogger("drpipe")


def list_warnings(table: pd.DataFrame) -> list[str]:
    flags = table["flags"].to_numpy()[table["status"].to_numpy() == "graded"]
    warning = get_batch_warning(sum(UNFAMILIAR in value for value in flags), len(flags))
    return [warning] if warning else []


def list_inputs(
    images: Any, patients: Sequence[str] | None, eyes: Sequence[str] | None, options: DataOptions
) -> tuple[pd.DataFrame, Reader]:
    is_array = isinstance(images, np.ndarray) and images.dtype.kind in "uifb"
    is_single = isinstance(images, str | os.PathLike) or not isinstance(images, Iterable)
    items = [images] if is_single or (is_array and images.ndim < 4) else list(images)
    if all(isinstance(item, str | os.PathLike) for item in items):
        if patients is not None or eyes is not None:
            raise InputError("`patients` and `eyes` are for arrays. For files, give `labels`.")
        return list_images([os.fspath(item) for item in items], options), share_metadata(read_image)
    arrays = {f"array {index}": item for index, item in enumerate(items)}
    columns = {
        name: pd.Series([""] * len(items) if values is None else list(values), dtype=object)
        .fillna("")
        .astype(str)
        for name, values in (("patient", patients), ("eye", eyes))
    }
    lengths = {*map(len, columns.values())}
    if lengths != {len(items)} or {*columns["eye"]} - {"left", "right", ""}:
        raise InputError(
            f"`patients` and `eyes` need one value for each of the {len(items)} images, and an eye "
            "is 'left', 'right' or ''."
        )
    listing = pd.DataFrame(
        {"image": list(arrays), "location": list(arrays), **columns, "guessed": False}
    )
    return listing, lambda name: encode_array(arrays[name], name)


def _list_heat_maps(images: pd.Series, directory: UPath, prefix: str) -> pd.Series:
    """Numbered by row, as two directories may hold the same name."""
    suffix = f"{prefix.replace(':', '-')}heat.jpg"
    names = (f"{index}-{Path(image).stem[:100]}.{suffix}" for index, image in enumerate(images, 1))
    return pd.Series([directory / name for name in names], images.index, object)


def _load_crop(read: Reader, size: int, location: str) -> tuple[bytes, Inspection]:
    try:
        return preprocess_image(read(location), size)
    except OSError as error:
        return b"", Inspection(status="unreadable", reason=str(error))


class BasePredictor(ABC):
    """Prediction with one model or several. Threads may share an instance."""

    title: str  # MODEL:VERSION, joined by commas if there are several

    @property
    @abstractmethod
    def members(self) -> Mapping[str, "Predictor"]:
        """By the prefix of their result columns."""

    @property
    def targets(self) -> dict[str, Target]:
        return {prefix: member.model.grader.target for prefix, member in self.members.items()}

    def predict(
        self,
        images: Any,
        *,
        explain_to: PathLike | None = None,
        force: bool = False,
        patients: Sequence[str] | None = None,
        eyes: Sequence[str] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """One row for every image in these files, directories and archives, or for every one of
        these arrays or PIL images, whose `patients` and `eyes` may be given."""
        listing, read = list_inputs(images, patients, eyes, parse_options(DataOptions, options))
        return self.predict_listing(listing, read, explain_to, force)

    def predict_listing(
        self,
        listing: pd.DataFrame,
        read: Reader,
        explain_to: PathLike | None = None,
        force: bool = False,
    ) -> pd.DataFrame:
        """`predict`, for the rows of `list_inputs`. The table has the index of `listing`."""
        heat_map_paths = {}
        if explain_to is not None:
            for prefix in self.members:
                paths = _list_heat_maps(listing["image"], resolve_output_path(explain_to), prefix)
                check_outputs(*paths, force=force, content_name="heat map")
                heat_map_paths[prefix] = paths
        tables = self._grade_images(listing, read)
        for prefix, paths in heat_map_paths.items():
            member, table = self.members[prefix], tables[prefix]
            table["heat_map"] = member._write_heat_maps(table, paths, read, force)
        table = merge_tables({prefix: order_columns(table) for prefix, table in tables.items()})
        table.attrs["warnings"] = [
            f"{self.members[prefix].title}: {warning}" if prefix else warning
            for prefix in tables
            for warning in list_warnings(tables[prefix])
        ]
        for warning in table.attrs["warnings"]:
            log.warning(warning)
        return table

    def build_work_list(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each patient in a `table` from `predict`, most urgent first."""
        return build_work_list(table, self.targets, self.title)

    def _grade_images(self, listing: pd.DataFrame, read: Reader) -> dict[str, pd.DataFrame]:
        """Each member's table. A crop or a feature that members or their gates share is computed
        once."""
        advance = track_progress("Predict", len(listing))
        predictors = {id(p): p for member in self.members.values() for p in member._gate_chain}
        sizes = {key: predictor.model.recipe.crop_size for key, predictor in predictors.items()}
        inspections: dict[int, list[Inspection]] = {size: [] for size in sizes.values()}
        outputs = {key: [np.empty((0, 3))] for key in predictors}

        def grade_chunk(locations: Sequence[str], thread_count: int) -> tuple[Any, Any]:
            chunk_inspections, chunk_outputs = {}, {}
            for size in inspections:
                loaded = [_load_crop(read, size, location) for location in locations]
                chunk_inspections[size] = [inspection for _, inspection in loaded]
                crops = [crop for crop, _ in loaded if crop]
                features: Blocks = {}
                for key, predictor in predictors.items():
                    if crops and sizes[key] == size:
                        chunk_outputs[key] = predictor._predict_outputs(
                            crops, features, thread_count
                        )
            return chunk_inspections, chunk_outputs

        with map_chunks(grade_chunk, listing["location"].tolist()) as results:
            for row_count, (chunk_inspections, chunk_outputs) in results:
                for size in inspections:
                    inspections[size] += chunk_inspections[size]
                for key in chunk_outputs:
                    outputs[key].append(chunk_outputs[key])
                advance(row_count)
        tables = {}
        for prefix, member in self.members.items():
            table = None
            for key in map(id, member._gate_chain):
                table = predictors[key]._build_table(
                    listing, inspections[sizes[key]], np.concatenate(outputs[key]), table
                )
            tables[prefix] = table
        return tables


@dataclass(frozen=True)
class Predictor(BasePredictor):
    model: Model
    title: str = ""

    @property
    def members(self) -> Mapping[str, "Predictor"]:
        return {"": self}

    @cached_property
    def _extractions(self) -> dict[str, Extraction]:
        return build_extractions(
            self.model.recipe, self.model.weights, get_precision(), self.model.resolution
        )

    @cached_property
    def _gate(self) -> "Predictor | None":
        return Predictor(self.model.gate) if self.model.gate else None

    @property
    def _gate_chain(self) -> list["Predictor"]:
        """Ends with this predictor. Each of the others is the quality gate of the next."""
        return [*self._gate._gate_chain, self] if self._gate else [self]

    def _predict_outputs(
        self, crops: Sequence[bytes], features: Blocks, thread_count: int
    ) -> np.ndarray:
        """`features` memoizes the features of `crops`, by the digest of their extraction."""
        blocks = {}
        for name, extraction in self._extractions.items():
            if (digest := extraction.digest) not in features:
                features[digest] = extraction.run(crops, thread_count=thread_count)
            blocks[name] = features[digest]
        return self.model.predict_outputs(blocks)

    def compute_heat(self, crop: bytes) -> np.ndarray:
        """How much each region of the crop adds to this eye's own evidence of disease."""
        size = heat_maps.choose_grid_size(self._extractions.values())
        blocks = {name: e.extract_occluded(crop, size) for name, e in self._extractions.items()}
        evidence = self.model.compute_evidence(blocks)
        return (evidence[0] - evidence[1:]).reshape(size, size)

    def render_heat_map(self, original: bytes, max_side: int = heat_maps.RENDER_SIZE) -> bytes:
        """A JPEG of the original photograph, with the heat drawn on it."""
        crop, inspection = preprocess_image(original, self.model.recipe.crop_size)
        if not crop:
            raise InputError(f"Cannot draw a heat map of an unusable image: {inspection.reason}.")
        return heat_maps.render_overlay(original, inspection, self.compute_heat(crop), max_side)

    def _build_table(
        self,
        listing: pd.DataFrame,
        inspections: list[Inspection],
        outputs: np.ndarray,
        gate_results: pd.DataFrame | None,
    ) -> pd.DataFrame:
        """`outputs` has a row for each inspection whose status is `ok`."""
        patients = listing["patient"]
        resolved = resolve_patients(inspections, patients)
        columns = {
            "image": listing["image"].array,
            "location": listing["location"].array,
            "status": ["graded" if i.status == "ok" else i.status for i in inspections],
            "reason": [i.reason for i in inspections],
            "flags": [";".join(i.flags) for i in inspections],
            "patient": np.where(listing["guessed"], resolved, patients).tolist(),
            "eye": [eye or i.eye for eye, i in zip(listing["eye"], inspections, strict=True)],
        }
        images = pd.DataFrame(columns, listing.index)
        has_output = images["status"].to_numpy() == "graded"
        images = self.model.refuse_images(images, inspections, gate_results)
        is_graded = images["status"].to_numpy() == "graded"
        return add_patient_results(
            build_results(self.model.grader, images, outputs[is_graded[has_output]])
        )

    def _write_heat_maps(
        self, table: pd.DataFrame, paths: pd.Series, read: Reader, force: bool
    ) -> pd.Series:
        graded = table[table["status"] == "graded"]
        advance = track_progress("Heat maps", len(graded))
        for index, location in graded["location"].items():
            write_output(paths[index], self.render_heat_map(read(location)), force=force)
            advance(1)
        return paths.map(str).where(table["status"] == "graded", "")


class PredictorGroup(BasePredictor):
    """Several models, whose results make one table."""

    def __init__(self, predictors: Sequence[Predictor], labels: Sequence[str]) -> None:
        """`labels` are distinct, and prefix each model's columns, as in `dr.grade`."""
        self._members = {f"{label}.": p for label, p in zip(labels, predictors, strict=True)}
        self.title = ", ".join(predictor.title for predictor in predictors)

    @property
    def members(self) -> Mapping[str, Predictor]:
        return self._members
