"""OpenVINO graphs whose weights are inputs, so that a cached graph holds nothing learned from
patients, and serves every network that is trained with the same settings."""

import io
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import safetensors

# Without this package, OpenVINO sends no telemetry. With it, the import itself is reported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as openvino  # noqa: E402

WEIGHT_PREFIX = "weight:"
Tensors = Mapping[str, np.ndarray]
# A network's trunk, if it reads images, and its head. The trunk takes the RGB channels. The head
# takes the trunk's maps, then the network's input, and always runs in float32.
Graphs = list[Any]
core = openvino.Core()


def read_tensors(weights: bytes) -> Tensors:
    """The tensors of a safetensors file, except those in half precision."""
    dtypes = {"F32": np.float32, "I64": np.int64}
    return {
        name: np.frombuffer(tensor["data"], dtypes[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(weights)
        if tensor["dtype"] in dtypes
    }


def _bind_graph(graph: Any, tensors: Tensors) -> Any:
    graph, inputs = graph.clone(), []
    for parameter in graph.get_parameters():
        if (name := parameter.friendly_name).startswith(WEIGHT_PREFIX):
            constant = openvino.op.Constant(tensors[name.removeprefix(WEIGHT_PREFIX)])
            openvino.utils.replace_node(parameter, constant)
        else:
            inputs.append(parameter)
    return openvino.Model(graph.get_results(), inputs)


def bind_weights(graphs: Graphs, tensors: Tensors) -> Graphs:
    """Copies of `graphs` with constants in place of their weight inputs."""
    return [_bind_graph(graph, tensors) for graph in graphs]


def compile_graphs(graphs: Graphs, precision: str, thread_count: int) -> Graphs:
    """Inference requests, which one thread at a time may pass to `run_graphs`."""
    # With pinning, every request and every process would choose the first cores.
    options = {"INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
    hints = [*["bf16" if precision == "bfloat16" else "f32" for _ in graphs[:-1]], "f32"]
    models = (
        core.compile_model(graph, "CPU", options | {"INFERENCE_PRECISION_HINT": hint})
        for graph, hint in zip(graphs, hints, strict=True)
    )
    return [model.create_infer_request() for model in models]


def run_graphs(requests: Graphs, sample: np.ndarray) -> np.ndarray:
    no_copies = {"share_inputs": True, "share_outputs": True}
    maps: tuple[np.ndarray, ...] = ()
    if len(requests) > 1:
        pixels = cv2.cvtColor(sample, cv2.COLOR_RGBA2RGB)  # OpenVINO's slice is far slower
        maps = requests[0].infer([pixels[None]], **no_copies).to_tuple()
    outputs = requests[-1].infer([*maps, np.ascontiguousarray(sample[None])], **no_copies)
    return outputs[0].flatten()  # a copy: the next call overwrites the request's buffer


def serialize_graphs(graphs: Graphs) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, TemporaryDirectory() as directory:
        for index, graph in enumerate(graphs):
            openvino.serialize(graph, file := Path(directory, f"{index}.xml"))
            for part in file, file.with_suffix(".bin"):
                archive.write(part, part.name)
    return buffer.getvalue()


def deserialize_graphs(data: bytes) -> Graphs:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = [*map(archive.read, archive.namelist())]
    return [*map(core.read_model, files[::2], files[1::2])]


def load_graphs(path: Path) -> Graphs | None:
    """None if the file is missing, or fails its checksums."""
    with suppress(OSError, zipfile.BadZipFile):
        return deserialize_graphs(path.read_bytes())
    return None
