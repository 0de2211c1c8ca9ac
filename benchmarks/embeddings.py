"""The same weights on the same pixels. Needs torch and timm, and none of the engines."""

import io
import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch

from benchmarks import inputs
from benchmarks.harness import (
    CORES,
    PEERS,
    Bench,
    check_minimum,
    compute_min_cosine,
    run_in_subprocess,
)
from drpipe.engines.environment import KEEP_MEMORY
from drpipe.networks.devices import get_device, get_precision
from drpipe.networks.embedding import Embedding
from drpipe.networks.runtime import NetworkRunner
from drpipe.networks.weights import load_pretrained

SIZE, GPU = 448, torch.cuda.is_available()
BATCH = 64 if GPU else 8  # on a CPU, larger batches slow the plain loop down
# Images to time for each core, and the target on a CPU.
BACKBONES = {
    "mobilenetv2_100.ra_in1k": (24, 4),
    "convnext_tiny.fb_in22k": (8, 4),
    "vit_small_patch14_dinov2.lvd142m": (4, 2),
}
_runner: Any = None


def _load_runner(backbone: str, precision: str) -> None:
    global _runner
    spec = Embedding(backbone=backbone, size=SIZE, stages=(), pooling=("mean",), mask=False)
    _runner = NetworkRunner(spec, load_pretrained(backbone, None), precision)


def _extract_shard(shard: tuple[str, int, int]) -> np.ndarray:
    images = np.load(shard[0], "r")[shard[1] : shard[2]]
    return _runner.extract(images.__getitem__, len(images), 1)


def prepare_drpipe(backbone: str, file: str, precision: str) -> Callable[[], np.ndarray]:
    """One worker for each core, or one for the GPU."""
    workers = 1 if GPU else CORES
    pool = multiprocessing.get_context("spawn").Pool(workers, _load_runner, [backbone, precision])
    shard_size = len(np.load(file, "r")) // workers
    shards = [(file, index * shard_size, (index + 1) * shard_size) for index in range(workers)]
    pool.map(_extract_shard, 2 * shards, 1)  # until every worker is up
    return lambda: np.concatenate(pool.map(_extract_shard, shards, 1))


class TimmBaseline(torch.nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        state = {"state_dict": safetensors.torch.load(load_pretrained(backbone, None).read())}
        options = {"img_size": SIZE} if "vit" in backbone else {}
        self.model = timm.create_model(backbone, True, pretrained_cfg_overlay=state, **options)

    def pixels(self, images: np.ndarray) -> torch.Tensor:
        mean, deviation = (torch.tensor(self.model.pretrained_cfg[key]) for key in ("mean", "std"))
        pixels = (torch.from_numpy(images) / 255 - mean) / deviation
        return pixels.permute(0, 3, 1, 2).contiguous()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        maps = self.model.forward_features(pixels)
        return maps.mean((2, 3)) if maps.ndim == 4 else _normalize_tokens(maps)[:, 1:].mean(1)


def _normalize_tokens(tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(tokens, [int(tokens.shape[-1])])


def prepare_timm(backbone: str, file: str) -> Callable[[], np.ndarray]:
    model = TimmBaseline(backbone).eval().to(get_device())
    batches = model.pixels(np.load(file)).split(BATCH)
    return torch.inference_mode()(
        lambda: torch.cat([model(batch.to(get_device())) for batch in batches]).cpu().numpy()
    )


def prepare_onnx(backbone: str, file: str) -> Callable[[], np.ndarray]:
    """One image at a time, which is its fastest on a CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model = TimmBaseline(backbone).eval()
    pixels = model.pixels(np.load(file))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, pixels[:1], graph := io.BytesIO(), input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(graph.getvalue())
    return lambda: np.concatenate([session.run(None, {"x": x[None]})[0] for x in pixels.numpy()])


def run(bench: Bench) -> None:
    crops, file = inputs.load_crops(bench, SIZE), bench.directory / "crops.npy"
    for backbone, (per_core, target) in BACKBONES.items():
        count = 512 if GPU else per_core * CORES
        np.save(file, [crops[index % len(crops)] for index in range(count)])
        sides = {
            "ours": run_in_subprocess(
                "embeddings.prepare_drpipe", backbone, file, get_precision(), **KEEP_MEMORY
            ),
            "plain": run_in_subprocess("embeddings.prepare_timm", backbone, file),
        }
        rows = [("timm", "ours", "plain", 2 if GPU else target)]
        if not GPU:
            sides["onnx"] = run_in_subprocess(
                "embeddings.prepare_onnx", backbone, file, python=PEERS
            )
            rows.append(
                ("ONNX Runtime", "ours", "onnx", 2 if get_precision() == "bfloat16" else 1.3)
            )
        with ExitStack() as stack:
            timings = bench.time_alternately(
                {name: stack.enter_context(side) for name, side in sides.items()}
            )
        print(f"  {backbone}, {count} images at {SIZE} px")
        for title, our_name, peer_name, ratio in rows:
            cosine = compute_min_cosine(timings[our_name].result, timings[peer_name].result)
            check = check_minimum("cosine", cosine, 0.995)
            bench.report(f"  {title}", timings[our_name], timings[peer_name], ratio, check)
