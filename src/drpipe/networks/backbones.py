"""Any timm model as a backbone that returns the feature maps of selected layers."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from drpipe.errors import InputError
from drpipe.networks.embedding import BackboneSpec
from drpipe.networks.pooling import Stage


class _StopForward(Exception):
    """Ends the forward pass once every requested layer has run."""


class _CircularTokens(nn.Module):
    """Keeps the prefix tokens, and the patches whose centre is in the grid's inscribed circle."""

    kept_indices: Tensor
    grid_indices: Tensor

    def __init__(self, side: int, prefix_count: int) -> None:
        super().__init__()
        squares = (torch.arange(side) - (side - 1) / 2).square()
        is_inside = (squares[:, None] + squares).flatten() < (side / 2) ** 2
        is_kept = pad(is_inside, (prefix_count, 0), value=True)
        self.register_buffer("kept_indices", is_kept.nonzero()[:, 0], persistent=False)
        self.register_buffer("grid_indices", is_kept.cumsum(0) * is_kept, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(1, self.kept_indices)

    def restore_grid(self, tokens: Tensor) -> Tensor:
        """With zeros for the skipped patches."""
        return pad(tokens, (0, 0, 1, 0)).index_select(1, self.grid_indices)


class Backbone(nn.Module):
    def __init__(self, model: Any, stages: Sequence[int | str]) -> None:
        super().__init__()
        self.model = model
        self.layers = [
            model.feature_info[stage]["module"] if isinstance(stage, int) else stage
            for stage in stages
        ]
        self._list_tapped_layers()  # an unknown name fails here

    def _list_tapped_layers(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.layers]

    def _convert_to_stage(self, output: Tensor) -> Stage:
        if output.ndim == 4:
            is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
            return Stage(output.permute(0, 3, 1, 2) if is_channels_last else output)
        # Normalised as in the next block: a few tokens have norms that would dominate the pooling.
        tokens = layer_norm(output, [int(output.shape[-1])])
        if isinstance(selection := getattr(self.model, "patch_drop", None), _CircularTokens):
            tokens = selection.restore_grid(tokens)
        patches = tokens[:, getattr(self.model, "num_prefix_tokens", 0) :]
        side = round(int(patches.shape[1]) ** 0.5)
        return Stage(patches.transpose(1, 2).unflatten(2, (side, side)), tokens[:, 0])

    def forward(self, pixels: Tensor) -> list[Stage]:
        if not self.layers:
            return [self._convert_to_stage(self.model.forward_features(pixels))]
        maps: dict[str, Stage] = {}
        thread_id = threading.get_ident()

        def store_output(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
            if threading.get_ident() != thread_id:  # concurrent calls share the layers' hooks
                return
            maps[name] = self._convert_to_stage(output)
            if maps.keys() >= set(self.layers):
                raise _StopForward

        hooks = [
            layer.register_forward_hook(partial(store_output, name))
            for name, layer in zip(self.layers, self._list_tapped_layers(), strict=True)
        ]
        try:
            with suppress(_StopForward):
                self.model.forward_features(pixels)
        finally:
            for hook in hooks:
                hook.remove()
        return [maps[name] for name in self.layers]


def load_backbone(spec: BackboneSpec, pretrained: bytes | None) -> Backbone:
    """Loads `pretrained` strictly, so no layer stays random. If None, the caller loads weights."""
    import timm

    try:
        config = timm.get_pretrained_cfg(spec.backbone, allow_unregistered=False)
        options: dict[str, Any] = {"img_size": spec.size} if config.fixed_input_size else {}
        if pretrained is not None:
            state = {"state_dict": safetensors.torch.load(pretrained), "hf_hub_id": None}
            options |= {"pretrained": True, "pretrained_cfg_overlay": state}
        model = timm.create_model(spec.backbone, **options)
        model.reset_classifier(0)  # num_classes=0 at creation would disable strict loading
        backbone = Backbone(model, spec.stages)
    except (RuntimeError, LookupError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot build {spec.backbone} with stages {list(spec.stages)} at {spec.size} px: "
            f"{str(error)[:300]}. Check the `backbone`, `weights`, `stages` and `size` keys."
        ) from error
    if "token" in spec.pooling and getattr(backbone.model, "cls_token", None) is None:
        raise InputError(f"{spec.backbone} has no class token. Remove `token` from `pooling`.")
    if spec.skip_corners:
        if type(model) is not timm.models.VisionTransformer:
            raise InputError(f"{spec.backbone} is not a plain ViT. Remove `skip_corners`.")
        model.patch_drop = _CircularTokens(model.patch_embed.grid_size[0], model.num_prefix_tokens)
    return backbone
