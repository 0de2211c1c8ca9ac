"""Locations: strings that name a file, or a member of an archive or shard, from any process."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import quote, unquote_to_bytes

from drpipe.errors import StorageError, make_printable
from drpipe.imaging.decode import MAX_FILE_BYTES
from drpipe.sources.archives import list_archive_parts, open_archive
from drpipe.sources.filesystems import get_filesystem, is_url
from drpipe.sources.s3 import SCHEME, MetadataCache, cache_metadata, get_metadata_cache
from drpipe.sources.shards import is_parquet, open_shard

Item = TypeVar("Item")
Result = TypeVar("Result")
THREAD_COUNT = 8
_FIRST_READ_BYTES = 32 << 20  # a smaller file takes one request, without a query for its size
_MEMBER_SEPARATOR = "//"
# For a path that is not UTF-8, which Parquet cannot hold, or an S3 key with `_MEMBER_SEPARATOR`.
_QUOTED_PREFIX = "quoted:"


def make_location(absolute_path: str, member: str | None = None) -> str:
    has_separator = _MEMBER_SEPARATOR in absolute_path.removeprefix(SCHEME)
    if has_separator or make_printable(absolute_path) != absolute_path:
        absolute_path = _QUOTED_PREFIX + quote(os.fsencode(absolute_path)).replace("//", "/%2F")
    return absolute_path if member is None else absolute_path + _MEMBER_SEPARATOR + member


def split_location(location: str) -> tuple[str, str]:
    """The file or object, and the member within it ("" for a plain file)."""
    path, _, member = location.removeprefix(SCHEME).partition(_MEMBER_SEPARATOR)
    if location.startswith(SCHEME):
        return SCHEME + path, member
    if path.startswith(_QUOTED_PREFIX):
        path = os.fsdecode(unquote_to_bytes(path.removeprefix(_QUOTED_PREFIX)))
    return path, member


def is_remote(location: str) -> bool:
    return is_url(split_location(location)[0])


def get_file_size(location: str) -> int:
    path, member = split_location(location)
    if member and is_parquet(path):
        return len(open_shard(path).read(member))
    if member:
        try:
            return open_archive(path).zip.getinfo(member).file_size
        except KeyError:
            raise OSError("no longer in the archive") from None
    return get_filesystem(path).get_size(path)


def _check_size(location: str, max_bytes: int) -> int:
    if (size := get_file_size(location)) > max_bytes:
        raise OSError(f"the file has {size / 2**20:,.0f} MB, over the {max_bytes >> 20} MB limit")
    return size


def _require_unchanged(path: str) -> None:
    """Cached metadata of a replaced archive makes its members appear damaged."""
    cached_parts = list_archive_parts(path)
    with cache_metadata(MetadataCache()):
        if list_archive_parts(path) != cached_parts:
            raise StorageError(f"{path} changed during the run. Run the command again.")


def read_file(location: str, max_bytes: int) -> bytes:
    """The whole content, or an OSError whose message is the rejection reason."""
    path, member = split_location(location)
    try:
        if member:
            return _read_member(location, max_bytes)
        filesystem, length = get_filesystem(path), min(_FIRST_READ_BYTES, max_bytes + 1)
        data = filesystem.read_range(path, 0, length)
        if len(data) == length and (size := _check_size(location, max_bytes)) > length:
            data += filesystem.read_range(path, length, size - length)
        return data
    except OSError as error:
        if error.strerror:
            raise type(error)(error.strerror.lower()) from error
        raise


@cache_metadata()
def _read_member(location: str, max_bytes: int) -> bytes:
    path, member = split_location(location)
    try:
        _check_size(location, max_bytes)
        return (open_shard(path) if is_parquet(path) else open_archive(path)).read(member)
    except OSError:
        _require_unchanged(path)
        raise


def read_image(location: str) -> bytes:
    return read_file(location, MAX_FILE_BYTES)


def share_metadata(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`function` with one metadata cache for all its calls, from any thread."""
    cache = get_metadata_cache()

    def call_function(item: Item) -> Result:
        with cache_metadata(cache):
            return function(item)

    return call_function


def map_reads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Concurrent calls, which hide the latency of requests."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(share_metadata(function), items))


@contextmanager
def prefetch_images(locations: Iterable[str]) -> Iterator[Iterator[Future[bytes]]]:
    """A future for each location, in order. At most `THREAD_COUNT` run ahead of the consumer.

    A context manager: the garbage collector may finalize an abandoned generator in fsspec's
    I/O thread, where waiting for the reads would deadlock.
    """
    read = share_metadata(read_image)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:

        def submit_reads() -> Iterator[Future[bytes]]:
            futures = deque[Future[bytes]]()
            for location in locations:
                futures.append(pool.submit(read, location))
                if len(futures) > THREAD_COUNT:
                    yield futures.popleft()
            yield from futures

        yield submit_reads()
