"""Settings of a pretrained backbone whose feature maps are pooled into one vector."""

from typing import Literal

from pydantic import Field

from drpipe.features.extractor import View
from drpipe.spec import optional_field

MapStatistic = Literal["mean", "max", "min", "std", "top4", "top32"]  # top4: mean of the 4 highest
Statistic = Literal[MapStatistic, "token"]  # a transformer's class token
FLIP_AXES = ((), (2,), (1,), (1, 2))  # axes of (images, height, width, ...) that each view flips


class BackboneSpec(View):
    backbone: str = Field(pattern=r"^[\w.-]+$")
    weights: str | None = None  # a safetensors file, in place of the download
    # Indices of timm's feature stages, or names of layers. Empty means the final feature map.
    stages: tuple[int | str, ...] = (-3, -2, -1)
    pooling: tuple[Statistic, ...] = Field(("mean", "max", "min", "std"), min_length=1)
    mask: bool = True  # pool over the retina only
    skip_corners: bool = optional_field(False)  # a transformer reads only the inscribed circle
    views: Literal[1, 2, 4] = 1  # mirror images to average over


class Embedding(BackboneSpec):
    kind: Literal["embedding"] = "embedding"
