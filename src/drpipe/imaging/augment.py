"""Seeded random augmentation of a crop, for training."""

from typing import Literal, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from drpipe.spec import Spec, optional_field


class Augmentation(Spec):
    """Each number is the largest change, drawn evenly in either direction."""

    rotate: float = Field(default=0, ge=0, le=360)  # degrees; 180 covers every angle
    flip: Literal["none", "horizontal", "both"] = "none"
    zoom: float = Field(default=0, ge=0, le=0.5)  # fraction of the size
    crop: float = Field(default=0, ge=0, le=0.5)  # shift, as a fraction of the side
    shear: float = Field(default=0, ge=0, le=0.5)  # horizontal shift per unit of height
    colour: float = Field(default=0, ge=0, le=0.5)  # brightness, gamma and colour balance
    # Pixels. Some images are first reduced to a resolution between this and their own.
    downscale: int | None = optional_field(None, ge=64)


DOWNSCALE_PROBABILITY = 0.25


def sample_resolution(size: int, settings: Augmentation, rng: np.random.Generator) -> int | None:
    """The resolution to which a crop is reduced before it is resized to `size`, if any."""
    if not settings.downscale or rng.random() >= DOWNSCALE_PROBABILITY:
        return None
    return round(settings.downscale * (size / settings.downscale) ** rng.random() ** 2)


class Transform(NamedTuple):
    """One image's random augmentation, which OpenCV or a GPU applies."""

    matrix: np.ndarray  # affine, 2 x 3, from input to output pixel coordinates
    colour_table: np.ndarray  # uint8, 256 x 3: each channel's output for each input level


def sample_transform(
    shape: tuple[int, ...], settings: Augmentation, rng: np.random.Generator
) -> Transform:
    # A fixed number of draws, so that changing one setting does not affect the others.
    rotation, zoom, shear, x, y, horizontal_flip, vertical_flip, gain, gamma, *balance = (
        rng.uniform(-1, 1, 12)
    )
    size = np.array(shape[1::-1])
    flips = [
        -1 if settings.flip != "none" and horizontal_flip < 0 else 1,
        -1 if settings.flip == "both" and vertical_flip < 0 else 1,
    ]
    linear = cv2.getRotationMatrix2D((0, 0), rotation * settings.rotate, 1 + zoom * settings.zoom)
    linear = linear[:, :2] @ [[1, shear * settings.shear], [0, 1]] @ np.diag(flips)
    centre = (size - 1) / 2
    shift = centre - linear @ centre + settings.crop * size * (x, y)
    gains = 1 + settings.colour * (gain + np.array(balance) / 3)
    levels = np.linspace(0, 1, 256)[:, None]
    # A plain gamma below 1 would lift the JPEG noise in the background; this toe is linear.
    curve = levels * np.maximum(levels, 0.1) ** (gamma * settings.colour / 2)
    colour_table = (255 * curve * gains).clip(0, 255).round().astype(np.uint8)
    return Transform(np.column_stack([linear, shift]), colour_table)


def augment_image(
    image: np.ndarray, settings: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """An augmented copy of a uint8 RGB image, of the same size. Black stays black."""
    matrix, colour_table = sample_transform(image.shape, settings, rng)
    image = cv2.warpAffine(image, matrix, image.shape[1::-1])
    return cv2.LUT(image, colour_table[None]) if settings.colour else image
