"""Splits keys into one batch per task.

The sizes do not depend on the number of workers, since a batch may affect a network's rounding."""

from collections.abc import Sequence

TAIL_TASK_COUNT = 128  # a batch takes at most this share of the remaining keys: 2 for 64 workers


def choose_batch_size(key_count: int, remaining_count: int) -> int:
    """Small enough for frequent progress updates and commits, and large enough to amortize the
    overhead of the scheduler and the store. The last batches shrink, so workers finish together."""
    return min(256, max(16, key_count // 48), max(32, remaining_count // TAIL_TASK_COUNT))


def split_into_batches(keys: Sequence[str], batch_size: int | None = None) -> list[Sequence[str]]:
    batches, start = [], 0
    while start < len(keys):
        end = start + (batch_size or choose_batch_size(len(keys), len(keys) - start))
        batches.append(keys[start:end])
        start = end
    return batches
