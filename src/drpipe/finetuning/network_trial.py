"""The Ray Tune or Ray Train trial that trains a network with one configuration."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from drpipe.cache.crops import CropCache, Locations
from drpipe.classifiers.balance import Balance, compute_row_weights, oversample_rows
from drpipe.classifiers.projection import fit_projection
from drpipe.compute import Config, DataParallelism
from drpipe.extraction.pipeline import prepare_image
from drpipe.features.extractor import View
from drpipe.imaging.augment import Augmentation, sample_resolution, sample_transform
from drpipe.networks.spec import FineTuned, Network
from drpipe.networks.weights import Weights
from drpipe.selection.trials import TrialStore

if TYPE_CHECKING:
    import torch

    from drpipe.finetuning.network_trainer import Trainer

REPORT_SECONDS = 2


@dataclass(frozen=True)
class CropReferences:
    """References; the trial reads the crops from the cache itself."""

    cache: CropCache
    locations: Locations
    keys: list[str]

    def load(self) -> list[bytes]:
        crops = self.cache.load(self.locations)
        return [crops[key] for key in self.keys]


@dataclass(frozen=True)
class DataSplit:
    inputs: CropReferences | list[bytes] | np.ndarray
    y: np.ndarray

    def load_inputs(self) -> list[bytes] | np.ndarray:
        return self.inputs.load() if isinstance(self.inputs, CropReferences) else self.inputs


@dataclass(frozen=True)
class NetworkProblem:
    spec: Network
    shape: tuple[int, ...]  # of one input
    grade_count: int
    training: DataSplit
    validation: DataSplit
    pretrained: Weights | None
    augmentation: Augmentation
    balance: Balance
    seed: int
    store: TrialStore
    max_seconds: float = math.inf

    def get_parallelism(self, config: Config) -> DataParallelism | None:
        """None for a network that is too small to gain from several workers."""
        if not isinstance(spec := self.spec.model_copy(update=config), FineTuned):
            return None
        validation_count = len(self.validation.y)
        smallest_batch_size = min(
            spec.batch_size,
            spec.count_epoch_images(len(self.training.y)),
            validation_count // math.ceil(validation_count / spec.batch_size),
        )
        return DataParallelism(smallest_batch_size, spec.replicas or 1)

    def _build_image_loader(self, split: DataSplit, view: View, on_gpu: bool) -> Any:
        from drpipe.finetuning.batch_augmentation import UnaugmentedBatch

        crops = split.load_inputs()
        is_augmented = split is self.training and self.augmentation != Augmentation()

        def load_images(rows: np.ndarray, seed: int) -> np.ndarray | UnaugmentedBatch:
            rngs = [np.random.default_rng([self.seed, seed, row]) for row in rows]
            # Enhancement follows augmentation and needs OpenCV, so it keeps both on the CPU.
            if is_augmented and (view.enhance or not on_gpu):
                pairs = zip(rows, rngs, strict=True)
                return np.stack(
                    [prepare_image(crops[row], view, self.augmentation, rng) for row, rng in pairs]
                )
            augmentation = self.augmentation if is_augmented else Augmentation()
            resolutions = [sample_resolution(view.size, augmentation, rng) for rng in rngs]
            images = np.stack(
                [
                    prepare_image(crops[row], view, resolution=resolution)
                    for row, resolution in zip(rows, resolutions, strict=True)
                ]
            )
            if not is_augmented:
                return images
            transforms = [sample_transform(self.shape, self.augmentation, rng) for rng in rngs]
            return UnaugmentedBatch(images, *map(np.stack, zip(*transforms, strict=True)))

        return load_images

    def build_dataset(self, split: DataSplit, batch_size: int, device: "torch.device") -> Any:
        from drpipe.finetuning.data_loading import TrainingDataset, choose_worker_count
        from drpipe.finetuning.replicas import count_parts

        y, worker_count = split.y, 0
        if isinstance(self.spec, View):
            load_inputs = self._build_image_loader(split, self.spec, device.type == "cuda")
            batch_bytes = batch_size * math.prod(self.shape[:2]) * 4  # RGB and the mask
            worker_count = choose_worker_count(batch_bytes, device)
        else:
            x = np.asarray(split.inputs)
            if split is self.training and self.balance == "smote":
                x, y = oversample_rows(x, y, self.seed)

            def load_inputs(rows: np.ndarray, seed: int) -> np.ndarray:
                return x[rows]

        # SMOTE balances the training split, so the validation loss must be weighted to match.
        balance = "weights" if self.balance == "smote" else self.balance
        weights = compute_row_weights(y, balance).astype(np.float32)
        return TrainingDataset(
            load_inputs, y, weights, worker_count, count_parts(self.spec, device)
        )

    def build_trainer(self, settings: Config) -> "Trainer":
        """Restored from its checkpoint, if there is one."""
        import cv2
        import torch

        from drpipe.finetuning.network_trainer import Trainer
        from drpipe.networks.architectures import build_network

        cv2.setNumThreads(1)
        torch.manual_seed(self.seed)
        spec = self.spec.model_copy(update=settings)
        pretrained = self.pretrained.read() if self.pretrained else None
        network = build_network(spec, self.shape, self.grade_count, pretrained)
        if isinstance(self.training.inputs, np.ndarray):
            scaler = fit_projection([self.training.inputs], None, self.seed)
            network.mean, network.scale = (torch.from_numpy(scaler[k]) for k in ("mean", "scale"))
        y = self.training.y
        row_weights = compute_row_weights(y, "none" if self.balance == "none" else "weights")
        counts = np.bincount(y, row_weights, self.grade_count) ** (1.0 - spec.resample)
        network.head.initialize_bias(torch.from_numpy(counts))
        return Trainer(network, spec, self.seed, self.store.get_path(settings, ".checkpoint"))


def run_network_trial(config: Config, problem: NetworkProblem) -> Iterator[dict[str, Any]]:
    """Yields progress in `epochs` and a `detail` text, and finally the stored result."""
    from drpipe.finetuning.collectives import get_rank
    from drpipe.networks.architectures import serialize_network

    start_time = report_time = time.monotonic()
    trainer = problem.build_trainer({k: v for k, v in config.items() if k != "stop_epoch"})
    trainer.deadline, spec = start_time + problem.max_seconds, trainer.spec
    training, validation = (
        problem.build_dataset(split, spec.batch_size, trainer.device)
        for split in (problem.training, problem.validation)
    )
    stop_epoch, curve = config.get("stop_epoch", spec.epochs), trainer.learning_curve

    for elapsed_epochs in trainer.train_batches(training, validation, stop_epoch):
        if time.monotonic() >= report_time:
            report_time = time.monotonic() + REPORT_SECONDS
            yield {"score": 0.0, "epochs": elapsed_epochs, "detail": trainer.describe_validation()}
    if get_rank():
        return
    losses = trainer.losses[:stop_epoch]
    score = -min(losses) if spec.early_stopping else -losses[-1]
    weights = serialize_network(trainer.best_state, problem.shape, problem.grade_count)
    summary = {"learning_curve": curve, "stopped_step": trainer.stopped_step}
    result = problem.store.write_result(config, score, weights, start_time)
    # As text, because Ray Tune flattens nested results.
    yield result | {"summary": json.dumps(summary), "detail": trainer.describe_validation()}
