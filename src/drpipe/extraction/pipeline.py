"""Feature extraction from crops, shared by training and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from drpipe.features.extractor import Descriptor, View
from drpipe.imaging.augment import Augmentation, augment_image, sample_resolution
from drpipe.imaging.enhance import enhance_image
from drpipe.imaging.preprocess import open_crop
from drpipe.imaging.retina import compute_retina_mask
from drpipe.networks.embedding import BackboneSpec
from drpipe.networks.runtime import NetworkRunner, get_runner
from drpipe.networks.weights import Weights
from drpipe.spec import compute_digest


def prepare_image(
    crop: bytes,
    view: View,
    augmentation: Augmentation | None = None,
    rng: np.random.Generator | None = None,
    resolution: int | None = None,
) -> np.ndarray:
    """Resizes and enhances `crop`. If `view.mask` is set, a fourth channel is the retina's mask."""
    if augmentation and rng:
        resolution = sample_resolution(view.size, augmentation, rng) or resolution
    image = open_crop(crop, view.size, resolution)
    if augmentation and rng:
        image = augment_image(image, augmentation, rng)
    enhanced = enhance_image(image, view.enhance)
    if not (isinstance(view, BackboneSpec) and view.mask):
        return enhanced
    masked = cv2.cvtColor(enhanced, cv2.COLOR_RGB2RGBA)  # far faster than `np.dstack`
    masked[..., 3] = compute_retina_mask(image)
    return masked


@dataclass(frozen=True)
class Extraction:
    """Everything that determines a crop's features; with `augmentation`, an augmented copy's."""

    spec: View
    weights: Weights | None = None
    precision: str = "float32"
    augmentation: Augmentation | None = None
    seed: tuple[int, ...] = ()
    resolution: int | None = None  # to which a larger crop is first reduced

    @property
    def uses_torch(self) -> bool:
        return self.weights is not None

    @property
    def digest(self) -> str:
        # The weights' content matters, and their file name does not.
        excluded = {"weights"} if isinstance(self.spec, BackboneSpec) else set()
        settings = self.spec.model_dump(mode="json", exclude=excluded)
        network = [self.weights.sha256, self.precision] if self.weights else []
        reduced = [self.resolution] if self.resolution else []
        return compute_digest(
            settings, self.spec.version, network, self.augmentation, self.seed, *reduced
        )

    def _get_runner(self, grid_size: int = 0) -> NetworkRunner:
        return get_runner(self.spec, self.weights, self.precision, grid_size)  # type: ignore[arg-type]

    def run(
        self, crops: Sequence[bytes], keys: Sequence[str] = (), thread_count: int = 1
    ) -> np.ndarray:
        """`keys`, the content hashes, seed the augmentation, so batching cannot change it."""

        def prepare_row(index: int) -> np.ndarray:
            rng = None
            if self.augmentation:
                rng = np.random.default_rng([int(keys[index][:16], 16), *self.seed])
            return prepare_image(crops[index], self.spec, self.augmentation, rng, self.resolution)

        if isinstance(self.spec, Descriptor):
            return self.spec.extract(map(prepare_row, range(len(crops))))
        return self._get_runner().extract(prepare_row, len(crops), thread_count)

    def extract_occluded(self, crop: bytes, grid_size: int) -> np.ndarray:
        """Row 0 has the crop's features; each further row, those with one grid region occluded."""
        image = prepare_image(crop, self.spec, resolution=self.resolution)
        if not isinstance(self.spec, Descriptor):
            return self._get_runner(grid_size).extract_occluded(image)
        edges, images = np.linspace(0, len(image), grid_size + 1).astype(int), [image]
        for row, column in np.ndindex(grid_size, grid_size):
            images.append(image.copy())
            region = images[-1][edges[row] : edges[row + 1], edges[column] : edges[column + 1]]
            region[:] = np.median(region, axis=(0, 1))
        return self.spec.extract(images)
