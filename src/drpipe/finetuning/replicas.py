"""Data parallelism over workers, and over a CPU's cores, which small convolutions leave idle."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from drpipe.finetuning import collectives
from drpipe.networks.encoder import Encoder, share_tensors
from drpipe.networks.spec import TrainerSpec


def count_parts(spec: TrainerSpec, device: torch.device) -> int:
    """Into how many parts a batch is split, over all workers."""
    replicas = getattr(spec, "replicas", None) if device.type == "cpu" else None
    return replicas or collectives.count_workers()


def set_training_mode(network: nn.Module, is_training: bool) -> None:
    """Frozen layers keep their batch statistics."""
    network.train(is_training)
    for module in network.modules():
        if any(not parameter.requires_grad for parameter in module.parameters(recurse=False)):
            module.eval()


def _start_threads(thread_count: int) -> ThreadPoolExecutor:
    """Threads that divide this thread's cores among them."""
    core_count, barrier = torch.get_num_threads(), Barrier(thread_count)

    def configure_thread(_: int) -> None:
        torch.get_num_threads()  # a thread's first call applies the process's default
        torch.set_num_threads(core_count // thread_count)
        barrier.wait()

    list((executor := ThreadPoolExecutor(thread_count)).map(configure_thread, range(thread_count)))
    torch.set_num_threads(core_count)  # each call also sets that default
    return executor


class Replicas:
    """Computes an encoder's pooled features in `count` parts of a batch, each on its own thread.

    As in `DataParallel`, each part has its own batch norm statistics, and the first one's are
    tracked. The parts depend neither on the number of cores nor on that of workers.

    A single GPU does not split its batch, so several GPUs synchronise their statistics."""

    def __init__(self, encoder: Encoder, size: int, count: int, dtype: torch.dtype) -> None:
        self.encoder, self.dtype = encoder, dtype
        self.parameters = [weight for weight in encoder.trunk.parameters() if weight.requires_grad]
        self.device, self.replicas = encoder.mean.device, []
        template = share_tensors(encoder).eval()
        template.head = nn.Identity()
        if self.device.type == "cuda":
            template = convert_sync_batchnorm(template).eval()
        elif dtype == torch.float32:  # autocast does not apply to the compiled layers
            from drpipe.finetuning.frozen_prefix import compile_frozen_prefix

            template = compile_frozen_prefix(
                template, size, max(1, torch.get_num_threads() // count)
            )
        for index in collectives.select_local_parts(count):
            replica = share_tensors(template)
            for layer in replica.modules() if index else ():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.track_running_stats = False
            self.replicas.append(replica)
        self.map_parts: Callable[..., Iterator[Any]] = map
        if self.device.type == "cpu":  # a GPU has one autograd thread, which `backward` occupies
            self.map_parts = _start_threads(min(count, torch.get_num_threads())).map

    def compute_parts(self, images: Tensor, needs_gradients: bool) -> list[Tensor]:
        def compute_part(replica: Encoder, part: Tensor) -> Tensor:
            if replica.training != self.encoder.training:
                set_training_mode(replica, self.encoder.training)
            is_half = self.dtype != torch.float32
            autocast = torch.autocast(self.device.type, self.dtype, enabled=is_half)
            with autocast, torch.set_grad_enabled(needs_gradients):
                return replica(part)

        parts = images.tensor_split(min(len(images), len(self.replicas)))
        return list(self.map_parts(compute_part, self.replicas, parts))

    def __call__(self, images: Tensor) -> Tensor:
        """Takes this worker's images, and returns the features of the whole batch."""
        if not torch.is_grad_enabled():
            parts = self.compute_parts(images, needs_gradients=False)
            return torch.cat(collectives.gather_rows(torch.cat(parts)))
        return _ThreadedPass.apply(self, images, *self.parameters)


class _ThreadedPass(torch.autograd.Function):
    """Autograd would run the parts' backward passes one after another."""

    @staticmethod
    def forward(context: Any, replicas: Replicas, images: Tensor, *_parameters: Tensor) -> Tensor:
        context.replicas, context.parts = replicas, replicas.compute_parts(images, True)
        by_worker = collectives.gather_rows(torch.cat(context.parts))
        context.row_counts = [len(features) for features in by_worker]
        return torch.cat(by_worker)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def differentiate(part: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            parameters = context.replicas.parameters
            return torch.autograd.grad(part, parameters, gradient, allow_unused=True)

        parts, context.parts = context.parts, None
        local_gradient = gradients[0].split(context.row_counts)[collectives.get_rank()]
        split = local_gradient.split([len(part) for part in parts])
        by_part = list(context.replicas.map_parts(differentiate, parts, split))
        used = [[term for term in terms if term is not None] for terms in by_part]
        sums = iter(collectives.sum_in_order(used))
        return None, None, *(None if term is None else next(sums) for term in by_part[0])
