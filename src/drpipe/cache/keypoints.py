"""Keypoint signatures, computed from the cached crops and cached like a feature."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from drpipe.cache.crops import CropBatch, CropCache, Locations
from drpipe.cache.store import Store
from drpipe.compute import Compute
from drpipe.imaging import keypoints
from drpipe.progress import track_progress
from drpipe.spec import compute_digest


def compute_keypoint_digest(crop_digest: str) -> str:
    return compute_digest(crop_digest, "keypoints", keypoints.VERSION)


def _compute_signatures(batch: CropBatch) -> dict[str, bytes]:
    return {key: keypoints.compute_signature(crop) for key, crop in batch.load().items()}


@dataclass(frozen=True)
class KeypointCache:
    """A signature is a row of bytes, padded with views that are all zeros."""

    crops: CropCache

    @property
    def store(self) -> Store:
        settings_digest = compute_keypoint_digest(self.crops.digest)
        return Store.from_digest(self.crops.workspace, "features", settings_digest)

    def fill(self, locations: Locations, compute: Compute) -> int:
        """Compute the missing or corrupt signatures, and return their count."""
        cached = self.load(locations)
        missing = {key: location for key, location in locations.items() if key not in cached}
        if missing:
            advance = track_progress("Keypoints", len(missing))
            signatures: dict[str, bytes] = {}
            for result in compute.map(_compute_signatures, list(self.crops.list_batches(missing))):
                signatures |= result
                advance(len(result))
            # One segment: writing one per batch would take longer than computing it.
            width = keypoints.MAX_VIEW_COUNT * keypoints.VIEW.itemsize
            rows = b"".join(signature.ljust(width, b"\0") for signature in signatures.values())
            self.store.write(list(signatures), np.frombuffer(rows, np.uint8).reshape(-1, width))
        return len(missing)

    def load(self, keys: Iterable[str]) -> dict[str, bytes]:
        """The signatures that are cached."""
        signatures: dict[str, bytes] = {}
        for segment, rows, values in self.store.read_rows(keys):
            views = values.reshape(len(values), -1, keypoints.VIEW.itemsize)
            is_filled = np.asarray(views.any(axis=2))
            signatures |= {segment.keys[row]: views[row][is_filled[row]].tobytes() for row in rows}
        return signatures
