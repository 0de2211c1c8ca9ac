import numpy as np
import pytest
from upath import UPath

from drpipe.cache.store import Store


@pytest.fixture
def store(tmp_path):
    store = Store(UPath(tmp_path))
    store.write(["a", "b"], np.arange(6, dtype=np.float32).reshape(2, 3))
    return store


def test_write_and_read_round_trip(store):
    [(segment, rows)] = store.find_segments(["b", "z"])
    assert store.read(segment)[rows].tolist() == [[3, 4, 5]]
    assert store.find_missing(["a", "z", "z"]) == ["z"]


def test_a_segment_counts_only_once_its_record_is_written(store, tmp_path):
    next(tmp_path.glob("*.json")).unlink()
    assert store.find_missing(["a"]) == ["a"]


def test_a_missing_chunk_is_not_read_as_zeros(store, tmp_path):
    next(tmp_path.glob("*.zarr/c/0/0")).unlink()
    assert store.read(store.list_segments()[0]) is None
    assert store.find_missing(["a"]) == ["a"]


@pytest.mark.parametrize("seed", range(40))
def test_no_flipped_bit_gives_wrong_values(store, tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = rng.choice(sorted(path for path in tmp_path.rglob("*") if path.is_file()))
    data = bytearray(path.read_bytes())
    data[rng.integers(len(data))] ^= 1 << rng.integers(8)
    path.write_bytes(data)
    results = [store.read(segment) for segment in store.list_segments()]
    if any(values is not None for values in results):
        assert results[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    else:
        assert store.find_missing(["a", "b"]) == ["a", "b"]


def test_a_record_that_is_corrupted_after_a_listing_is_dropped(store, tmp_path):
    [segment] = store.list_segments()
    assert store.get_segment(segment.name) == segment
    (tmp_path / segment.name).write_text("{}")
    assert (store.list_segments(), store.get_segment(segment.name)) == ([], None)


def test_a_remote_record_is_downloaded_once(tmp_path, monkeypatch):
    store = Store(UPath(f"memory://{tmp_path.name}"))
    for key in "ab":
        store.write([key], np.zeros(1))
    first, second = store.list_segments()
    monkeypatch.setattr("drpipe.cache.store._read_record", lambda _: pytest.fail("downloaded"))
    assert store.list_segments() == [first, second]
    store.drop(first)
    assert store.list_segments() == [second]
