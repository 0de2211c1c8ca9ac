"""Trains lesion detectors. The backbone encodes each image once; every epoch reuses its maps."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from upath import UPath

from drpipe.errors import InputError
from drpipe.finetuning.checkpoints import load_checkpoint, save_checkpoint
from drpipe.finetuning.data_loading import TrainingDataset
from drpipe.finetuning.trainer import DIVERGENCE_MESSAGE, BaseTrainer, compute_ranking_qwk
from drpipe.networks.detectors import CellNetwork
from drpipe.networks.encoder import Encoder
from drpipe.networks.spec import Detectors

CHUNK_ROWS = 64
SAMPLED_CHUNK_COUNT = 8  # for the readout's batch norm statistics


class DetectorTrainer(BaseTrainer):
    """Trains on one shard of `spec.in_memory` images at a time. An example has a weight for each
    ensemble member, which is 0 for the members that exclude its fold."""

    def __init__(
        self, network: Encoder, spec: Detectors, image_count: int, seed: int, checkpoint_path: UPath
    ) -> None:
        order = np.random.default_rng(seed).permutation(image_count)
        self.shards = np.array_split(order, math.ceil(image_count / spec.in_memory))
        self.epochs_per_shard = spec.epochs
        self.excluded_folds = np.arange(spec.teams * spec.folds) % spec.folds
        total_spec = spec.model_copy(update={"epochs": spec.epochs * len(self.shards)})
        super().__init__(CellNetwork(network), total_spec, seed, checkpoint_path)
        self.unsaved_chunks: dict[UPath, Tensor] = {}

    def _save_state(self) -> None:
        """Also saves the shard's cells, which take a CPU far longer than its epochs do."""
        super()._save_state()  # first, since it holds the statistics of the first chunk
        for path, chunk in self.unsaved_chunks.items():
            save_checkpoint(path, chunk.clone())  # a view would save the whole shard
        self.unsaved_chunks.clear()

    def _get_chunk_path(self, start: int) -> UPath:
        name = f"{self.checkpoint_path.stem}.cells-{start}.checkpoint"
        return self.checkpoint_path.with_name(name)

    def _allocate_cells(self, shape: tuple[int, ...]) -> Tensor:
        """On the GPU if they take less than half of its free memory."""
        byte_count = math.prod(shape) * torch.bfloat16.itemsize
        fits_gpu = self.device.type == "cuda" and byte_count < torch.cuda.mem_get_info()[0] / 2
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device if fits_gpu else "cpu")

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        return super()._compute_outputs(inputs.to(self.dtype))

    def _sum_losses(self, logits: Tensor, grades: Tensor, weights: Tensor | float) -> Tensor:
        targets = grades[:, None, None] > torch.arange(logits.shape[2], device=logits.device)
        losses = binary_cross_entropy_with_logits(
            logits, targets.float().expand_as(logits), reduction="none"
        )
        return (losses.mean(2) * weights).mean(1).sum()

    def _compute_loss(self, inputs: Tensor, grades: Tensor, weights: Tensor) -> Tensor:
        return self._sum_losses(self._compute_outputs(inputs), grades, weights)

    @torch.no_grad()
    def _extend_learning_curve(self, chunks: list[Tensor], grades: np.ndarray) -> None:
        self.network.eval()
        logits = torch.cat([self._compute_outputs(chunk.to(self.device)) for chunk in chunks]).cpu()
        loss = self._sum_losses(logits, torch.tensor(grades), 1 / len(grades))
        scores = logits.mean(1).sigmoid().sum(1).numpy()
        epoch_sizes = np.repeat([*map(len, self.shards)], self.epochs_per_shard)
        self.learning_curve.append(
            {
                "images": int(epoch_sizes[: len(self.losses)].sum()),
                "training_loss": self.losses[-1],
                "validation_loss": float(loss),
                "validation_qwk": compute_ranking_qwk(scores, grades),
            }
        )

    @torch.no_grad()
    def _recompute_norm_statistics(self, cells: Tensor) -> None:
        """Dropout inflates the strongest responses, so measure them again without it."""
        self.network.eval().head.norm.train().reset_running_stats()
        sample = cells[: CHUNK_ROWS * SAMPLED_CHUNK_COUNT]
        for chunk in sample.tensor_split(math.ceil(len(sample) / CHUNK_ROWS)):
            self._compute_outputs(chunk.to(self.device))

    def train(
        self,
        compute_cells: Callable[[np.ndarray], np.ndarray | Tensor],
        y: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        validation: tuple[list[Tensor], np.ndarray] | None = None,
    ) -> Iterator[int]:
        """Yields the number of images read so far. `validation` has chunks of cells, and grades."""
        first_shard = len(self.losses) // self.epochs_per_shard
        yield (read_count := sum(map(len, self.shards[:first_shard])))
        for shard_index, rows in enumerate(self.shards[first_shard:], first_shard):
            cells: Any = None
            chunk_paths = []
            for start in range(0, len(rows), CHUNK_ROWS):
                chunk_paths.append(path := self._get_chunk_path(read_count))
                chunk = load_checkpoint(path) if self.is_resumed else None
                if is_unsaved := chunk is None:
                    chunk = torch.as_tensor(compute_cells(rows[start : start + CHUNK_ROWS]))
                    if not read_count:
                        self.network.scan.fit_standardization(chunk[chunk[..., -1] > 0][:, :-1])
                if cells is None:
                    cells = self._allocate_cells((len(rows), *chunk.shape[1:]))
                cells[start : start + CHUNK_ROWS] = chunk
                if is_unsaved:
                    self.unsaved_chunks[path] = cells[start : start + CHUNK_ROWS]
                self._checkpoint_if_due()
                yield (read_count := read_count + len(chunk))
            member_weights = (folds[rows, None] != self.excluded_folds) * weights[rows, None]
            load_inputs = partial(_select_rows, cells)
            dataset = TrainingDataset(load_inputs, y[rows], member_weights.astype(np.float32))
            for epoch in range(len(self.losses), (shard_index + 1) * self.epochs_per_shard):
                self.losses.append(self.train_epoch(dataset, epoch))
                if not math.isfinite(self.losses[-1]):
                    raise InputError(DIVERGENCE_MESSAGE)
                if validation:
                    self._recompute_norm_statistics(cells[:CHUNK_ROWS])
                    self._extend_learning_curve(*validation)
                    yield read_count
            self._recompute_norm_statistics(cells)
            self.unsaved_chunks.clear()
            self._save_state()  # the chunks are needed until this is written
            for path in chunk_paths:
                path.unlink(missing_ok=True)
            del dataset, load_inputs  # before the next shard is allocated


def _select_rows(cells: Tensor, rows: np.ndarray, _epoch: int) -> Tensor:
    return cells.index_select(0, torch.from_numpy(rows).to(cells.device, non_blocking=True))
