"""The crop and inspection of every photograph, computed once for all recipes."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from upath import UPath

from drpipe.cache import migration
from drpipe.cache.batches import choose_batch_size, split_into_batches
from drpipe.cache.store import Store, pack_crops, unpack_crops
from drpipe.compute import Compute
from drpipe.errors import DrpipeError
from drpipe.imaging import preprocess
from drpipe.imaging.inspection import Inspection
from drpipe.progress import track_progress
from drpipe.sources.files import prefetch_images
from drpipe.spec import compute_digest

Locations = Mapping[str, str]  # content hash -> location of the original


@dataclass(frozen=True)
class CropBatch:
    """Crops that a worker loads from a segment, or recomputes if that is missing or corrupt."""

    cache: "CropCache"
    segment_name: str | None  # its record is too large to send through the scheduler
    locations: Locations

    def load(self) -> dict[str, bytes]:
        store = self.cache.store
        segment = store.get_segment(self.segment_name) if self.segment_name else None
        if segment is None or (packed := store.read(segment)) is None:
            return self.cache.compute(self.locations)
        crops = dict(zip(segment.keys, unpack_crops(packed, segment), strict=True))
        return {key: crops[key] for key in self.locations}


def _list_dicom_decoders() -> tuple[str, ...]:
    """The installed optional decoders, which determine the DICOM files that are readable."""
    return tuple(filter(find_spec, ("gdcm", "jpeg_ls", "libjpeg", "openjpeg")))


@dataclass(frozen=True)
class CropCache:
    workspace: UPath
    size: int
    decoders: tuple[str, ...] = field(default_factory=_list_dicom_decoders)
    include_stale: bool = False  # only to read crops whose originals are unavailable

    @property
    def digest(self) -> str:
        return compute_digest(preprocess.VERSION, self.size, *self.decoders)

    @property
    def store(self) -> Store:
        store_class = Store if self.include_stale else migration.CurrentCropStore
        return store_class.from_digest(self.workspace, "crops", self.digest)

    def compute(self, locations: Locations) -> dict[str, bytes]:
        crops, notes = {}, []
        with prefetch_images(locations.values()) as reads:
            for (key, location), read in zip(locations.items(), reads, strict=True):
                try:
                    data = read.result()
                except OSError as error:
                    raise DrpipeError(
                        f"A worker cannot read {location}: {error}. Every worker needs the "
                        "photographs at the same path, for the whole run."
                    ) from error
                if hashlib.sha256(data).hexdigest() != key:
                    raise DrpipeError(f"{location} changed during the run. Run the command again.")
                crops[key], inspection = preprocess.preprocess_image(data, self.size)
                note = {"bytes": len(crops[key]), "inspection": inspection.model_dump()}
                notes.append(note | {"version": preprocess.INSPECTION_VERSION})
        self.store.write(list(crops), pack_crops(list(crops.values())), notes)
        return crops

    def _compute_batch(self, locations: Locations) -> int:
        return len(self.compute(locations))

    def fill(self, locations: Locations, compute: Compute) -> int:
        """Compute the missing and stale crops, and return their count."""
        missing = self.store.find_missing(locations)
        if missing:
            migration.mark_unverified_features(self.workspace, self.store, missing)
            advance = track_progress("Preprocess", len(missing))
            batches = [
                {key: locations[key] for key in keys} for keys in split_into_batches(missing)
            ]
            for count in compute.map(self._compute_batch, batches):
                advance(count)
        migration.remove_superseded_entries(self.workspace, self.store)
        return len(missing)

    def get_inspections(self, keys: Iterable[str]) -> dict[str, Inspection]:
        return {
            segment.keys[row]: Inspection(**segment.notes[row]["inspection"])
            for segment, rows in self.store.find_segments(keys)
            for row in rows
        }

    def get_retina_sides(self, locations: Locations, compute: Compute) -> dict[str, float]:
        """The retina's diameter in each original, in pixels."""
        self.fill(locations, compute)
        return {
            segment.keys[row]: float(segment.notes[row]["inspection"]["box"][2])
            for segment, rows in self.store.find_segments(locations)
            for row in rows
        }

    def list_batches(self, locations: Locations) -> Iterator[CropBatch]:
        """Batches that each read one segment, the largest first."""
        remaining, matches = dict(locations), self.store.find_segments(locations)
        groups = [([segment.keys[row] for row in rows], segment.name) for segment, rows in matches]
        for keys, name in sorted(groups, key=lambda group: (-len(group[0]), group[0])):
            part_count = math.ceil(len(keys) / choose_batch_size(len(locations), len(remaining)))
            for part in split_into_batches(keys, math.ceil(len(keys) / part_count)):
                yield CropBatch(self, name, {key: remaining.pop(key) for key in part})
        for part in split_into_batches(list(remaining)):
            yield CropBatch(self, None, {key: remaining[key] for key in part})

    def load(self, locations: Locations) -> dict[str, bytes]:
        crops: dict[str, bytes] = {}
        for segment, rows, packed in self.store.read_rows(locations):
            unpacked = unpack_crops(packed, segment)
            crops |= {segment.keys[row]: unpacked[row] for row in rows}
        for keys in split_into_batches([key for key in locations if key not in crops]):
            crops |= self.compute({key: locations[key] for key in keys})
        return crops
