"""The Ray Tune trial that trains a recipe's lesion detectors."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from drpipe.compute import Config
from drpipe.extraction.pipeline import prepare_image
from drpipe.finetuning.network_trial import DataSplit
from drpipe.imaging.augment import Augmentation, sample_resolution
from drpipe.networks.runtime import DECODE_THREADS, CellRunner
from drpipe.networks.spec import Detectors
from drpipe.networks.weights import Weights
from drpipe.selection.trials import TrialStore


@dataclass(frozen=True)
class DetectorProblem:
    spec: Detectors
    grade_count: int
    training: DataSplit
    validation: DataSplit  # empty if the detectors are cross-fitted
    weights: np.ndarray
    folds: np.ndarray
    pretrained: Weights
    augmentation: Augmentation  # only its `downscale` applies
    seed: int
    store: TrialStore


def run_detector_trial(config: Config, problem: DetectorProblem) -> Iterator[dict[str, Any]]:
    import cv2
    import torch

    from drpipe.finetuning.detector_trainer import CHUNK_ROWS, DetectorTrainer
    from drpipe.networks import architectures
    from drpipe.networks.devices import get_precision

    start_time, spec, y = time.monotonic(), problem.spec, problem.training.y
    cv2.setNumThreads(1)
    torch.manual_seed(problem.seed)
    shape, pretrained = (spec.size, spec.size, 3), problem.pretrained.read()
    network = architectures.build_network(spec, shape, problem.grade_count, pretrained)
    counts = np.bincount(y, problem.weights, problem.grade_count)
    network.head.initialize_bias(torch.from_numpy(counts))
    runner = CellRunner(spec.get_backbone_spec(), problem.pretrained, get_precision())
    crops = [*problem.training.load_inputs(), *problem.validation.load_inputs()]
    checkpoint_path = problem.store.get_path(config, ".checkpoint")
    trainer = DetectorTrainer(network, spec, len(y), problem.seed, checkpoint_path)
    on_gpu, channel_count = trainer.device.type == "cuda", len(network.trunk.scan.mean)

    def prepare_row(row: int) -> np.ndarray:
        augmentation = problem.augmentation if row < len(y) else Augmentation()
        rng = np.random.default_rng([problem.seed, row])
        resolution = sample_resolution(spec.size, augmentation, rng)
        return prepare_image(crops[row], spec, resolution=resolution)

    def encode_row(row: int) -> torch.Tensor:  # one thread for each image has the best throughput
        cells = runner.extract(lambda _: prepare_row(row), 1, 1)
        return torch.from_numpy(cells).view(-1, channel_count + 1)

    with ThreadPoolExecutor(DECODE_THREADS if on_gpu else torch.get_num_threads()) as executor:

        def compute_cells(rows: np.ndarray) -> torch.Tensor:
            if on_gpu:
                images = executor.map(prepare_row, rows)
                return torch.cat(list(runner.get_torch_runner().encode_batches(images)))
            return torch.stack(list(executor.map(encode_row, rows)))

        rows, starts = np.arange(len(crops)), range(len(y), len(crops), CHUNK_ROWS)
        chunks = [compute_cells(rows[start : start + CHUNK_ROWS]).bfloat16() for start in starts]
        validation = (chunks, problem.validation.y) if chunks else None
        for count in trainer.train(compute_cells, y, problem.weights, problem.folds, validation):
            yield {"score": 0.0, "images": count, "detail": trainer.describe_validation()}
    weights = architectures.serialize_network(network.state_dict(), shape, problem.grade_count)
    result = problem.store.write_result(config, -trainer.losses[-1], weights, start_time)
    summary = json.dumps({"learning_curve": trainer.learning_curve})
    yield result | {"summary": summary, "detail": trainer.describe_validation()}
