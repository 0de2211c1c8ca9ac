"""The training loop of every network, on a CPU or CUDA."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from upath import UPath

from drpipe.evaluation.statistics import compute_confusion, compute_qwk
from drpipe.finetuning.checkpoints import load_checkpoint, save_checkpoint
from drpipe.finetuning.collectives import count_workers, get_rank
from drpipe.finetuning.data_loading import BatchKey, TrainingDataset
from drpipe.finetuning.muon import Muon, is_weight_matrix
from drpipe.finetuning.replicas import set_training_mode
from drpipe.networks.devices import activate_device, get_precision
from drpipe.networks.spec import OptimizerSpec

DIVERGENCE_MESSAGE = "The network's training diverged. Lower its `learning_rate`."
# A kill loses this interval and the batch in progress, which together stay under 5 minutes.
CHECKPOINT_SECONDS = 180.0


def compute_ranking_qwk(scores: np.ndarray, grades: np.ndarray) -> float:
    """With cut points that give each grade its true share, so that nothing is fitted."""
    ranks = np.searchsorted(np.sort(scores), scores)
    confusion = compute_confusion(grades, np.sort(grades)[ranks], grades.max() + 1)
    return float(np.nan_to_num(compute_qwk(confusion)))


class BaseTrainer(ABC):
    """Trains `network` epoch by epoch. An interrupted run resumes from `checkpoint_path`, and gives
    the same result as an uninterrupted one."""

    def __init__(
        self, network: Any, spec: OptimizerSpec, seed: int, checkpoint_path: UPath
    ) -> None:
        self.device, self.dtype = activate_device(), getattr(torch, get_precision())
        self.network = network.to(self.device, memory_format=torch.channels_last)
        self.spec, self.seed, self.checkpoint_path = spec, seed, checkpoint_path
        network.head.raw = True
        on_gpu = self.device.type == "cuda"
        torch.backends.cudnn.benchmark = on_gpu  # faster, since input shapes repeat
        self.parameters = [weight for weight in network.parameters() if weight.requires_grad]
        uses_muon = getattr(spec, "optimiser", None) == "muon"
        others = [w for w in self.parameters if not (uses_muon and is_weight_matrix(w))]
        self.optimisers: dict[str, torch.optim.Optimizer] = {
            "optimiser": torch.optim.AdamW(
                others, weight_decay=spec.weight_decay, fused=on_gpu or None
            )
        }
        if uses_muon and (matrices := [*filter(is_weight_matrix, self.parameters)]):
            self.optimisers["muon"] = Muon(matrices, spec.weight_decay)
        # Unscaled gradients underflow in float16.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.losses: list[float] = []
        self.learning_curve: list[dict[str, float]] = []
        self.stopped_step: int | None = None  # set if training ended before its schedule did
        self.best_state: dict[str, Tensor] = {}
        self.microbatch_count = 1  # doubled until a microbatch fits the device's memory
        # The position within the epoch: a loss for each finished batch, and the generator's state.
        self.training_losses: list[Tensor] = []
        self.validation_outputs: list[Tensor] = []
        self.rng_states: dict[str, Tensor] = {}
        self.is_resumed = (state := load_checkpoint(checkpoint_path)) is not None
        if self.is_resumed:
            self._restore_state(state)
        self.checkpoint_time = time.monotonic()

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        # `param_groups` holds `fused`, which depends on the device that resumes.
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state[name]["state"]})
        self.learning_curve, self.stopped_step = state.get("curve", []), state.get("stopped_step")
        self.losses, self.best_state = state["losses"], state["best"]
        if "rng_states" in state:  # drpipe 0.1.0 saved only between epochs
            self.scaler.load_state_dict(state["scaler"])
            self.rng_states = state["rng_states"]
            self.training_losses = list(state["training_losses"].to(self.device))
            if count_workers() == 1 or state["pieces"] == 1:  # several use no microbatches
                self.microbatch_count = state["pieces"]
                self.validation_outputs = [*(o.to(self.device) for o in state.get("outputs", ()))]

    def _save_state(self) -> None:
        generator = torch.cuda if self.device.type == "cuda" else torch
        state = {
            "network": self.network.state_dict(),
            **{name: optimiser.state_dict() for name, optimiser in self.optimisers.items()},
            "scaler": self.scaler.state_dict(),
            "losses": self.losses,
            "best": self.best_state,
            "pieces": self.microbatch_count,
            "rng_states": {self.device.type: generator.get_rng_state()},
            "training_losses": torch.tensor(self.training_losses),
            "outputs": self.validation_outputs,
            "curve": self.learning_curve,
            "stopped_step": self.stopped_step,
        }
        save_checkpoint(self.checkpoint_path, state)

    def describe_validation(self) -> str:
        curve = self.learning_curve
        return f"validation QWK {curve[-1]['validation_qwk']:.3f}" if curve else ""

    def _checkpoint_if_due(self) -> None:
        if not get_rank() and time.monotonic() - self.checkpoint_time >= CHECKPOINT_SECONDS:
            self._save_state()
            self.checkpoint_time = time.monotonic()

    def _seed_epoch(self, epoch: int) -> None:
        torch.manual_seed(self.seed * 1000 + epoch)
        if self.training_losses and self.device.type in self.rng_states:
            generator = torch.cuda if self.device.type == "cuda" else torch
            generator.set_rng_state(self.rng_states[self.device.type])

    def _compute_learning_rate(self, elapsed_epochs: float) -> float:
        warmup_factor = min(1.0, 0.05 + 2 * elapsed_epochs)
        factor = warmup_factor * (1 + math.cos(math.pi * elapsed_epochs / self.spec.epochs)) / 2
        return self.spec.learning_rate * factor

    def _compute_outputs(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.network(inputs)

    @abstractmethod
    def _compute_loss(self, inputs: Tensor, grades: Tensor, weights: Tensor) -> Tensor:
        """Summed over the batch."""

    def _compute_gradients(self, batch: list[Tensor]) -> Tensor:
        while True:
            for parameter in self.parameters:
                parameter.grad = None
            total_loss = torch.zeros((), device=self.device)
            try:
                parts = (tensor.tensor_split(self.microbatch_count) for tensor in batch)
                for microbatch in zip(*parts, strict=True):
                    loss = self._compute_loss(*microbatch) / len(batch[1])
                    self.scaler.scale(loss).backward()
                    total_loss += loss.detach()
                return total_loss
            except torch.OutOfMemoryError:
                if count_workers() > 1 or len(batch[0]) < 4 * self.microbatch_count:
                    raise
                self.microbatch_count *= 2

    def _train_batch(self, batch: list[Tensor], learning_rate: float) -> Tensor:
        loss = self._compute_gradients(batch)
        for optimiser in self.optimisers.values():
            self.scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        for optimiser in self.optimisers.values():
            optimiser.param_groups[0]["lr"] = learning_rate
            self.scaler.step(optimiser)
        self.scaler.update()
        return loss

    def train_epoch(self, dataset: TrainingDataset, epoch: int) -> float:
        """Returns the mean training loss."""
        deque(self._train_remaining_batches(dataset, epoch), maxlen=0)
        losses, self.training_losses = self.training_losses, []
        return float(torch.stack(losses).mean())

    def _split_into_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(rows, max(1, len(rows) // self.spec.batch_size))

    def _list_batch_keys(self, grades: np.ndarray, epoch: int) -> list[BatchKey]:
        rows = np.random.default_rng([self.seed, epoch]).permutation(len(grades))
        return [(batch, epoch) for batch in self._split_into_batches(rows)]

    def _is_stop_due(self, step: int) -> bool:
        return False

    def _train_remaining_batches(self, dataset: TrainingDataset, epoch: int) -> Iterator[float]:
        """Yields the number of elapsed epochs after each batch."""
        self._seed_epoch(epoch)
        set_training_mode(self.network, True)
        keys, start = self._list_batch_keys(dataset.grades, epoch), len(self.training_losses)
        for index, batch in enumerate(dataset.load_batches(keys[start:], self.device), start):
            learning_rate = self._compute_learning_rate(epoch + index / len(keys))
            self.training_losses.append(self._train_batch(batch, learning_rate))
            if self._is_stop_due(step := epoch * len(keys) + index + 1):
                self.stopped_step = step
                return
            self._checkpoint_if_due()
            yield epoch + (index + 1) / len(keys)
