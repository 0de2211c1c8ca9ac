"""Statistics of feature maps over the retina, and each region's contribution to them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from drpipe.networks.embedding import Statistic

TOP_COUNTS = {"top4": 4, "top32": 32}


class Stage(NamedTuple):
    maps: Tensor
    token: Tensor | None = None


def flatten_cells(maps: Tensor, retina: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the values as (images, cells, channels), and their mask as (images, cells, 1)."""
    values = maps.permute(0, 2, 3, 1).flatten(1, 2).float()
    if retina is None:
        return values, torch.ones_like(values[..., :1])
    coverage = adaptive_avg_pool2d(retina[:, None].float(), int(maps.shape[-1])).flatten(1)
    return values, (coverage >= 0.9 * coverage.amax(1, keepdim=True)).float()[..., None]


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):
        return mask.transpose(1, 2) @ values / mask.sum(1, keepdim=True)


def compute_statistics(values: Tensor, mask: Tensor, names: Sequence[Statistic]) -> list[Tensor]:
    mean = _compute_masked_mean(values, mask)
    # Masked-out cells are set to the mean, where they affect no statistic.
    offsets = (values - mean) * mask

    def average_top(count: int) -> Tensor:
        return mean + offsets.topk(min(count, values.shape[1]), 1).values.mean(1, keepdim=True)

    formulas: dict[str, Callable[[], Tensor]] = {
        "mean": lambda: mean,
        "max": lambda: mean + offsets.amax(1, keepdim=True),
        "min": lambda: mean + offsets.amin(1, keepdim=True),
        "std": lambda: (_compute_masked_mean(offsets.square(), mask) + 1e-10).sqrt(),
        **{name: partial(average_top, count) for name, count in TOP_COUNTS.items()},
    }
    return [formulas[name]()[:, 0] for name in names if name in formulas]


def pool_stages(
    stages: Sequence[Stage], retina: Tensor | None, names: Sequence[Statistic]
) -> Tensor:
    parts = []
    for maps, token in stages:
        parts += compute_statistics(*flatten_cells(maps, retina), names)
        if "token" in names and token is not None:
            parts.append(token.float())
    return torch.cat(parts, dim=1)


def _compute_cell_contribution(offsets: Tensor, mask: Tensor, name: Statistic) -> Tensor:
    """The statistic's gradient times `offsets`, in closed form: autograd cannot be traced."""
    cell_count = mask.sum(1, keepdim=True)
    if name == "mean":
        return offsets / cell_count
    if name == "std":
        deviation = compute_statistics(offsets, mask, ["std"])[0][:, None]
        return offsets.square() / (cell_count * deviation)
    signed = -offsets if name == "min" else offsets
    count = min(TOP_COUNTS.get(name, 1), int(offsets.shape[1]))
    highest = signed.topk(count, 1).values if count > 1 else signed.amax(1, keepdim=True)
    above, tied = (signed > highest[:, -1:]).float(), (signed == highest[:, -1:]).float()
    tie_share = (count - above.sum(1, keepdim=True)) / tied.sum(1, keepdim=True)
    weights = (above + tied * tie_share) * mask / count
    # A selected cell outside the mask stands for the mean.
    return offsets * (weights + (1 - weights.sum(1, keepdim=True)) / cell_count)


def compute_contributions(
    stages: Sequence[Stage], retina: Tensor | None, names: Sequence[Statistic], grid_size: int
) -> Tensor:
    """(1, features, rows, columns) for a batch of one image: the first-order decrease of each
    pooled feature if that region were replaced by the image's mean."""
    parts = []
    for maps, _ in stages:
        values, mask = flatten_cells(maps, retina)
        offsets = (values - _compute_masked_mean(values, mask)) * mask
        # One matrix product on each axis; adaptive pooling of every channel is far slower.
        side = int(maps.shape[-1])
        resampling = adaptive_avg_pool1d(torch.eye(side), grid_size).to(offsets) * side / grid_size
        for name in (name for name in names if name != "token"):
            cells = _compute_cell_contribution(offsets, mask, name).transpose(1, 2)
            parts.append(resampling.T @ cells.reshape(maps.shape) @ resampling)
        if "token" in names:  # the class token has no spatial position
            parts.append(torch.zeros(1, int(maps.shape[1]), grid_size, grid_size).to(offsets))
    return torch.cat(parts, dim=1)
