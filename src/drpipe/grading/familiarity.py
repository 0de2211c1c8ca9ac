"""Out-of-distribution detection, by the distance to a sample of the training features."""

from collections.abc import Mapping

import numpy as np
import scipy

from drpipe.classifiers.kernels import compute_inner_products, compute_squared_norms
from drpipe.classifiers.projection import Arrays, apply_projection, fit_projection

REFERENCE_COUNT, PROBE_COUNT = 256, 2000
EXPECTED_FRACTION = 0.05  # of training images that count as unfamiliar, by construction
WARNING_FRACTION = 0.3


def _compute_distances(z: np.ndarray, references: np.ndarray) -> np.ndarray:
    return (
        compute_squared_norms(z)[:, None]
        + compute_squared_norms(references)
        - 2 * compute_inner_products(z, references)
    )


def sample_probe_rows(row_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(row_count)[:PROBE_COUNT]


def fit_familiarity(
    probes: Mapping[str, np.ndarray], groups: np.ndarray, seed: int
) -> dict[str, Arrays]:
    """For each feature block, keeps some training rows and the usual distance from another
    patient's image to the nearest one. EXPECTED_FRACTION of the rows exceed some limit."""
    fitted, nearest = {}, []
    for name, block in probes.items():
        projection = fit_projection([block], None, seed)
        z = apply_projection(projection, [block])
        distances = _compute_distances(z, z[:REFERENCE_COUNT])
        distances[groups[:, None] == groups[:REFERENCE_COUNT]] = np.inf
        fitted[name] = projection | {"references": z[:REFERENCE_COUNT]}
        nearest.append(distances.min(1))
    ordered = np.sort(nearest)
    ranks = [np.searchsorted(*pair) for pair in zip(ordered, nearest, strict=True)]
    limit_rank = np.quantile(np.max(ranks, axis=0), 1 - EXPECTED_FRACTION, method="higher")
    return {
        name: arrays | {"limit": distances[[limit_rank]]}
        for (name, arrays), distances in zip(fitted.items(), ordered, strict=True)
    }


def find_unfamiliar(
    familiarity: Mapping[str, Arrays], blocks: Mapping[str, np.ndarray]
) -> np.ndarray:
    is_beyond_limit = [
        _compute_distances(apply_projection(arrays, [blocks[name]]), arrays["references"]).min(1)
        > arrays["limit"]
        for name, arrays in familiarity.items()
    ]
    return np.any(is_beyond_limit, axis=0)


def get_batch_warning(unfamiliar_count: int, image_count: int) -> str | None:
    """None unless the unfamiliar fraction is both large and statistically significant."""
    is_rare = unfamiliar_count <= WARNING_FRACTION * image_count
    if is_rare or scipy.special.bdtrc(unfamiliar_count - 1, image_count, EXPECTED_FRACTION) > 0.001:
        return None
    return (
        f"{unfamiliar_count} of {image_count} images look unlike the training data "
        f"({EXPECTED_FRACTION:.0%} is usual). "
        "Check the model on labelled images from this camera with `drpipe evaluate`."
    )
