"""Lesion detectors: directions in a frozen backbone's feature map, learned from grades alone.

A few microaneurysms determine a grade, but barely change any channel's mean or maximum. Only a
detector's strongest cells enter the loss, so it learns the direction that distinguishes them.

An ensemble of small detector sets shares one backbone pass. Each member excludes one fold of the
patients, so a training image has an out-of-fold output, and a new image the mean of all members.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from drpipe.networks import pooling
from drpipe.networks.encoder import Encoder, get_retina_mask
from drpipe.networks.spec import Detectors

INITIAL_NORM = 0.17  # of a detector's direction
READOUT_DROPOUT = 0.2
READOUT_GAIN = 120.0  # divided by the input count; the readout must learn faster than the detectors


class DetectorBank(nn.Module):
    """Every detector's response in every cell. Channels come last."""

    mean: Tensor
    scale: Tensor

    def __init__(self, spec: Detectors, channels: int) -> None:
        super().__init__()
        self.dropout, shape = spec.dropout, (spec.teams * spec.folds, spec.width, channels)
        self.directions = nn.Parameter(torch.randn(shape) * INITIAL_NORM / math.sqrt(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))

    def fit_standardization(self, cells: Tensor) -> None:
        self.mean.copy_(cells.mean(0))
        self.scale.copy_(1 / cells.std(0).nan_to_num().clamp(min=1e-3))

    def forward(self, cells: Tensor) -> Tensor:
        channel_mask = dropout(torch.ones_like(self.directions[:, :1]), self.dropout, self.training)
        weights = (self.directions * channel_mask * self.scale).flatten(0, 1)
        return linear(cells - self.mean.to(cells.dtype), weights)


class OrdinalHead(nn.Module):
    """If `raw` is set, returns each ensemble member's logits of grade >= 1, >= 2, ... Otherwise,
    for each fold: the score, the grade and the logits of the members that excluded it. A single
    fold is followed by the pooled responses."""

    def __init__(self, spec: Detectors, grade_count: int) -> None:
        super().__init__()
        self.raw, self.folds = False, spec.folds
        self.shape = len(spec.pooling), spec.teams * spec.folds, spec.width
        self.gain = READOUT_GAIN / (len(spec.pooling) * spec.width)
        self.norm = nn.BatchNorm1d(math.prod(self.shape), affine=False, momentum=None)
        self.slopes = nn.Parameter(torch.zeros(*self.shape, grade_count - 1))
        self.offsets = nn.Parameter(torch.zeros(self.shape[1], grade_count - 1))

    def initialize_bias(self, counts: Tensor) -> None:
        """Initialises the output to the grade distribution in `counts`."""
        cumulative_priors = ((counts + 1) / (counts + 1).sum()).cumsum(0)[:-1]
        with torch.no_grad():
            self.offsets[:] = -cumulative_priors.logit() / self.gain

    def forward(self, pooled: Tensor) -> Tensor:
        inputs = dropout(self.norm(pooled), READOUT_DROPOUT, self.training).unflatten(1, self.shape)
        with torch.autocast(pooled.device.type, enabled=False):
            logits = self.gain * (
                torch.einsum("ipth,pthg->itg", inputs, self.slopes) + self.offsets
            )
        if self.raw:
            return logits
        logits = logits.unflatten(1, (-1, self.folds)).mean(1)
        score = logits.sigmoid().sum(2, keepdim=True)
        outputs = torch.cat([score, score.round(), logits], dim=2).flatten(1)
        return torch.cat([outputs, pooled], dim=1) if self.folds == 1 else outputs


class _DetectorTrunk(nn.Module):
    def __init__(self, backbone: nn.Module, scan: DetectorBank) -> None:
        super().__init__()
        self.backbone, self.scan = backbone, scan

    def forward(self, pixels: Tensor) -> Tensor:
        (stage,) = self.backbone(pixels)
        return self.scan(stage.maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attach_detectors(encoder: Encoder, spec: Detectors, grade_count: int) -> Encoder:
    with torch.no_grad():
        (stage,) = encoder.eval().compute_maps(torch.ones(1, spec.size, spec.size, 3))
    encoder.trunk = _DetectorTrunk(encoder.trunk, DetectorBank(spec, stage.maps.shape[1]))
    encoder.head = OrdinalHead(spec, grade_count)
    return encoder


class CellEncoder(Encoder):
    """Returns a backbone's map as (images, cells, channels + 1); the last channel is the mask."""

    def compute_features(self, stages: Sequence[pooling.Stage], images: Tensor) -> Tensor:
        (stage,) = stages
        return torch.cat(pooling.flatten_cells(stage.maps, get_retina_mask(images)), dim=2)


class CellNetwork(nn.Module):
    """The trainable part of a detector network. Its input is the output of `CellEncoder`."""

    def __init__(self, network: Encoder) -> None:
        super().__init__()
        self.scan = network.get_submodule("trunk.scan")
        self.head, self.statistics = network.head, network.statistics

    def forward(self, cells: Tensor) -> Tensor:
        responses, mask = self.scan(cells[..., :-1]).float(), cells[..., -1:].float()
        return self.head(
            torch.cat(pooling.compute_statistics(responses, mask, self.statistics), dim=1)
        )
