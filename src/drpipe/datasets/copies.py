"""Which images show the same retina."""

import numpy as np
import pandas as pd

from drpipe.compute import Compute
from drpipe.datasets.components import group_by_shared_keys, label_components
from drpipe.imaging.fingerprint import find_copies
from drpipe.imaging.keypoint_matching import group_signatures


def group_resaved(images: pd.DataFrame) -> np.ndarray:
    """A number for each row, shared by identical, re-encoded and resized files."""
    pairs = np.array(find_copies(images["fingerprint"].tolist()), dtype=np.int64)
    return group_by_shared_keys(images["sha256"], pd.Series(label_components(len(images), pairs)))


def group_augmented(
    images: pd.DataFrame, resaved_groups: np.ndarray, compute: Compute | None = None
) -> np.ndarray:
    """`resaved_groups`, merged across mirrored, rotated, zoomed and re-photographed copies."""
    keypoint_groups = group_signatures(images["keypoints"].tolist(), compute)
    return group_by_shared_keys(pd.Series(resaved_groups), pd.Series(keypoint_groups))
