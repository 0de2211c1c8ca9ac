"""Detects the contrast filters that repacked data sets apply to fundus photographs."""

import cv2
import numpy as np

from drpipe.imaging.inspection import ContrastFilter
from drpipe.imaging.pixels import shrink_image
from drpipe.imaging.retina import Retina, get_max_channel

_MID_GREY = 128
_THUMBNAIL_SIDE = 96
_MAX_ASPECT_RATIO = 1.7  # of one retina
# Local contrast, in grey levels and in percent of red's mean. CLAHE about doubles both.
_MAX_UNFILTERED_CONTRAST, _CLAHE_CONTRAST, _HIGH_CONTRAST = 2.5, (4.0, 3.0), (6.5, 4.5)
_MIN_EQUALIZED_HIGHLIGHTS = 160, 225  # of the darkest and the middle channel; blue is rarely bright


def find_gaussian_retina(frame: np.ndarray) -> Retina | None:
    """The bounding box of the retina if the local mean was subtracted from `frame`, else None.

    The retina and the background are then both mid-grey, so no threshold outlines the rim.
    """
    step = max(1, min(frame.shape[:2]) // (2 * _THUMBNAIL_SIDE))
    thumbnail = shrink_image(frame[::step, ::step], _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    centre = thumbnail[24:-24, 24:-24]
    if (offset := np.abs(np.subtract(cv2.mean(centre)[:3], _MID_GREY)).max()) > 12:
        return None
    green = centre[..., 1].astype(np.float32)
    illumination = cv2.GaussianBlur(green, (0, 0), 6)
    if illumination.std() >= max(4, 0.6 * (green - illumination).std()):
        return None
    # Three mid-grey channels are weaker evidence if they are copies of one.
    if np.ptp(centre, axis=2).mean() < 0.5 and (offset > 5 or illumination.std() > 6):
        return None
    deviation = get_max_channel(cv2.absdiff(thumbnail, (_MID_GREY,) * 3 + (0,)))
    is_foreground = (deviation > 2) & (get_max_channel(thumbnail) > 16)
    left, top, width, height = cv2.boundingRect(is_foreground.view(np.uint8))
    if not width:
        return None
    corners = np.add([(0, 0), (width, 0), (width, height), (0, height)], (left, top))
    aspect_ratio = width * frame.shape[1] / (height * frame.shape[0])
    is_montage = max(aspect_ratio, 1 / aspect_ratio) > _MAX_ASPECT_RATIO
    return Retina(corners / _THUMBNAIL_SIDE, False, is_montage, is_gaussian_filtered=True)


def classify_filter(view: np.ndarray, inner_mask: np.ndarray) -> tuple[ContrastFilter, bool]:
    """The most probable histogram filter, and whether it is certain. CLAHE on a hazy retina
    resembles a clear retina without it."""
    contrast, highlights = measure_contrast(view, inner_mask)
    is_high = bool((contrast > _HIGH_CONTRAST).all())
    if (highlights >= _MIN_EQUALIZED_HIGHLIGHTS).all():
        return "equalized", is_high  # overexposure also brightens every channel
    if (contrast > _CLAHE_CONTRAST).all():
        return "clahe", is_high
    return "none", bool(contrast[0] < _MAX_UNFILTERED_CONTRAST)


def measure_contrast(view: np.ndarray, inner_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median deviation of red and green from their local mean, absolute and relative, and the
    two lowest of the channels' 98th percentiles."""
    mask = inner_mask[::2, ::2]
    small = cv2.resize(view, mask.shape, interpolation=cv2.INTER_AREA).astype(np.float32)
    weights, pixels = mask.astype(np.float32), small[mask]
    planes = cv2.merge([small[..., 0] * weights, small[..., 1] * weights, weights])
    blurred = cv2.GaussianBlur(planes, (0, 0), 2.5)[mask]
    deviation = np.median(np.abs(pixels[:, :2] - blurred[:, :2] / blurred[:, 2:]).mean(1))
    contrast = np.array([deviation, 100 * deviation / max(pixels[:, 0].mean(), 1)])
    return contrast, np.sort(np.quantile(pixels, 0.98, axis=0))[:2]


def reduce_contrast(view: np.ndarray) -> np.ndarray:
    """A filtered view in grey, at about the contrast of an unfiltered photograph."""
    grey = cv2.convertScaleAbs(cv2.cvtColor(view, cv2.COLOR_RGB2GRAY), alpha=0.3, beta=80)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
