"""Converts a file's bytes to the crop that both training and prediction use."""

import math
from typing import Any

import cv2
import numpy as np
import simplejpeg

from drpipe.imaging import quality, widefield
from drpipe.imaging.contrast_filters import find_gaussian_retina
from drpipe.imaging.decode import UnreadableImageError, decode_image
from drpipe.imaging.fingerprint import compute_fingerprint
from drpipe.imaging.inspection import Inspection
from drpipe.imaging.pixels import Photograph, shrink_image
from drpipe.imaging.retina import Retina, crop_retina, describe_outline, find_retina

VERSION = 2  # in every crop and feature key: increment when ordinary crops change
# In every cached note: increment when inspections change, or only the crops that `cache.migration`
# compares.
INSPECTION_VERSION = 2

_MIN_RETINA_SIZE = 48  # pixels
_TYPICAL_FILL_RATIO = 0.85  # most retinas span at least this fraction of the frame's short side


def preprocess_image(data: bytes, size: int = 512) -> tuple[bytes, Inspection]:
    """A square JPEG of the retina on black, at most `size` wide, and its inspection.

    Invalid `data` does not raise: the crop is empty and `Inspection.reason` is set.
    """
    try:
        photograph, retina = _decode_and_find_retina(data, size)
    except UnreadableImageError as error:
        return b"", Inspection(status="unreadable", reason=str(error))
    width, height = photograph.width, photograph.height
    metadata: dict[str, Any] = {"width": width, "height": height}
    metadata |= {"patient": photograph.patient, "eye": photograph.eye, "dicom": photograph.dicom}
    if photograph.is_widefield:
        return b"", Inspection(status="ungradable", reason=widefield.REASON, **metadata)
    if retina is None:
        return b"", Inspection(status="ungradable", reason="blank", **metadata)
    left, top, retina_width, retina_height = retina.get_bounds(width, height)
    if min(retina_width, retina_height) < _MIN_RETINA_SIZE:
        return b"", Inspection(status="ungradable", reason="too small", **metadata)

    crop, mask = crop_retina(photograph.pixels, retina, size)
    view, view_mask = (shrink_image(image, quality.SIDE, quality.SIDE) for image in (crop, mask))
    assessment = quality.assess_quality(view, view_mask, retina)
    side = max(retina_width, retina_height)
    inspection = Inspection(
        status="ungradable" if assessment.reason else "ok",
        box=(left - (side - retina_width) / 2, top - (side - retina_height) / 2, side),
        outline=describe_outline(retina, width, height),
        fingerprint="" if assessment.reason else compute_fingerprint(view, view_mask),
        **vars(assessment),
        **metadata,
    )
    if assessment.reason:
        return b"", inspection
    return simplejpeg.encode_jpeg(crop, quality=95, colorsubsampling="444"), inspection


def open_crop(crop: bytes, size: int, resolution: int | None = None) -> np.ndarray:
    """A crop from `preprocess_image` as uint8 RGB, `size` pixels square, with no more detail than
    `resolution` pixels hold."""
    image = simplejpeg.decode_jpeg(crop)
    if resolution and resolution < min(len(image), size):
        image = shrink_image(image, resolution, resolution)
    if len(image) == size:
        return image
    interpolation = cv2.INTER_AREA if len(image) > size else cv2.INTER_CUBIC
    return cv2.resize(image, (size, size), interpolation=interpolation)


def _decode_and_find_retina(data: bytes, size: int) -> tuple[Photograph, Retina | None]:
    """Decode at the smallest scale that leaves the retina `size` pixels across."""
    photograph = decode_image(data, math.ceil(size / _TYPICAL_FILL_RATIO))
    retina = find_gaussian_retina(photograph.pixels) or find_retina(photograph.pixels)
    if retina and photograph.reduction > 1:
        side = max(retina.get_bounds(*photograph.pixels.shape[1::-1])[2:])
        if side < size:
            photograph = decode_image(
                data, math.ceil(min(photograph.pixels.shape[:2]) * size / side)
            )
    return photograph, retina
