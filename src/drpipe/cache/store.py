"""A content-addressed store of immutable Zarr segments.

A segment is one Zarr array and a commit record, written last. The record holds the array's checksum
and is named by its own, so corruption of either is detected. A corrupt segment is dropped, and its
keys become missing.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import zarr
from upath import UPath

from drpipe.storage import is_local, list_children, write_atomic

FORMAT = 1
READ_THREAD_COUNT = 8
MAX_CACHED_RECORDS = 4096  # a run lists each store many times; 88,702 images make about 650 records
Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Segment:
    name: str  # of its record
    array: str
    checksum: str
    keys: list[str]
    notes: list[Any]  # small JSON values, one for each key, or none


def get_keys(segments: Iterable[Segment]) -> set[str]:
    return {key for segment in segments for key in segment.keys}


def pack_crops(crops: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(crops), np.uint8)


def unpack_crops(packed: np.ndarray, segment: Segment) -> list[bytes]:
    ends = np.cumsum([note["bytes"] for note in segment.notes])
    return [crop.tobytes() for crop in np.split(packed, ends[:-1])]


def _get_record_name(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()[:32] + ".json"


def _read_record(path: UPath) -> bytes:
    """A corrupt record is deleted, and raises FileNotFoundError."""
    if _get_record_name(record := path.read_bytes()) == path.name:
        return record
    if re.fullmatch("[0-9a-f]{32}", path.stem):  # any other file is the user's
        path.unlink()
    raise FileNotFoundError(str(path))


@lru_cache(MAX_CACHED_RECORDS)
def _parse_record(name: str, record: bytes) -> Segment:
    return Segment(name, **json.loads(record))


def _load_segment(path: UPath) -> Segment:
    return _parse_record(path.name, _read_record(path))


# An object's name is its checksum, so it is downloaded once.
_load_remote_segment = lru_cache(MAX_CACHED_RECORDS)(_load_segment)


def _get_zarr_store(path: UPath) -> Path | str:
    """Zarr parses a string as an fsspec URL, in which `::` chains file systems."""
    return Path(path.path) if is_local(path) else str(path)


def _compute_checksum(values: np.ndarray) -> str:
    hasher = hashlib.sha256(f"{values.dtype.str}{values.shape}".encode())
    hasher.update(np.ascontiguousarray(values).data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Store:
    directory: UPath

    @classmethod
    def from_digest(cls, workspace: UPath, kind: str, settings_digest: str) -> Self:
        return cls(workspace / "cache" / f"v{FORMAT}" / kind / settings_digest)

    def list_segments(self) -> list[Segment]:
        load = _load_segment if is_local(self.directory) else _load_remote_segment

        def load_if_present(path: UPath) -> Segment | None:
            with suppress(FileNotFoundError):  # corrupt, or dropped by a concurrent run
                return load(path)
            return None

        paths = list_children(self.directory, ".json")
        return list(filter(None, self._map_reads(load_if_present, paths)))

    def get_segment(self, name: str) -> Segment | None:
        """Bypasses the cache of parsed records, which would only grow on a worker."""
        with suppress(FileNotFoundError):
            return _parse_record.__wrapped__(name, _read_record(self.directory / name))
        return None

    def _map_reads(self, read: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
        """In order. A few reads run at once, which hides the latency of an object store."""
        with ThreadPoolExecutor(READ_THREAD_COUNT) as executor:
            for start in range(0, len(items), READ_THREAD_COUNT):
                yield from executor.map(read, items[start : start + READ_THREAD_COUNT])

    def find_missing(self, keys: Iterable[str]) -> list[str]:
        unique_keys = dict.fromkeys(keys)
        stored_keys = get_keys(self.list_segments()) if unique_keys else ()
        return [key for key in unique_keys if key not in stored_keys]

    def find_segments(self, keys: Iterable[str]) -> list[tuple[Segment, list[int]]]:
        """The segments that hold these keys, with the rows; each key at most once."""
        remaining_keys, matches = set(keys), []
        for segment in self.list_segments():
            if rows := [row for row, key in enumerate(segment.keys) if key in remaining_keys]:
                matches.append((segment, rows))
                remaining_keys.difference_update(segment.keys)
        return matches

    def write(self, keys: Sequence[str], values: np.ndarray, notes: Sequence[Any] = ()) -> None:
        array = f"{uuid.uuid4().hex}.zarr"
        fields = {"array": array, "checksum": _compute_checksum(values)}
        record = json.dumps(fields | {"keys": list(keys), "notes": list(notes)}).encode()
        zarr.create_array(
            _get_zarr_store(self.directory / array),
            data=values,
            chunks=tuple(max(1, length) for length in values.shape),
            compressors=None,  # JPEG and floating point do not compress
        )
        write_atomic(self.directory / _get_record_name(record), record)

    def read(self, segment: Segment) -> np.ndarray | None:
        """The segment's values. A damaged segment is dropped, and the result is None."""
        if (values := self.read_verified(segment)) is None:
            self.drop(segment)
        return values

    def read_rows(self, keys: Iterable[str]) -> Iterator[tuple[Segment, list[int], np.ndarray]]:
        """`find_segments` with each segment's values. Damaged ones are dropped and left out."""
        matches = self.find_segments(keys)
        arrays = self._map_reads(self.read, [segment for segment, _ in matches])
        for (segment, rows), values in zip(matches, arrays, strict=True):
            if values is not None:
                yield segment, rows, values

    def read_verified(self, segment: Segment) -> np.ndarray | None:
        """The segment's values, or None if they do not match its checksum."""
        # Zarr raises many types for damaged metadata, and none at all for a missing chunk.
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            array = zarr.open_array(_get_zarr_store(self.directory / segment.array), mode="r")
            values = np.asarray(array[...])
            if _compute_checksum(values) == segment.checksum:
                return values
        return None

    def drop(self, segment: Segment) -> None:
        with suppress(FileNotFoundError):
            (self.directory / segment.name).unlink()
            self.directory.fs.rm((self.directory / segment.array).path, recursive=True)


def list_stores(workspace: UPath, kind: str) -> list[Store]:
    return [
        Store(directory) for directory in list_children(workspace / "cache" / f"v{FORMAT}" / kind)
    ]
