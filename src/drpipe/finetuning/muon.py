"""Muon: momentum whose update of each weight matrix is orthogonalised."""

from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, [(3.4445, -4.775, 2.0315)]
ADAMW_UPDATE_RMS = 0.2  # matching it lets both optimisers share a learning rate


def is_weight_matrix(parameter: Tensor) -> bool:
    """False for biases, norms, depthwise kernels, embeddings and the first and last layers."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= 8


class Muon(torch.optim.Optimizer):
    """torch's and timm's own classes orthogonalise in bfloat16, which most CPUs only emulate."""

    def __init__(self, parameters: list[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            update = zeropower_via_newtonschulz(
                direction.flatten(1),
                NEWTON_SCHULZ_STEPS,
                NEWTON_SCHULZ_COEFFICIENTS,
                dtype=torch.float32,
            )
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=step_size)
