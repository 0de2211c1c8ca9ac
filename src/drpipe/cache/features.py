"""Feature vectors, cached by the photograph's content and the extraction's digest."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drpipe.cache.crops import CropBatch, CropCache, Locations
from drpipe.cache.store import Store
from drpipe.compute import Compute
from drpipe.errors import DrpipeError
from drpipe.extraction.pipeline import Extraction
from drpipe.progress import track_progress
from drpipe.spec import compute_digest


@dataclass(frozen=True)
class FeatureCache:
    crops: CropCache
    name: str
    extraction: Extraction

    @property
    def digest(self) -> str:
        return compute_digest(self.crops.digest, self.extraction.digest)

    @property
    def store(self) -> Store:
        return Store.from_digest(self.crops.workspace, "features", self.digest)

    def _compute_batch(self, batch: CropBatch) -> int:
        crops = batch.load()
        self.store.write(list(crops), self.extraction.run(list(crops.values()), list(crops)))
        return len(crops)

    def fill(self, locations: Locations, compute: Compute) -> list[str]:
        """Compute the missing and corrupt features, and return their keys."""
        deque(self.store.read_rows(locations), maxlen=0)  # drops the corrupt segments
        missing = self.store.find_missing(locations)
        if missing:
            advance = track_progress(f"Features: {self.name}", len(missing))
            batches = list(self.crops.list_batches({key: locations[key] for key in missing}))
            for count in compute.map(self._compute_batch, batches, gpu=self.extraction.uses_torch):
                advance(count)
        return missing

    def load(self, keys: Sequence[str]) -> np.ndarray:
        """One row for each key."""
        indices_by_key: dict[str, list[int]] = {}
        for index, key in enumerate(keys):
            indices_by_key.setdefault(key, []).append(index)
        matrix = np.empty((len(keys), 0), np.float32)
        for segment, rows, values in self.store.read_rows(keys):
            if not matrix.size:
                matrix = np.empty((len(keys), values.shape[1]), np.float32)
            for row in rows:
                matrix[indices_by_key.pop(segment.keys[row])] = values[row]
        if indices_by_key:
            raise DrpipeError("Cached features were removed during the run. Run the command again.")
        return matrix
