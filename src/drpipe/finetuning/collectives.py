"""Communication among the workers that train one network, through torch's default process group.

Without a process group, this process is the only worker."""

import math

import numpy as np
import torch
from torch import Tensor, distributed, nn


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count_workers() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def select_local_parts(part_count: int) -> list[int]:
    """The consecutive indices of the parts that this worker computes."""
    return np.array_split(np.arange(part_count), count_workers())[get_rank()].tolist()


def select_local_rows(rows: np.ndarray, part_count: int) -> np.ndarray:
    """This worker's share of a batch, which must have at least one row for each worker."""
    parts = np.array_split(rows, min(len(rows), part_count))
    return np.concatenate([parts[index] for index in select_local_parts(len(parts))])


def _get_device() -> str:
    return "cuda" if distributed.get_backend() == "nccl" else "cpu"


def _gather_tensors(tensor: Tensor) -> list[Tensor]:
    tensors = [torch.empty_like(tensor) for _ in range(count_workers())]
    distributed.all_gather(tensors, tensor)
    return tensors


def _gather_row_counts(rows: Tensor) -> list[int]:
    return torch.cat(_gather_tensors(torch.tensor([len(rows)], device=rows.device))).tolist()


def gather_rows(rows: Tensor) -> list[Tensor]:
    """Each worker's matrix, by rank. Their row counts may differ."""
    if count_workers() == 1:
        return [rows]
    counts = _gather_row_counts(rows)
    padded = _gather_tensors(nn.functional.pad(rows, (0, 0, 0, max(counts) - len(rows))))
    return [matrix[:count] for matrix, count in zip(padded, counts, strict=True)]


def sum_in_order(parts: list[list[Tensor]]) -> list[Tensor]:
    """Sums each tensor over all workers' `parts`, from the first part to the last.

    `all_reduce` would associate the terms, and so round them, by the number of workers. Here each
    worker sums one slice of every part, and the slices are then gathered."""
    if (worker_count := count_workers()) == 1:
        return [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
    rows = torch.stack([torch.cat([tensor.flatten() for tensor in part]) for part in parts])
    length, counts = rows.shape[1], _gather_row_counts(rows)
    width = math.ceil(length / worker_count)
    slices = nn.functional.pad(rows, (0, width * worker_count - length)).split(width, dim=1)
    terms = rows.new_empty(sum(counts), width)
    distributed.all_to_all_single(terms, torch.cat(slices), counts, [len(rows)] * worker_count)
    total = torch.cat(_gather_tensors(sum(terms[1:], terms[0])))[:length]
    sums = total.split([tensor.numel() for tensor in parts[0]])
    return [flat.view(tensor.shape) for flat, tensor in zip(sums, parts[0], strict=True)]


def _broadcast_tensor(tensor: Tensor) -> Tensor:
    distributed.broadcast(result := tensor.to(_get_device()).contiguous(), 0)
    return result


def broadcast_number(value: float) -> float:
    """Rank 0's `value`. Workers that decide by different values would wait for each other."""
    if count_workers() == 1:
        return value
    return _broadcast_tensor(torch.tensor([value], dtype=torch.float64)).item()


def broadcast_bytes(data: bytes) -> bytes:
    """Rank 0's `data`."""
    if count_workers() == 1:
        return data
    if not (length := int(broadcast_number(len(data)))):
        return b""
    buffer = torch.frombuffer(bytearray(length if get_rank() else data), dtype=torch.uint8)
    return _broadcast_tensor(buffer).cpu().numpy().tobytes()


def broadcast_state(network: nn.Module) -> None:
    """Overwrites `network`'s parameters and buffers with rank 0's."""
    if count_workers() > 1:
        for tensor in network.state_dict().values():
            tensor.copy_(_broadcast_tensor(tensor))
