"""Objects in S3, presented as files and directories.

Only a missing key is an OSError. Any other failure is a StorageError, which no caller records as
a property of the image.
"""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import fsspec

from drpipe.errors import InputError, StorageError
from drpipe.storage import S3_ADVICE, get_s3_error_code, prepare_s3_access, refuse_url_credentials

SCHEME = "s3://"
ObjectStamp = tuple[int, int, str]  # size, modification time in seconds, ETag


class MissingBucketError(StorageError):
    exit_code = InputError.exit_code


@dataclass
class MetadataCache:
    stamps: dict[str, ObjectStamp | None] = field(default_factory=dict)  # None if missing
    # Each listed directory's entries, as pairs of a name and whether it is a directory.
    entries: dict[str, set[tuple[str, bool]]] = field(default_factory=dict)


_active_cache: ContextVar[MetadataCache | None] = ContextVar("metadata_cache", default=None)
_connection_lock = threading.Lock()


def get_metadata_cache() -> MetadataCache:
    """The cache of the enclosing `cache_metadata` block, or an empty one."""
    return _active_cache.get() or MetadataCache()


@contextmanager
def cache_metadata(cache: MetadataCache | None = None) -> Iterator[None]:
    """Within this block a prefix is listed once, and that listing answers metadata queries.

    Nothing outlives the block, so a long-lived worker detects an object that was replaced.
    """
    token = _active_cache.set(cache or get_metadata_cache())
    try:
        yield
    finally:
        _active_cache.reset(token)


@lru_cache(maxsize=1)
def _create_client(process_id: int, settings: frozenset[tuple[str, str]]) -> Any:
    """The arguments are the cache key. fsspec's own cache holds a client for each thread."""
    return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)


@contextmanager
def _connect(url: str) -> Iterator[Any]:
    """Yields the s3fs client, and translates the errors of requests about `url`."""
    prepare_s3_access(url)
    settings = frozenset((name, os.environ[name]) for name in os.environ if name[:4] == "AWS_")
    try:
        with _connection_lock:
            client = _create_client(os.getpid(), settings)
        yield client
    except Exception as error:  # the S3 client's errors share no base class
        code = get_s3_error_code(error)
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError("no such object") from error
        if code == "NoSuchBucket":
            raise MissingBucketError(
                f"Cannot read {url}: there is no bucket of that name. {S3_ADVICE}"
            ) from error
        _create_client.cache_clear()  # the next run loads the credentials again
        raise StorageError(
            f"Cannot read {url} on {socket.gethostname()}: {code or type(error).__name__}: "
            f"{str(getattr(error, 'strerror', None) or error).rstrip('.')}. {S3_ADVICE}"
        ) from error


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return bucket, key


def _list_objects(prefix: str) -> dict[str, ObjectStamp]:
    """One request for each 1,000 keys. s3fs's `find` takes time quadratic in the directories."""
    bucket, key = _split_url(prefix)
    stamps: dict[str, ObjectStamp] = {}
    parameters = {"Bucket": bucket, "Prefix": key}
    while True:
        with _connect(prefix) as client:
            page = client.call_s3("list_objects_v2", **parameters)
        for item in page.get("Contents", ()):
            stamp = item["Size"], int(item["LastModified"].timestamp()), item["ETag"]
            stamps[f"{SCHEME}{bucket}/{item['Key']}"] = stamp
        if not page.get("IsTruncated"):
            return stamps
        parameters["ContinuationToken"] = page["NextContinuationToken"]


def _request_stamp(url: str) -> ObjectStamp | None:
    bucket, key = _split_url(url)
    try:
        with _connect(url) as client:
            head = client.call_s3("head_object", Bucket=bucket, Key=key) if key else None
    except FileNotFoundError:
        return None
    return head and (head["ContentLength"], int(head["LastModified"].timestamp()), head["ETag"])


def has_objects(url: str) -> bool:
    """Whether an object is at or below `url`, in at most two requests."""
    bucket, prefix = _split_url(f"{url}/")
    with _connect(url) as client:
        page = client.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
    return bool(page.get("Contents") or _request_stamp(url))


def _is_listed(url: str, cache: MetadataCache) -> bool:
    """Whether `cache` holds the listing of a directory above `url`."""
    while (url := url.rpartition("/")[0]).startswith(SCHEME):
        if url in cache.entries:
            return True
    return False


class S3FileSystem:
    def make_absolute(self, path: str) -> str:
        refuse_url_credentials(path)
        if not (name := path.partition("://")[2].strip("/")):
            raise InputError(f"{path} names no bucket. Write s3://BUCKET/PREFIX.")
        return SCHEME + name

    def normalize_path(self, path: str) -> str:
        return self.make_absolute(path)

    def resolve_links(self, path: str) -> str:
        return path

    def is_directory(self, path: str) -> bool:
        return bool(self._load_entries(path)) or not _split_url(path)[1]

    def has_entry(self, path: str) -> bool:
        return self.is_directory(path) or self._find_stamp(path) is not None

    def is_file(self, path: str) -> bool:
        return self._find_stamp(path) is not None

    def scan_directory(self, path: str) -> list[tuple[str, bool]]:
        # A key that ends in a slash only marks its directory.
        return sorted(self._load_entries(path) - {("", False)})

    def list_by_prefix(self, prefix: str) -> list[str]:
        return list(_list_objects(prefix))

    def get_stamp(self, path: str) -> ObjectStamp:
        if (stamp := self._find_stamp(path)) is None:
            raise FileNotFoundError("no such object")
        return stamp

    def get_size(self, path: str) -> int:
        return self.get_stamp(path)[0]

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with _connect(path) as client:
            try:
                return client.cat_file(path, start=start, end=start + length)
            except OSError as error:
                if get_s3_error_code(error) != "InvalidRange":
                    raise
                return b""  # `start` is at or after the end, as in an empty object

    def _find_stamp(self, path: str) -> ObjectStamp | None:
        cache = get_metadata_cache()
        if path not in cache.stamps and not _is_listed(path, cache):
            cache.stamps[path] = _request_stamp(path)
        return cache.stamps.get(path)

    def _load_entries(self, path: str) -> set[tuple[str, bool]]:
        """Lists the whole tree at once: a request for each patient's directory takes too long."""
        cache = get_metadata_cache()
        if path not in cache.entries and not _is_listed(path, cache):
            stamps, entries = _list_objects(f"{path}/"), defaultdict[str, set](set, {path: set()})
            for url in stamps:
                child, is_directory = url, False
                while len(child) > len(path):
                    child, _, name = child.rpartition("/")
                    entries[child].add((name, is_directory))
                    is_directory = True
            cache.stamps.update(stamps)
            cache.entries.update(entries)
        return cache.entries.get(path, set())
