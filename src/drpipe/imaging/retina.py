"""Locates and crops the retina in a frame."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from drpipe.imaging import montage
from drpipe.imaging.pixels import shrink_image

_THUMBNAIL_SIZE = 200  # the long side, in pixels
_THRESHOLD_OFFSETS = (4, 9, 18, 32)  # grey levels above the background
_MAX_BLACK_LEVEL = 40  # a background up to this level counts as black
_OPENING_KERNEL = np.ones((5, 5), np.uint8)  # anything thinner is text, a rule or noise
_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


@dataclass(frozen=True)
class Retina:
    rim: np.ndarray  # a convex polygon: x and y as fractions of the frame's width and height
    is_rimmed: bool  # whether the rim is the arc of a camera's field stop
    is_montage: bool = False  # whether the frame shows more than one field
    is_gaussian_filtered: bool = False  # `rim` is then the bounding box

    def get_bounds(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Left, top, width and height in a frame of this size."""
        left, top = (self.rim.min(axis=0) * (width, height)).round().astype(int).tolist()
        right, bottom = (self.rim.max(axis=0) * (width, height)).round().astype(int).tolist()
        return left, top, right - left, bottom - top


def find_retina(frame: np.ndarray) -> Retina | None:
    """The largest lit area, as a clipped ellipse where it is one. None in a blank frame."""
    scale = min(1, _THUMBNAIL_SIZE / max(frame.shape[:2]))
    size = np.maximum(1, np.round(np.multiply(frame.shape[1::-1], scale))).astype(int)
    thumbnail = cv2.resize(frame, size.tolist())
    intensity, background_level, has_solid_background = _separate_background(thumbnail)
    # The lowest threshold that shows a rim keeps the most of a dim retina; higher ones exclude
    # glow and noise around it.
    retina, masks = None, []
    for offset in _THRESHOLD_OFFSETS:
        mask = _remove_noise(intensity > background_level + offset)
        contour = _find_largest_contour(mask)
        if contour is None or cv2.contourArea(contour) < 0.01 * intensity.size:
            break
        masks.append(mask)
        # A bright background bleeds into the edge, so the rim is inset.
        rim = _fit_rim(contour, inset=1.0 if has_solid_background else 0.0)
        if rim is not None:
            retina = Retina(rim / size, is_rimmed=True)
            if cv2.countNonZero(masks[0]) < 1.1 * cv2.contourArea(rim.astype(np.float32)):
                return retina  # too little is lit outside the rim for a second field
            break
        if retina is None:
            corners = contour[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]
            hull = cv2.convexHull(corners.reshape(-1, 2).astype(np.int32))[:, 0]
            retina = Retina(hull / size, is_rimmed=False)
    if retina is None:
        return None
    # A threshold that leaves little of the lit area outlines highlights, not fields.
    masks = [mask for mask in masks if cv2.countNonZero(mask) > cv2.countNonZero(masks[0]) / 4]
    is_montage = any(montage.has_separate_fields(thumbnail, mask) for mask in masks)
    is_montage = is_montage or (not retina.is_rimmed and montage.has_seam(thumbnail, masks[0]))
    return replace(retina, is_montage=is_montage)


def crop_retina(frame: np.ndarray, retina: Retina, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The retina centred on a black square of at most `size`, and its uint8 mask."""
    left, top, width, height = retina.get_bounds(*frame.shape[1::-1])
    side = min(size, max(width, height))
    retina_width, retina_height = (
        max(1, round(n * side / max(width, height))) for n in (width, height)
    )
    x, y = (side - retina_width) // 2, (side - retina_height) // 2
    resized = shrink_image(
        frame[top : top + height, left : left + width], retina_width, retina_height
    )
    square = cv2.copyMakeBorder(
        resized, y, side - retina_height - y, x, side - retina_width - x, cv2.BORDER_CONSTANT
    )
    rim = (retina.rim - retina.rim.min(axis=0)) / np.ptp(retina.rim, axis=0)
    rim = rim * (retina_width - 1, retina_height - 1) + (x, y)
    mask = np.zeros((side, side), np.uint8)
    cv2.fillConvexPoly(mask, (rim * 16).round().astype(np.int32), 255, shift=4)
    return cv2.copyTo(square, mask), mask


def describe_outline(retina: Retina, width: int, height: int) -> tuple[float, ...]:
    """Frame aspect ratio, 4 margins, area over frame and bounding box, retina aspect ratio."""
    low, high = retina.rim.min(axis=0), retina.rim.max(axis=0)
    area = cv2.contourArea(retina.rim.astype(np.float32))
    retina_width, retina_height = high - low
    features = (width / height, *low, *(1 - high), area, area / (retina_width * retina_height))
    return tuple(
        round(float(n), 4) for n in (*features, retina_width * width / (retina_height * height))
    )


def compute_retina_mask(crop: np.ndarray) -> np.ndarray:
    """The boolean mask of the retina in a decoded crop, including dark lesions and shadows."""
    return find_lit_hull(cv2.medianBlur(get_max_channel(crop), 3) > 8)


def find_lit_hull(foreground: np.ndarray) -> np.ndarray:
    """The convex hull of the largest region of a boolean mask."""
    contour = _find_largest_contour(_remove_noise(foreground))
    mask = np.zeros(foreground.shape, np.uint8)
    if contour is not None:
        cv2.fillConvexPoly(mask, cv2.convexHull(contour), 1)
    return mask.view(bool)


def get_max_channel(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return cv2.max(cv2.max(red, green), blue)


def _separate_background(thumbnail: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """The contrast to the background, the background level, and whether it is a solid colour."""
    intensity = get_max_channel(thumbnail)
    corner_slices = (slice(0, 3), slice(-3, None))
    corners = np.stack(
        [thumbnail[y, x].reshape(-1, 3) for y in corner_slices for x in corner_slices]
    )
    background_level = int(np.sort(corners.max(axis=2).mean(axis=1))[1])  # two corners may be lit
    if background_level <= _MAX_BLACK_LEVEL:
        grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        for lines, output in (
            (grey, intensity),
            (grey.T, intensity.T),
        ):  # a bar may touch the retina
            bars = (np.ptp(lines, axis=1) <= 2) & (lines[:, 0] > _MAX_BLACK_LEVEL)
            output[np.convolve(bars, np.ones(3))[1:-1] > 0] = 0
        return cv2.medianBlur(intensity, 3), background_level, False
    colour = np.median(corners, axis=(0, 1))
    has_solid_background = (
        np.abs(corners - colour).mean(axis=(1, 2)) < 2
    ).sum() >= 3  # one may hold text
    if has_solid_background:
        intensity = cv2.min(
            intensity, get_max_channel(cv2.absdiff(thumbnail, (*colour.tolist(), 0)))
        )
    return cv2.medianBlur(intensity, 3), 4 * int(has_solid_background), bool(has_solid_background)


def _remove_noise(foreground: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, _OPENING_KERNEL)


def _find_largest_contour(mask: np.ndarray) -> np.ndarray | None:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return max(contours, key=cv2.contourArea)[:, 0] if contours else None


def _fit_rim(contour: np.ndarray, inset: float) -> np.ndarray | None:
    """The ellipse that most of the curved edge lies on, clipped as the lit area is."""
    low, high = contour.min(axis=0), contour.max(axis=0)
    arcs = contour[((contour > low + 1) & (contour < high - 1)).all(axis=1)].astype(np.float32)
    if len(arcs) < max(20, 0.06 * len(contour)):
        return None
    inliers = arcs
    for tolerance in (3.0, 1.5, 1.2):  # each iteration drops outliers, such as a notch or a shadow
        if len(inliers) < 0.4 * len(arcs):
            return None
        centre, diameters, degrees = cv2.fitEllipse(inliers)
        radii = np.divide(diameters, 2)
        if not 0 < radii.max() < min(2.2 * radii.min(), (high - low).max()):
            return None
        axes = cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
        x, y = ((arcs - centre) @ axes.T / radii).T
        inliers = arcs[np.abs(np.hypot(x, y) - 1) * radii.mean() < tolerance]
    if len(inliers) < 0.8 * len(arcs):
        return None
    rim = (_UNIT_CIRCLE * (radii + 0.3 - inset)) @ axes + centre + 0.5
    (left, top), (right, bottom) = low + inset, high + 1 - inset
    box = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)
    area, clipped = cv2.intersectConvexConvex(rim.astype(np.float32), box)
    if area < 0.9 * cv2.contourArea(contour):
        return None
    return clipped[:, 0].clip(low, high + 1)
