import heapq

import numpy as np
import pytest
from upath import UPath

from drpipe.cache.batches import split_into_batches
from drpipe.cache.crops import CropCache
from drpipe.cache.store import pack_crops
from drpipe.imaging.preprocess import INSPECTION_VERSION


def compute_utilization(sizes, worker_count=64):
    """Each batch goes to the worker that is free first."""
    end_times = [0] * worker_count
    for size in sizes:
        heapq.heapreplace(end_times, end_times[0] + size)
    return sum(sizes) / (worker_count * max(end_times))


@pytest.mark.parametrize("key_count", [0, 1, 17, 2000, 35_126, 88_702])
def test_batches_partition_the_keys_and_64_workers_finish_together(key_count):
    batches = split_into_batches(keys := [*map(str, range(key_count))])
    assert [key for batch in batches for key in batch] == keys
    assert len(batches) < 700
    assert key_count < 30_000 or compute_utilization([*map(len, batches)]) > 0.94


def write_crops(directory, keys, segment_size):
    cache = CropCache(UPath(directory), 512)
    for batch in split_into_batches(keys, segment_size):
        crops = [key.encode() for key in batch]
        notes = [{"bytes": len(crop), "version": INSPECTION_VERSION} for crop in crops]
        cache.store.write(batch, pack_crops(crops), notes)
    return cache


def test_crop_batches_do_not_depend_on_the_names_of_segments(tmp_path):
    keys = [*map(str, range(700))]
    locations = dict.fromkeys(np.random.default_rng(0).permutation(keys)[:600].tolist(), "")
    first, second = (
        list(write_crops(tmp_path / name, keys, 100).list_batches(locations)) for name in "ab"
    )
    assert [list(batch.locations) for batch in first] == [list(b.locations) for b in second]
    assert sorted(key for batch in first for key in batch.locations) == sorted(locations)
    assert max(len(batch.locations) for batch in first) <= 16
    assert first[-1].load() == {key: key.encode() for key in first[-1].locations}
