"""Runs the frozen layers at the start of a network in OpenVINO, which is faster than torch."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from drpipe.networks import graphs
from drpipe.networks.conversion import trace_graph
from drpipe.networks.encoder import Encoder, have_equal_maps, share_tensors


class _CompiledLayers(nn.Module):
    """Threads may share an instance."""

    def __init__(self, layers: Sequence[nn.Module], size: int, thread_count: int) -> None:
        super().__init__()

        def run_layers(pixels: Tensor) -> Tensor:  # channels last, so that neither side copies
            return sequence(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

        sequence = nn.Sequential(*layers)
        graph = trace_graph(run_layers, [torch.zeros(1, size, size, 3)])
        [request] = graphs.compile_graphs([graph], "float32", thread_count)
        self.model, self.thread_state = request.get_compiled_model(), threading.local()

    def __deepcopy__(self, _memo: Any) -> "_CompiledLayers":
        return self  # replicas share the compiled model, which cannot be copied

    def forward(self, pixels: Tensor) -> Tensor:
        if not hasattr(state := self.thread_state, "request"):
            state.request = self.model.create_infer_request()
        images = pixels.permute(0, 2, 3, 1).contiguous().numpy()
        # One image at a time, so that the large early maps stay in the processor's cache.
        maps = [torch.from_numpy(state.request.infer(image[None])[0]) for image in images]
        return torch.cat(maps).permute(0, 3, 1, 2)


def _list_prefix_names(encoder: Encoder, size: int) -> list[str]:
    """The outermost modules of the trunk that finish before any trainable layer starts."""
    names: list[str] = []
    with ExitStack() as hooks, torch.enable_grad():
        for name, module in encoder.trunk.named_modules():

            def record_name(_module: Any, _inputs: Any, output: Any, name: str = name) -> None:
                if isinstance(output, Tensor) and not output.requires_grad:
                    names.append(name)

            hooks.enter_context(module.register_forward_hook(record_name))
        encoder.compute_maps(torch.zeros(1, size, size, 3))
    return [name for name in names if name.rpartition(".")[0] not in names]


def compile_frozen_prefix(encoder: Encoder, size: int, thread_count: int = 1) -> Encoder:
    """A copy of `encoder`, if its frozen layers form a sequence that OpenVINO converts."""
    if not (names := _list_prefix_names(encoder, size)):
        return encoder
    compiled = share_tensors(encoder)
    try:
        layers = _CompiledLayers([*map(encoder.trunk.get_submodule, names)], size, thread_count)
        for name in names:
            compiled.trunk.set_submodule(name, layers if name == names[0] else nn.Identity())
        if have_equal_maps(compiled, encoder, size):
            return compiled
        reason = "their maps differ from torch's"
    except Exception as error:  # the converter's errors share no base class
        reason = str(error).strip()[:300]
    logging.getLogger("drpipe").info("The frozen layers run in torch, not OpenVINO: %s", reason)
    return encoder
