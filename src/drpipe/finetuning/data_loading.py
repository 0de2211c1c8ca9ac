"""Batches on the training device, prepared by a DataLoader's worker processes."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from drpipe.finetuning.batch_augmentation import UnaugmentedBatch, augment_batch
from drpipe.finetuning.collectives import select_local_rows

BatchKey = tuple[np.ndarray, int]  # the rows, and the seed of their augmentation
LoadInputs = Callable[[np.ndarray, int], np.ndarray | Tensor | UnaugmentedBatch]  # of a BatchKey
SHARED_MEMORY = Path("/dev/shm")  # carries the workers' batches; 64 MB in a default container
PREFETCH_FACTOR = 2
MAX_WORKER_COUNT = 16


def choose_worker_count(batch_bytes: int, device: torch.device) -> int:
    """All of the trial's cores but one feed a GPU. On a CPU, the network needs most of them."""
    core_count = torch.get_num_threads()
    worker_count = max(1, core_count - 1) if device.type == "cuda" else math.ceil(core_count / 4)
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    # Half of the free space is left to Ray's object store and to other trials.
    return min(worker_count, MAX_WORKER_COUNT, free_bytes // (2 * PREFETCH_FACTOR * batch_bytes))


@dataclass(frozen=True)
class _BatchDataset(Dataset[Any]):
    inputs: LoadInputs
    grades: np.ndarray
    weights: np.ndarray

    def __getitem__(self, key: tuple[np.ndarray, np.ndarray, int]) -> tuple[Any, ...]:
        rows, local_rows, seed = key
        return self.inputs(local_rows, seed), self.grades[rows], self.weights[rows]


@dataclass(frozen=True)
class TrainingDataset:
    inputs: LoadInputs
    grades: np.ndarray
    weights: np.ndarray
    worker_count: int = 0  # 0 loads in this process, which suits inputs that need no decoding
    part_count: int = 1  # of a batch; a data-parallel worker loads the inputs of its parts only

    @cached_property
    def _loader(self) -> DataLoader[Any]:
        return DataLoader(
            _BatchDataset(self.inputs, self.grades, self.weights),
            batch_size=None,
            sampler=[],
            num_workers=self.worker_count,
            prefetch_factor=PREFETCH_FACTOR if self.worker_count else None,
            persistent_workers=self.worker_count > 0,
            pin_memory=self.worker_count > 0 and torch.cuda.is_initialized(),
            # Forked workers share the crops, which spawned ones would each copy.
            multiprocessing_context="fork" if self.worker_count else None,
            generator=torch.Generator(),  # the global generator's state determines dropout
        )

    def load_batches(
        self, keys: Sequence[BatchKey], device: torch.device
    ) -> Iterator[list[Tensor]]:
        """Yields this worker's inputs, and the whole batch's grades and weights, for each key."""
        sampler: Any = self._loader.sampler
        sampler[:] = [(rows, select_local_rows(rows, self.part_count), seed) for rows, seed in keys]
        for inputs, *targets in self._loader:
            if isinstance(inputs, UnaugmentedBatch):
                inputs = augment_batch(*(tensor.to(device, non_blocking=True) for tensor in inputs))
            yield [tensor.to(device, non_blocking=True) for tensor in (inputs, *targets)]
