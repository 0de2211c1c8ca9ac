"""Checksummed files of training state."""

import hashlib
import io
from typing import Any

import torch
from upath import UPath

from drpipe.finetuning.collectives import broadcast_bytes, get_rank
from drpipe.storage import write_atomic

CHECKSUM_BYTES = 32


def save_checkpoint(path: UPath, state: Any) -> None:
    torch.save(state, buffer := io.BytesIO())
    write_atomic(path, hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue())


def load_checkpoint(path: UPath) -> Any:
    """None if the file is missing or corrupt. Rank 0 reads it, so that all workers agree."""
    data = broadcast_bytes(path.read_bytes() if not get_rank() and path.exists() else b"")
    checksum, payload = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    return torch.load(io.BytesIO(payload), "cpu", weights_only=True)
