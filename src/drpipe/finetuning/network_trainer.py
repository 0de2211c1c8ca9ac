"""Trains a network on grades, and validates it after each epoch."""

import copy
import math
import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from drpipe.errors import InputError
from drpipe.finetuning.collectives import broadcast_number, broadcast_state, count_workers
from drpipe.finetuning.data_loading import BatchKey, TrainingDataset
from drpipe.finetuning.replicas import Replicas, count_parts
from drpipe.finetuning.sampling import sample_epoch
from drpipe.finetuning.trainer import DIVERGENCE_MESSAGE, BaseTrainer, compute_ranking_qwk
from drpipe.networks.spec import FineTuned, TrainerSpec

WARMUP_SHARE, DECAY_SHARE = 0.03, 2 / 3  # of the trapezoid schedule


class Trainer(BaseTrainer):
    """With `spec.early_stopping`, `best_state` has the lowest validation loss. Otherwise it is the
    latest."""

    spec: TrainerSpec
    deadline = math.inf  # a value of `time.monotonic()` after which no batch starts

    @cached_property
    def _replicas(self) -> Replicas | None:
        spec = self.spec
        if isinstance(spec, FineTuned) and (
            count_workers() > 1 or (spec.replicas and self.device.type == "cpu")
        ):
            return Replicas(self.network, spec.size, count_parts(spec, self.device), self.dtype)
        return None

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        if self._replicas:
            return self.network.head(self._replicas(inputs))
        return super()._compute_outputs(inputs)

    def _compute_learning_rate(self, elapsed_epochs: float) -> float:
        if self.spec.schedule == "cosine":
            return super()._compute_learning_rate(elapsed_epochs)
        if self.spec.schedule == "trapezoid":
            share = elapsed_epochs / self.spec.epochs
            factor = min(0.05 + share / WARMUP_SHARE, 1, (1 - share) / DECAY_SHARE)
            return self.spec.learning_rate * factor
        is_stalled = self.losses[1:] >= np.minimum.accumulate(self.losses)[:-1]
        return float(self.spec.learning_rate * 0.5 ** (is_stalled.sum() // 2))

    def _list_batch_keys(self, grades: np.ndarray, epoch: int) -> list[BatchKey]:
        if not (self.spec.epoch_size or self.spec.resample):
            return super()._list_batch_keys(grades, epoch)
        batches = self._split_into_batches(sample_epoch(grades, self.spec, epoch, self.seed))
        # A row may repeat within the epoch, so each batch has its own augmentation seed.
        return [(batch, step) for step, batch in enumerate(batches, epoch * len(batches))]

    def _is_stop_due(self, step: int) -> bool:
        if step == self.spec.max_steps:
            return True
        return self.deadline < math.inf and bool(
            broadcast_number(time.monotonic() >= self.deadline)
        )

    def _sum_losses(self, outputs: Tensor, grades: Tensor, weights: Tensor) -> Tensor:
        if self.spec.loss == "regression":
            return (mse_loss(outputs[:, 0], grades.float(), reduction="none") * weights).sum()
        return (cross_entropy(outputs, grades, reduction="none") * weights).sum()

    def _compute_loss(self, inputs: Tensor, grades: Tensor, weights: Tensor) -> Tensor:
        return self._sum_losses(self._compute_outputs(inputs), grades, weights)

    @torch.no_grad()
    def validate(self, dataset: TrainingDataset) -> tuple[float, float]:
        """Returns the loss and the QWK."""
        broadcast_state(self.network.eval())  # only rank 0 tracks batch norm statistics
        rows = np.arange(len(dataset.grades))
        batch_count = math.ceil(len(rows) * self.microbatch_count / self.spec.batch_size)
        keys = [(batch, 0) for batch in np.array_split(rows, batch_count)]
        for inputs, *_ in dataset.load_batches(keys[len(self.validation_outputs) :], self.device):
            self.validation_outputs.append(self._compute_outputs(inputs))
            self._checkpoint_if_due()
        outputs = torch.cat(self.validation_outputs).cpu()
        grades, weights = map(torch.tensor, (dataset.grades, dataset.weights))
        loss = broadcast_number(float(self._sum_losses(outputs, grades, weights) / weights.sum()))
        if not math.isfinite(loss):
            raise InputError(DIVERGENCE_MESSAGE)
        if self.spec.loss != "regression":
            outputs = outputs.softmax(1) @ torch.arange(float(outputs.shape[1]))[:, None]
        return loss, compute_ranking_qwk(outputs[:, 0].numpy(), dataset.grades)

    def _is_finished(self) -> bool:
        if self.stopped_step:
            return not self.training_losses  # which are cleared after validation
        stalled_epochs = len(self.losses) - 1 - int(np.argmin(self.losses)) if self.losses else 0
        is_stalled = self.spec.early_stopping and stalled_epochs >= self.spec.patience
        return len(self.losses) >= self.spec.epochs or is_stalled

    def _finish_epoch(self, training: TrainingDataset, validation: TrainingDataset) -> None:
        loss, qwk = self.validate(validation)
        if loss < min(self.losses, default=math.inf) or not self.spec.early_stopping:
            self.best_state = copy.deepcopy(self.network.state_dict())
        epoch_size = self.spec.count_epoch_images(len(training.grades))
        keys = self._list_batch_keys(training.grades, len(self.losses))[: len(self.training_losses)]
        self.learning_curve.append(
            {
                "images": len(self.losses) * epoch_size + sum(len(rows) for rows, _ in keys),
                "training_loss": float(torch.stack(self.training_losses).mean()),
                "validation_loss": loss,
                "validation_qwk": qwk,
            }
        )
        self.losses.append(loss)
        self.training_losses, self.validation_outputs = [], []

    def train_batches(
        self, training: TrainingDataset, validation: TrainingDataset, stop_epoch: float = math.inf
    ) -> Iterator[float]:
        """Yields the number of elapsed epochs after each batch."""
        while not self._is_finished() and len(self.losses) < stop_epoch:
            if not self.stopped_step:
                yield from self._train_remaining_batches(training, len(self.losses))
            self._finish_epoch(training, validation)
