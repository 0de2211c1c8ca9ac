"""Heat maps: overlays of the regions that raise a photograph's score."""

from collections.abc import Iterable

import cv2
import numpy as np
import simplejpeg

from drpipe.extraction.pipeline import Extraction
from drpipe.imaging.decode import open_photograph
from drpipe.imaging.inspection import Inspection

RENDER_SIZE = 1024
# In grades. A lower bound on the heat drawn at full opacity, so that a healthy eye has no overlay.
MIN_SATURATION_HEAT = 0.03


def choose_grid_size(extractions: Iterable[Extraction]) -> int:
    """Coarser for handcrafted descriptors, which must be computed again for every region."""
    return 32 if all(extraction.uses_torch for extraction in extractions) else 8


def render_photograph(original: bytes, max_side: int = RENDER_SIZE) -> bytes:
    return _encode_jpeg(open_photograph(original, max_side))


def _encode_jpeg(image: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality=88)


def warp_to_photograph(
    heat: np.ndarray, inspection: Inspection, shape: tuple[int, ...]
) -> np.ndarray:
    """Maps `heat` from the crop's grid to the pixels of a photograph of `shape`."""
    left, top, side = np.array(inspection.box) * shape[1] / inspection.width
    cell_size = side / len(heat)
    offset = np.array([left, top]) + cell_size / 2 - 0.5
    to_photograph = np.column_stack([cell_size * np.eye(2), offset])
    size = shape[1], shape[0]
    return cv2.warpAffine(heat.astype(np.float32), to_photograph, size, flags=cv2.INTER_CUBIC)


def render_overlay(
    original: bytes, inspection: Inspection, heat: np.ndarray, max_side: int = RENDER_SIZE
) -> bytes:
    image = open_photograph(original, max_side)
    smoothed = cv2.GaussianBlur(heat.astype(np.float32), (0, 0), len(heat) / 64)
    warped = warp_to_photograph(smoothed, inspection, image.shape)
    level = (warped / max(smoothed.max(), MIN_SATURATION_HEAT)).clip(0, 1)
    # Blue to green: the colours that a fundus lacks.
    colours = cv2.applyColorMap((255 * level).astype(np.uint8), cv2.COLORMAP_WINTER)[..., ::-1]
    opacity = (0.7 * np.sqrt(((level - 0.15) / 0.85).clip(0)))[..., None]
    return _encode_jpeg((image + opacity * (colours.astype(np.float32) - image)).astype(np.uint8))
