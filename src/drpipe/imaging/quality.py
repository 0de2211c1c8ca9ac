"""Decide whether a crop can be graded, and flag one that is poor.

A retina is smooth, of one hue, and crossed by a few thin dark lines that run in all directions.
The measurements test these properties. They are intensity ratios, and so nearly invariant to
exposure and colour casts. The thresholds are permissive: dim and hazy eyes are often referable.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from drpipe.imaging import contrast_filters, montage, widefield
from drpipe.imaging.inspection import ContrastFilter
from drpipe.imaging.retina import Retina, find_lit_hull, get_max_channel

SIDE = 128  # a fixed size makes the measurements comparable between cameras

_NON_FUNDUS = "not a fundus photograph"
_LOG_OFFSET = 16  # added before the logarithm, to suppress noise in shadows
_MARGIN_KERNEL = np.ones((15, 15), np.uint8)  # excludes the rim's edge from every filter
_CENTRAL_DISC = cv2.circle(np.zeros((SIDE, SIDE), np.uint8), (SIDE // 2,) * 2, 50, 1, -1) > 0


@dataclass(frozen=True)
class Quality:
    reason: str  # empty if the crop can be graded
    flags: tuple[str, ...] = ()
    brightness: float = 0  # 0 to 1
    contrast: float = 0  # of the strongest features, such as the optic disc, in percent
    sharpness: float = 0  # finest detail over coarse detail; about 1 in a sharp photograph
    contrast_filter: ContrastFilter = "none"
    is_filter_certain: bool = False


@dataclass(frozen=True)
class _Measurements:
    """Contrasts are in percent of the local brightness."""

    level: float  # the median of the brightest channel, 0 to 255
    peak: float  # the 99.5th percentile of that channel
    shadow: float  # the lower quartile of grey, 0 to 255
    saturated_fraction: float  # the fraction where green, which shows lesions best, is saturated
    texture: float  # typical contrast at the width of a vessel
    vessels: float  # the strongest contrast at that width
    contrast: float  # the strongest contrast at the width of a lesion
    sparsity: float  # that, over the typical contrast at the same width
    sharpness: float
    edges: float  # steps between regions, once thin lines are removed
    hue_spread: float
    hue_detail: float
    dark_line_fraction: float  # the fraction of line-like detail that is dark on light
    axis_alignment: float  # 1 if all edges are horizontal or vertical, 0 if they are isotropic


def assess_quality(view: np.ndarray, mask: np.ndarray, retina: Retina) -> Quality:
    """Assess the crop of `retina` and its mask, both SIDE pixels square."""
    if widefield.has_two_laser_colours(view, mask, retina.is_rimmed):
        return Quality(widefield.REASON)
    inner_mask = _compute_inner_mask(view, mask)
    if inner_mask.mean() < 0.1:
        return Quality(montage.REASON if retina.is_montage else _NON_FUNDUS)
    contrast_filter: ContrastFilter = "gaussian"
    if is_certain := retina.is_gaussian_filtered:
        inner_mask &= _CENTRAL_DISC  # the filter draws a halo along the rim
    else:
        contrast_filter, is_certain = contrast_filters.classify_filter(view, inner_mask)
    measurements = _compute_measurements(view, inner_mask)
    reason = _get_refusal_reason(measurements, retina.is_rimmed)
    is_greyscale = np.ptp(cv2.mean(view, mask)[:3]) < 1 and measurements.hue_spread < 1
    if is_greyscale and contrast_filter == "equalized":
        is_certain = False  # one bright channel is weak evidence
    if reason == _NON_FUNDUS and contrast_filter != "none":
        # The image is either filtered or no retina, so it never counts as an unfiltered one.
        is_certain = True
        if _is_filtered_retina(
            view, inner_mask, retina.is_rimmed, contrast_filter, measurements.hue_spread
        ):
            reason = ""
    if retina.is_montage and reason != "near-black":  # whose lit area has an arbitrary shape
        reason = montage.REASON
    elif (
        not reason
        and contrast_filter in ("none", "clahe")  # the others brighten a frame's corners
        and widefield.has_scanner_layout(view, mask, retina.is_rimmed)
    ):
        reason = widefield.REASON
    flags = {
        "dim": measurements.level < 60,
        "hazy": measurements.contrast < 2.7 or measurements.vessels < 1.8,
        "blurred": measurements.sharpness < 0.6,
        "greyscale": is_greyscale,
    }
    return Quality(
        reason,
        tuple(name for name, is_set in flags.items() if is_set),
        round(measurements.level / 255, 4),
        round(measurements.contrast, 4),
        round(measurements.sharpness, 4),
        contrast_filter,
        is_certain,
    )


def _is_filtered_retina(
    view: np.ndarray,
    inner_mask: np.ndarray,
    is_rimmed: bool,
    contrast_filter: ContrastFilter,
    hue_spread: float,
) -> bool:
    """A filter changes hue and contrast, but keeps the sparse, dark, isotropic lines."""
    measurements = _compute_measurements(contrast_filters.reduce_contrast(view), inner_mask)
    dark_fraction, edges = measurements.dark_line_fraction, measurements.edges
    # Filters other than CLAHE also hide the rim, and amplify bright lesions and noise.
    if contrast_filter == "gaussian" or (contrast_filter == "equalized" and edges < 10):
        is_rimmed, is_plausible = (
            True,
            dark_fraction > (0.34 if measurements.sparsity > 6 else 0.42),
        )
    else:
        is_plausible = dark_fraction > 0.48 and edges < 16 and hue_spread < 32
    has_detail = measurements.texture > 0.1
    return is_plausible and has_detail and not _get_refusal_reason(measurements, is_rimmed)


def _compute_inner_mask(view: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The retina without its edge, which some cameras blur."""
    intensity = get_max_channel(view)
    foreground = find_lit_hull(intensity > 0.35 * cv2.mean(intensity, mask)[0])
    return cv2.erode(mask * foreground, _MARGIN_KERNEL, borderValue=0) == 255


def _get_refusal_reason(measurements: _Measurements, is_rimmed: bool) -> str:
    if measurements.peak < 30 or (
        measurements.peak < 56 and measurements.level < 30 and measurements.vessels < 2
    ):
        return "near-black"
    is_pale = measurements.shadow > 190 and measurements.vessels < (
        3 if measurements.shadow > 225 else 0.8
    )
    is_overexposed = (
        measurements.saturated_fraction > 0.5
        and measurements.level > 250
        and measurements.axis_alignment < 0.35
    )  # not text
    if is_pale or is_overexposed:
        return "washed out"
    if measurements.contrast < 0.6:
        return "blank"
    is_non_fundus = (
        measurements.sharpness > 3.3  # noise
        or not 3.3 < measurements.sparsity < 42  # a pattern, or an object on a plain background
        or measurements.edges > 42
        or measurements.axis_alignment > 0.35
        or measurements.hue_spread > 32
        or measurements.hue_detail > 19.5
        or (measurements.texture > 1.3 and measurements.dark_line_fraction < 0.33)
        # An enhanced retina has as much texture as fur or tissue, but its lines are dark.
        or measurements.texture > (3.5 if measurements.dark_line_fraction > 0.53 else 2.1)
    )
    # Without a rim, the content alone has to show that this is a retina.
    is_atypical = (
        measurements.sparsity > 22
        or measurements.edges > 24
        or measurements.vessels > 15
        or measurements.axis_alignment > 0.25
        or measurements.sharpness > 2.2
        or measurements.dark_line_fraction < (0.52 if measurements.texture > 1.3 else 0.47)
    )
    return _NON_FUNDUS if is_non_fundus or (is_atypical and not is_rimmed) else ""


def _compute_measurements(view: np.ndarray, inner_mask: np.ndarray) -> _Measurements:
    sample_indices = np.flatnonzero(inner_mask)[::3]  # subsampled for speed

    def sample_pixels(image: np.ndarray) -> np.ndarray:
        return image.ravel()[sample_indices]

    def compute_quantiles(image: np.ndarray, *fractions: float) -> list[float]:
        sorted_values = np.sort(np.abs(sample_pixels(image), dtype=np.float32))
        return [float(sorted_values[int(fraction * len(sorted_values))]) for fraction in fractions]

    level, peak = compute_quantiles(get_max_channel(view), 0.5, 0.995)
    grey = cv2.cvtColor(view.astype(np.float32), cv2.COLOR_RGB2GRAY)
    intensity = _to_log_intensity(grey)
    fine, medium, coarse = (_blur_image(intensity, sigma) for sigma in (0.7, 1.4, 2.8))
    texture, vessels = compute_quantiles(fine - medium, 0.5, 0.98)
    typical, contrast = compute_quantiles(medium - coarse, 0.5, 0.99)
    regions = _to_log_intensity(cv2.medianBlur(cv2.convertScaleAbs(grey), 5))
    # Cameras and JPEG keep colour at half the resolution, so it is measured at that.
    hues = _to_log_intensity(cv2.resize(view, (SIDE // 2, SIDE // 2)))
    hues = _blur_image(hues[..., ::2] - hues[..., 1:2], 0.7)
    speckle = np.abs(hues - _blur_image(hues, 1.5))
    half_size_mask = inner_mask[::2, ::2]
    gradient = sample_pixels(cv2.Sobel(fine, -1, 1, 0)) + 1j * sample_pixels(
        cv2.Sobel(fine, -1, 0, 1)
    )
    magnitude = np.abs(gradient) + 1e-3
    return _Measurements(
        level=level,
        peak=peak,
        shadow=compute_quantiles(grey, 0.25)[0],
        saturated_fraction=float((sample_pixels(view[..., 1]) > 245).mean()),
        texture=texture,
        vessels=vessels,
        contrast=contrast,
        sparsity=contrast / (typical + 1e-3),
        sharpness=float(
            sample_pixels(intensity - fine).std() / (sample_pixels(medium - coarse).std() + 1e-3)
        ),
        edges=compute_quantiles(cv2.morphologyEx(regions, cv2.MORPH_GRADIENT, None), 0.9)[0],
        hue_spread=float(hues[..., 0][half_size_mask].std()),
        hue_detail=float(
            np.sort((speckle[..., 0] + speckle[..., 1])[half_size_mask])[
                -half_size_mask.sum() // 10
            ]
        ),
        dark_line_fraction=_compute_dark_line_fraction(fine, sample_indices),
        axis_alignment=float(
            abs((magnitude * (gradient / magnitude) ** 4).sum()) / magnitude.sum()
        ),
    )


def _compute_dark_line_fraction(intensity: np.ndarray, sample_indices: np.ndarray) -> float:
    """The fraction of ridge energy, from the Hessian, that belongs to dark lines."""
    xx, yy, xy = (cv2.Sobel(intensity, -1, *order) for order in ((2, 0), (0, 2), (1, 1)))
    curvature = (xx + yy).ravel()[sample_indices]
    anisotropy = cv2.magnitude(_blur_image(xx - yy, 1.5), _blur_image(2 * xy, 1.5)).ravel()[
        sample_indices
    ]
    strength = np.minimum(anisotropy, np.abs(curvature))
    energy = np.minimum(strength, np.sort(strength)[-len(sample_indices) // 50]) ** 2
    return float(energy[curvature > 0].sum() / (energy.sum() + 1e-6))


def _to_log_intensity(image: np.ndarray) -> np.ndarray:
    return 100 * np.log(image.astype(np.float32) + _LOG_OFFSET)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
