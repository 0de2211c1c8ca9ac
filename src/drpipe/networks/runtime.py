"""Runs networks for inference: in OpenVINO on a CPU, and in torch on a GPU. With its graphs
cached, a process on a CPU imports neither torch nor timm."""

import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from upath import UPath

from drpipe.networks.devices import count_gpus
from drpipe.networks.embedding import FLIP_AXES, Embedding
from drpipe.networks.spec import Detectors, Network, OnFeatures
from drpipe.networks.weights import Weights
from drpipe.spec import compute_digest
from drpipe.storage import write_atomic
from drpipe.user_cache import create_cache_directory, lock_cache_entry

if TYPE_CHECKING:
    from drpipe.networks.encoder import EncoderRunner
    from drpipe.networks.graphs import Graphs

NetworkSpec = Embedding | Detectors | Network
# Keys of a spec that do not affect its graph, and often differ between its models.
NON_GRAPH_KEYS = {
    "weights",
    "enhance",
    "views",
    "epochs",
    "epoch_size",
    "max_steps",
    "learning_rate",
}
DECODE_THREADS = 8  # prepare images while a GPU works
TORCH_CHUNK_ROWS = 512
_load_lock = threading.RLock()  # threads wait for one conversion; tracing is not thread-safe


@cache
def _compute_code_digest() -> str:
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return compute_digest(sources, [version(name) for name in ("openvino", "timm", "torch")])


class NetworkRunner:
    """Threads may share an instance. With a `grid_size`, it serves `extract_occluded` only."""

    def __init__(
        self, spec: NetworkSpec, weights: Weights, precision: str, grid_size: int = 0
    ) -> None:
        self.spec, self.precision, self.grid_size = spec, precision, grid_size
        self.weights = Weights(weights.sha256, weights.read())  # outlives the first caller's file
        self.view_count = 1 if grid_size else getattr(spec, "views", 1)
        self._idle_requests: dict[int, list[Graphs]] = defaultdict(list)  # by thread count

    def _build_network(self) -> Any:
        from drpipe.networks.architectures import load_network
        from drpipe.networks.encoder import build_encoder

        if isinstance(self.spec, Embedding):
            network = build_encoder(self.spec, self.weights.read())
        else:
            network = load_network(self.spec, self.weights.read())
        network.grid_size = self.grid_size
        return network

    @cached_property
    def _torch_runner(self) -> "EncoderRunner":
        from drpipe.networks.encoder import EncoderRunner

        assert not isinstance(self.spec, OnFeatures)
        return EncoderRunner(self._build_network(), self.spec.size, self.view_count, self.precision)

    def get_torch_runner(self) -> "EncoderRunner":
        with _load_lock:
            return self._torch_runner

    @cached_property
    def _graphs(self) -> "Graphs | None":
        from drpipe.networks import graphs

        spec, tensors = self.spec, graphs.read_tensors(self.weights.read())
        if isinstance(spec, OnFeatures):
            shape = tensors["mean"].shape
        else:
            shape = spec.size, spec.size, 3 + getattr(spec, "mask", False)
        key = compute_digest(
            _compute_code_digest(),
            type(self).__name__,
            self.grid_size,
            spec.model_dump(mode="json", exclude=NON_GRAPH_KEYS),
            {name: tensor.shape for name, tensor in tensors.items()},
            # These become constants: some pretrained tensors, or a trained network's grade count.
            self.weights.sha256 if isinstance(spec, Embedding) else tensors["layout"].tolist(),
        )
        directory = create_cache_directory("graphs")
        with lock_cache_entry(directory, key):  # each process that converts needs 1 GB for torch
            if not (unbound := directory and graphs.load_graphs(directory / f"{key}.zip")):
                from drpipe.networks.conversion import convert_network

                if not (data := convert_network(self._build_network(), shape, tensors)):
                    return None
                if directory:
                    with suppress(OSError):  # a full cache must not fail a prediction
                        write_atomic(UPath(directory, f"{key}.zip"), data)
                # Graphs that were never serialized round differently, so features would depend on
                # whether the host's cache had them.
                unbound = graphs.deserialize_graphs(data)
        return graphs.bind_weights(unbound, tensors)

    def _run_openvino(self, samples: Iterable[np.ndarray], thread_count: int) -> np.ndarray | None:
        """None, before it reads `samples`, if the network cannot be converted."""
        from drpipe.networks.graphs import compile_graphs, run_graphs

        with _load_lock:
            if not (bound := self._graphs):
                return None
        try:
            requests = self._idle_requests[thread_count].pop()
        except IndexError:
            requests = compile_graphs(bound, self.precision, thread_count)
        flips = FLIP_AXES[: self.view_count]
        rows = [
            np.mean([run_graphs(requests, np.flip(sample[None], axes)[0]) for axes in flips], 0)
            for sample in samples
        ]
        self._idle_requests[thread_count].append(requests)
        return np.stack(rows)

    def extract(
        self, prepare_image: Callable[[int], np.ndarray], image_count: int, thread_count: int
    ) -> np.ndarray:
        """One row for each index below `image_count`. `thread_count` applies to a CPU."""
        if count_gpus():
            with ThreadPoolExecutor(DECODE_THREADS) as executor:
                images = executor.map(prepare_image, range(image_count))
                return self.get_torch_runner().extract(images)
        images = map(prepare_image, range(image_count))
        rows = self._run_openvino(images, thread_count)
        return self.get_torch_runner().extract(images) if rows is None else rows

    def extract_occluded(self, image: np.ndarray) -> np.ndarray:
        """Row 0 has the image's features; each further row, those with one grid region occluded."""
        size, views = self.grid_size, []
        regions = np.arange(1, 1 + size**2).reshape(1, size, size)
        for axes in FLIP_AXES[: getattr(self.spec, "views", 1)]:
            flipped = np.flip(image[None], axes)
            rows = self.extract(flipped.__getitem__, 1, 1).reshape(1 + size**2, -1)
            views.append(rows[[0, *np.flip(regions, axes).ravel()]])
        return np.mean(views, 0)

    def transform(self, features: np.ndarray) -> np.ndarray:
        """The outputs of a network that reads features, which is too small to need a GPU."""
        if (rows := self._run_openvino(features, 1)) is not None:
            return rows
        import torch

        chunks = torch.from_numpy(features).split(TORCH_CHUNK_ROWS)
        return torch.cat([*map(self._build_network().requires_grad_(False), chunks)]).numpy()


class CellRunner(NetworkRunner):
    """Returns a backbone's flattened map, on which detectors train. `spec` is an `Embedding`."""

    def _build_network(self) -> Any:
        from drpipe.networks.detectors import CellEncoder
        from drpipe.networks.encoder import build_encoder

        assert isinstance(self.spec, Embedding)
        return build_encoder(self.spec, self.weights.read(), CellEncoder)


_create_runner = lru_cache(maxsize=12)(NetworkRunner)


def get_runner(
    spec: NetworkSpec, weights: Weights, precision: str, grid_size: int = 0
) -> NetworkRunner:
    """A process loads each network once."""
    with _load_lock:
        return _create_runner(spec, weights, precision, grid_size)


def release_networks() -> None:
    """Unloads this process's networks, and returns their GPU memory to the driver."""
    _create_runner.cache_clear()
    if torch := sys.modules.get("torch"):
        gc.collect()
        torch.cuda.empty_cache()
