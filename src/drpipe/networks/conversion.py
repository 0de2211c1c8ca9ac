"""Converts a network from torch to OpenVINO's graphs."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drpipe.networks import graphs
from drpipe.networks.encoder import Encoder
from drpipe.networks.pooling import Stage

TOLERANCE = 1e-3  # relative to the norm of torch's features


def _find_weight_inputs(network: nn.Module, tensors: graphs.Tensors) -> dict[str, str]:
    """The key in `tensors` of each state entry that is stored unchanged. timm renames or resamples
    some pretrained tensors, which become constants of the graph."""
    state = {name: t for name, t in network.state_dict().items() if t.is_floating_point()}
    keys = {name: name if name in tensors else name.removeprefix("trunk.model.") for name in state}
    return {
        name: key
        for name, key in keys.items()
        if key in tensors and np.array_equal(state[name], tensors[key], equal_nan=True)
    }


def trace_graph(function: Callable[..., Any], examples: Sequence[Tensor]) -> Any:
    """`openvino.convert_model` would reconfigure the root logger, and send telemetry events."""
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    with warnings.catch_warnings(action="ignore"):  # that the trace fixes the input's shape
        trace = torch.jit.trace(function, examples, check_trace=False)
    frontend = graphs.openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    decoder = TorchScriptPythonDecoder(trace, example_input=examples)  # `source` holds no reference
    source = frontend.load(decoder)
    for place, example in zip(source.get_inputs(), examples, strict=True):
        source.set_partial_shape(place, graphs.openvino.PartialShape(list(example.shape)))
        source.set_element_type(place, graphs.openvino.Type(example.numpy().dtype))
    return frontend.convert(source)


def _convert_function(
    function: Callable[..., Any], inputs: Sequence[Tensor], network: nn.Module, keys: dict[str, str]
) -> Any:
    def call_with_weights(*arguments: Tensor) -> Any:
        # `torch.func.functional_call` refuses to be traced. An instance attribute shadows the
        # module's parameter or buffer.
        for (module, attribute), weight in zip(slots, arguments[len(inputs) :], strict=True):
            vars(module)[attribute] = weight
        try:
            return function(*arguments[: len(inputs)])
        finally:
            for module, attribute in slots:
                vars(module).pop(attribute, None)

    paths = (name.rpartition(".") for name in keys)
    slots = [(network.get_submodule(path), attribute) for path, _, attribute in paths]
    examples = (*inputs, *(getattr(module, attribute).clone() for module, attribute in slots))
    graph = trace_graph(call_with_weights, examples)
    for parameter, key in zip(graph.get_parameters()[len(inputs) :], keys.values(), strict=True):
        if parameter.output(0).get_target_inputs():
            parameter.friendly_name = graphs.WEIGHT_PREFIX + key
        else:
            graph.remove_parameter(parameter)
    return graph


def _convert_encoder(encoder: Encoder, image: Tensor, keys: dict[str, str]) -> graphs.Graphs:
    def compute_maps(images: Tensor) -> tuple[Tensor, ...]:
        stages = encoder.compute_maps(images)
        return tuple(tensor for stage in stages for tensor in stage if tensor is not None)

    def compute_features(*inputs: Tensor) -> Tensor:
        *tensors, images = inputs  # last, since OpenVINO drops a first input that is unused
        stages: list[Stage] = []
        for tensor in tensors:  # a class token follows its maps
            stages.append(Stage(tensor) if tensor.ndim == 4 else Stage(stages.pop().maps, tensor))
        return encoder.compute_features(stages, images)

    trunk_keys = {name: key for name, key in keys.items() if name.startswith("trunk.")}
    head_keys = {name: key for name, key in keys.items() if name not in trunk_keys}
    maps = [tensor.clone() for tensor in compute_maps(image)]
    return [
        _convert_function(compute_maps, [image[..., :3].contiguous()], encoder, trunk_keys),
        _convert_function(compute_features, [*maps, image], encoder, head_keys),
    ]


def convert_network(
    network: nn.Module, shape: Sequence[int], tensors: graphs.Tensors
) -> bytes | None:
    """Serialized graphs, if they compute the same features as torch on a probe of `shape`."""
    rng = np.random.default_rng(0)
    if isinstance(network, Encoder):
        probe: np.ndarray = rng.integers(256, size=shape, dtype=np.uint8)
        probe[..., 3:] = np.tri(shape[0])[..., None]  # the retina's mask, if there is one
    else:
        probe = rng.standard_normal(shape, np.float32)
    batch, keys = torch.from_numpy(probe[None]), _find_weight_inputs(network, tensors)
    expected = network.eval().requires_grad_(False)(batch).numpy().ravel()
    try:
        if isinstance(network, Encoder):
            converted = _convert_encoder(network, batch, keys)
        else:
            converted = [_convert_function(network, [batch], network, keys)]
        data = graphs.serialize_graphs(converted)
        bound = graphs.bind_weights(graphs.deserialize_graphs(data), tensors)
        requests = graphs.compile_graphs(bound, "float32", 1)
        error_norm = np.linalg.norm(graphs.run_graphs(requests, probe) - expected)
        if error_norm <= TOLERANCE * np.linalg.norm(expected):
            return data
        reason = "its features differ from torch's"
    except Exception as error:  # the converter's errors share no base class
        reason = str(error).strip()[:300]
    logging.getLogger("drpipe").info("A network runs in torch, not OpenVINO: %s", reason)
    return None
