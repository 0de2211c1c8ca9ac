"""Content hashes, cached so that unchanged files are not read again."""

import hashlib
import io
import time
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pandas as pd
from upath import UPath

from drpipe import progress
from drpipe.cache.batches import split_into_batches
from drpipe.compute import Compute
from drpipe.datasets.checksums import has_valid_checksum, serialize_table
from drpipe.sources.archives import list_archive_parts
from drpipe.sources.files import is_remote, map_reads, read_image, split_location
from drpipe.storage import write_atomic

INDEX_PATH = "catalogs/hashes.parquet"
THREAD_COUNT = 4
BATCH_SIZE = 32
MIN_PARALLEL_FILE_COUNT = 10_000  # from which workers hash local files too
# A file can change twice within the timestamp resolution, which is 2 s on FAT.
MIN_FILE_AGE_NS = 2_000_000_000
_COLUMNS = ["location", "stamp", "sha256", "bytes"]
Hashes = dict[str, tuple[str, int, str]]  # by location: SHA-256, size, and rejection reason


def hash_images(
    images: pd.DataFrame, workspace: UPath, compute: Compute | None = None
) -> pd.DataFrame:
    """Add `sha256` and `bytes` to the rows in use, and reject those that cannot be read. The
    workers of `compute` hash S3 objects and large sets, which then bypass the driver."""
    hash_index = read_hash_index(workspace)
    locations = images.loc[images["status"] == "used", "location"].tolist()
    # Before reading, so that the next run detects a concurrent change.
    stamps = get_file_stamps(locations)
    results = {
        location: (*entry[1:], "")
        for location, stamp in stamps.items()
        if (entry := hash_index.get(location)) and entry[0] == stamp
    }
    new_entries: dict[str, tuple] = {}
    try:
        if pending := [location for location in locations if location not in results]:
            advance = progress.track_progress("Hashing", len(pending))
            for batch in _hash_in_batches(pending, compute):
                results |= batch
                new_entries |= {
                    location: (stamps[location], sha256, size)
                    for location, (sha256, size, _) in batch.items()
                    if stamps[location] and sha256
                }
                advance(len(batch))
    finally:  # also after a failure, so that the next run does not download these again
        if new_entries:
            # The last concurrent writer wins; a lost entry only causes a file to be hashed again.
            _write_hash_index(workspace, hash_index | new_entries)
    hashes = pd.DataFrame(
        [results.get(location, ("", 0, "")) for location in images["location"].tolist()],
        columns=["sha256", "bytes", "reason"],
        index=images.index,
    )
    is_failed = hashes["reason"] != ""
    return images.assign(
        sha256=hashes["sha256"],
        bytes=hashes["bytes"],
        status=images["status"].mask(is_failed, "rejected"),
        reason=images["reason"].mask(is_failed, hashes["reason"]),
    )


def hash_files(locations: list[str]) -> dict[str, str]:
    """Each location's SHA-256, without the index; "" if the file cannot be read."""
    batches = _hash_in_batches(locations, None)
    return {location: row[0] for batch in batches for location, row in batch.items()}


def _hash_in_batches(locations: list[str], compute: Compute | None) -> Iterator[Hashes]:
    local = [location for location in locations if not is_remote(location)]
    if compute and len(local) >= MIN_PARALLEL_FILE_COUNT:
        for hashes in compute.map(_hash_local_files, split_into_batches(local)):
            # A file that only a worker cannot read must not be rejected.
            yield hashes | _hash_local_files([name for name, row in hashes.items() if not row[0]])
    else:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            yield from pool.map(_hash_local_files, split_into_batches(local, BATCH_SIZE))
    if remote := [location for location in locations if is_remote(location)]:
        yield from (compute.map if compute else map)(_hash_objects, split_into_batches(remote))


def _hash_local_files(locations: Sequence[str]) -> Hashes:
    return {location: _hash_file(location) for location in locations}


def _hash_objects(locations: Sequence[str]) -> Hashes:
    return dict(zip(locations, map_reads(_hash_file, locations), strict=True))


def _write_hash_index(workspace: UPath, hash_index: dict[str, tuple]) -> None:
    rows = [(location, *entry) for location, entry in hash_index.items()]
    write_atomic(workspace / INDEX_PATH, serialize_table(pd.DataFrame(rows, columns=_COLUMNS)))


def remove_from_hash_index(workspace: UPath, hashes: Set[str]) -> None:
    hash_index = read_hash_index(workspace)
    kept = {location: entry for location, entry in hash_index.items() if entry[1] not in hashes}
    if len(kept) < len(hash_index):
        _write_hash_index(workspace, kept)


def read_hash_index(workspace: UPath) -> dict[str, tuple]:
    """Each location's stamp, hash and size. Empty if the index fails its checksum."""
    try:
        data = (workspace / INDEX_PATH).read_bytes()
    except FileNotFoundError:
        return {}
    if not has_valid_checksum(data):
        return {}
    table = pd.read_parquet(io.BytesIO(data))
    return {
        row[0]: row[1:] for row in zip(*(table[name].tolist() for name in _COLUMNS), strict=True)
    }


def get_file_stamps(locations: list[str]) -> dict[str, str]:
    """Each location's stamp; "" if the file is missing or changed in the last `MIN_FILE_AGE_NS`."""
    cutoff_ns = time.time_ns() - MIN_FILE_AGE_NS

    @cache
    def format_stamp(path: str) -> str:
        try:
            stamps = [stamp for _, stamp in list_archive_parts(path)]
        except OSError:
            return ""
        # An ETag changes with the content, however recent the object is.
        is_reliable = all(isinstance(change, str) or change < cutoff_ns for _, _, change in stamps)
        return str(stamps) if is_reliable else ""

    return {location: format_stamp(split_location(location)[0]) for location in locations}


def _hash_file(location: str) -> tuple[str, int, str]:
    try:
        data = read_image(location)
    except OSError as error:
        return "", 0, f"unreadable: {error}"
    return hashlib.sha256(data).hexdigest(), len(data), ""
