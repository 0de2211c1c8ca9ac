"""What the work list's page and the service show of one image: a thumbnail and heat maps."""

import base64
from contextlib import suppress

from drpipe.errors import InputError
from drpipe.grading.heat_maps import render_photograph
from drpipe.grading.predictor import BasePredictor, Reader
from drpipe.grading.tables import Row


def _encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def render_pictures(
    predictor: BasePredictor, image: Row, read: Reader, location: str, max_side: int
) -> dict[str, str | None]:
    """`thumbnail` and each model's `heat_map` as data URLs; None where `image` has none."""
    names = ["thumbnail", *(f"{prefix}heat_map" for prefix in predictor.members)]
    pictures: dict[str, str | None] = dict.fromkeys(names)
    with suppress(OSError, InputError):  # unreadable, perhaps only since it was graded
        original = read(location)
        pictures["thumbnail"] = _encode_data_url(render_photograph(original, max_side))
        for prefix, member in predictor.members.items():
            if image[f"{prefix}grade"] is not None:
                heat_map = member.render_heat_map(original, max_side)
                pictures[f"{prefix}heat_map"] = _encode_data_url(heat_map)
    return pictures
