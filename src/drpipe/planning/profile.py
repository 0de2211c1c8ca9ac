"""What planning knows of the data before it is preprocessed."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from drpipe.compute import Compute
from drpipe.datasets.rows import get_locations
from drpipe.imaging.keypoints import compute_signature
from drpipe.imaging.preprocess import preprocess_image
from drpipe.networks.spec import FineTuned
from drpipe.recipes.loading import apply_plan
from drpipe.recipes.schema import CROP_SIZE, Recipe
from drpipe.sources.files import read_image

SAMPLE_COUNT = 24
MIN_PLANNED_SIZE, SIZE_STEP = 320, 32  # pixels; a network's stride needs some enlargement


@dataclass(frozen=True)
class Sample:
    crops: list[bytes]
    retina_sides: list[float]
    seconds_per_image: float  # to crop it and compute its keypoints


class DataProfile:
    def __init__(self, images: pd.DataFrame) -> None:
        """`images` is a hashed listing or its catalog, which give the same profile."""
        labelled = images[(images["grade"] >= 0) & (images["sha256"] != "")]
        self.locations = get_locations(labelled.sort_values("sha256"))

    @cached_property
    def sample(self) -> Sample:
        """The usable images among those with the lowest hashes."""
        crops, sides, seconds = [], [], []
        for location in list(self.locations.values())[:SAMPLE_COUNT]:
            with suppress(OSError):  # preprocessing reports it
                start_time = time.perf_counter()
                crop, inspection = preprocess_image(read_image(location), CROP_SIZE)
                if crop:
                    compute_signature(crop)
                    crops.append(crop)
                    sides.append(inspection.box[2])
                    seconds.append(time.perf_counter() - start_time)
        return Sample(crops, sides, float(np.median(seconds)) if seconds else 0.0)


def resolve_plans(recipe: Recipe, profile: DataProfile, compute: Compute) -> Recipe:
    """`recipe` with the first of its plans that suits, and no other choice left."""
    for plan in recipe.plans:
        if len(profile.locations) >= plan.min_images and (not plan.gpu or compute.has_gpu):
            return _limit_input_size(apply_plan(recipe, plan), profile.sample.retina_sides)
    return recipe.model_copy(update={"plans": ()})


def _limit_input_size(recipe: Recipe, retina_sides: list[float]) -> Recipe:
    """Enlarging the images costs time and adds no detail."""
    side = SIZE_STEP * math.ceil(max(retina_sides, default=recipe.largest_view) / SIZE_STEP)
    limited = {
        name: spec.model_copy(update={"size": min(spec.size, max(side, MIN_PLANNED_SIZE))})
        for name, spec in recipe.features.items()
        if isinstance(spec, FineTuned)
    }
    return recipe.model_copy(update={"features": recipe.features | limited})
