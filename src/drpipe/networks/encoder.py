"""A network from images to pooled features, and its inference runner."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from drpipe.networks import pooling
from drpipe.networks.backbones import load_backbone
from drpipe.networks.devices import activate_device
from drpipe.networks.embedding import FLIP_AXES, BackboneSpec, Statistic
from drpipe.networks.fusion import fuse_convolutions


class Encoder(nn.Module):
    """`trunk` computes feature maps, which are pooled and passed to `head`."""

    mean: Tensor
    deviation: Tensor
    grid_size = 0  # if set, an image's row is followed by one for each occluded region of a grid

    def __init__(
        self,
        trunk: nn.Module,
        statistics: Sequence[Statistic] = ("mean",),
        mean: Sequence[float] = (0.5, 0.5, 0.5),
        deviation: Sequence[float] = (0.25, 0.25, 0.25),
    ) -> None:
        super().__init__()
        self.trunk, self.statistics = trunk, statistics
        self.head: nn.Module = nn.Identity()
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(deviation), persistent=False)

    def compute_maps(self, images: Tensor) -> list[pooling.Stage]:
        # Images are height x width x colour, so this permutation is channels-last, with no copy.
        pixels = ((images[..., :3] - self.mean) / self.deviation).permute(0, 3, 1, 2)
        maps = self.trunk(pixels.to(next(self.trunk.parameters()).dtype))
        return maps if isinstance(maps, list) else [pooling.Stage(maps)]

    def compute_features(self, stages: Sequence[pooling.Stage], images: Tensor) -> Tensor:
        arguments = stages, get_retina_mask(images), self.statistics
        features = pooling.pool_stages(*arguments)
        if self.grid_size:
            contributions = pooling.compute_contributions(*arguments, self.grid_size)
            features = torch.cat([features, features - contributions[0].flatten(1).T])
        return self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_features(self.compute_maps(images), images)


def get_retina_mask(images: Tensor) -> Tensor | None:
    return images[..., 3] if images.shape[-1] == 4 else None


def build_encoder(
    spec: BackboneSpec, pretrained: bytes | None, encoder_type: type[Encoder] = Encoder
) -> Encoder:
    backbone = load_backbone(spec, pretrained)
    config = backbone.model.pretrained_cfg
    return encoder_type(backbone, spec.pooling, config["mean"], config["std"])


def share_tensors(encoder: Encoder) -> Encoder:
    """A copy of the layers, with the same parameters and buffers."""
    tensors = [*encoder.parameters(), *encoder.buffers()]
    return copy.deepcopy(encoder, {id(tensor): tensor for tensor in tensors})


@torch.no_grad()
def have_equal_maps(candidate: Encoder, reference: Encoder, size: int) -> bool:
    probe = torch.linspace(0, 255, 3 * size**2).reshape(1, size, size, 3)
    with suppress(RuntimeError):
        stages = zip(candidate.compute_maps(probe), reference.compute_maps(probe), strict=True)
        return all(a.maps.dist(b.maps) <= 1e-3 * b.maps.norm() for a, b in stages)
    return False


def fuse_if_equivalent(encoder: Encoder, size: int) -> Encoder:
    """A copy of `encoder` for inference, with fused layers unless that changes its maps."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in encoder.trunk.modules()):
        return encoder
    fuse_convolutions((fused := share_tensors(encoder)).trunk)
    return fused if have_equal_maps(fused, encoder, size) else encoder


class EncoderRunner:
    """Runs an encoder for inference in torch."""

    def __init__(self, encoder: Encoder, size: int, view_count: int, precision: str) -> None:
        self.device, self.flip_axes = activate_device(), FLIP_AXES[:view_count]
        encoder = fuse_if_equivalent(encoder.eval().requires_grad_(False), size)
        self.encoder = encoder.to(self.device)
        self.encoder.trunk.to(getattr(torch, precision), memory_format=torch.channels_last)  # type: ignore[call-overload]
        # A CPU is fastest while the activations stay in its cache; a GPU with large batches.
        batch_pixels = 64 * 448**2 if self.device.type == "cuda" else 2 * 448**2
        self.batch_size = max(1, batch_pixels // size**2)

    def _upload_batch(self, images: list[np.ndarray]) -> Tensor:
        shape, on_gpu = (len(images), *images[0].shape), self.device.type == "cuda"
        batch = torch.empty(shape, dtype=torch.uint8, pin_memory=on_gpu)
        np.stack(images, out=batch.numpy())
        return batch.to(self.device, non_blocking=True)

    def _encode_batch(self, images: list[np.ndarray]) -> Tensor:
        try:
            with torch.inference_mode():
                batch = self._upload_batch(images)
                views = (batch.flip(axes) if axes else batch for axes in self.flip_axes)
                features = torch.stack([*map(self.encoder, views)]).mean(0)
        except torch.OutOfMemoryError:
            if len(images) == 1:
                raise
            self.batch_size = min(self.batch_size, len(images) // 2)
        else:
            trunk = self.encoder.trunk
            if next(trunk.parameters()).dtype != torch.float16 or features.isfinite().all():
                return features
            trunk.float()  # its activations overflow float16
        return torch.cat(list(self.encode_batches(images)))

    def encode_batches(self, images: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yields each batch's features, on the device."""
        stream = iter(images)
        while batch := list(islice(stream, self.batch_size)):
            yield self._encode_batch(batch)

    def extract(self, images: Iterable[np.ndarray]) -> np.ndarray:
        if self.device.type == "cuda":  # one transfer, so that batching overlaps the GPU's work
            return torch.cat(list(self.encode_batches(images))).flatten(1).cpu().numpy()
        # One buffer: small arrays allocated between large temporaries fragment the heap by GBs.
        rows, row_count = bytearray(), 0
        for features in self.encode_batches(images):
            rows += features.numpy().tobytes()
            row_count += len(features)
        return np.frombuffer(rows, np.float32).reshape(row_count, -1)
