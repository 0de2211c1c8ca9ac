"""Atomic writes, in a local directory or on an object store."""

import errno
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from upath import UPath

from drpipe.errors import InputError

S3_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)  # exFAT, and some network shares
S3_ADVICE = (
    "Check the bucket's name, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN, "
    "AWS_DEFAULT_REGION and AWS_ENDPOINT_URL."
)


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def refuse_url_credentials(url: str) -> None:
    """URLs are stored in catalogs, logs and Prefect parameters."""
    # A secret key may contain a slash, but no bucket name contains a colon.
    if {":", "@"} & set(url.partition("://")[2].partition("/")[0]):
        raise InputError(
            "An s3:// URL must not contain credentials or a port. Write s3://BUCKET/PREFIX, and "
            "set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


def prepare_s3_access(url: str) -> None:
    """Call before an S3 client is created for `url`."""
    refuse_url_credentials(url)
    if not find_spec("s3fs"):
        raise InputError(f"{url} needs the `s3` extra: pip install '.[s3]' in the source.")
    # Without this, S3 clients that find no credentials query the cloud's metadata address.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def get_s3_error_code(error: Exception) -> str:
    """The code in the server's response, such as `NoSuchKey`; "" if there was no response."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code", "") if isinstance(response, dict) else ""


def _create_object(path: UPath, data: bytes) -> None:
    try:
        path.fs.pipe_file(path.path, data, mode="create")
    except OSError as error:
        # s3fs recognises a refusal only in Amazon's own wording.
        if get_s3_error_code(error) not in S3_CONFLICT_CODES:
            raise
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:  # our own request, repeated after its response was lost
                return
        raise FileExistsError(str(path)) from error


def _create_file(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)
    except OSError as error:
        if error.errno not in NO_HARD_LINK_ERRNOS:
            raise
        from filelock import FileLock

        with FileLock(target.with_name(".lock")):
            if target.exists():
                raise FileExistsError(str(target)) from None
            partial.replace(target)


def write_atomic(path: UPath, data: bytes, *, overwrite: bool = True) -> None:
    """Readers see all of `data` or none. Without `overwrite`, one of several writers wins and the
    others get FileExistsError."""
    if not is_local(path):
        if overwrite:
            path.fs.pipe_file(path.path, data)
        else:
            _create_object(path, data)
        return
    target = Path(path.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else _create_file)(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: UPath, value: Any, *, overwrite: bool = True) -> None:
    write_atomic(path, json.dumps(value, indent=1, allow_nan=False).encode(), overwrite=overwrite)


def read_json(path: UPath) -> Any:
    return json.loads(path.read_bytes())


def remove_directory(directory: UPath) -> None:
    with suppress(FileNotFoundError):
        directory.fs.rm(directory.path, recursive=True)


def _revalidate_ancestors(directory: Path) -> None:
    """An NFS client remembers a missing name for up to 60 s, even after another host creates it.
    Opening the parent directory makes it ask the server again."""
    for ancestor in reversed(directory.parents):
        with suppress(OSError):
            os.scandir(ancestor).close()


def list_children(directory: UPath, suffix: str = "") -> list[UPath]:
    """The current entries of `directory`, sorted. Empty if it does not exist."""
    directory.fs.invalidate_cache()
    if is_local(directory) and not directory.exists():
        _revalidate_ancestors(Path(directory.path))
    try:
        entries = [entry for entry in directory.iterdir() if entry.name.endswith(suffix)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((entry for entry in entries if not entry.name.startswith(".")), key=str)


class Journal:
    """Numbered entries that are never changed. Safe for concurrent writers without a lock."""

    def __init__(self, directory: UPath, suffix: str = ".json") -> None:
        self.directory, self.suffix = directory, suffix

    def list_entries(self) -> list[UPath]:
        return list_children(self.directory, self.suffix)

    def append(self, compose: Callable[[list[UPath]], bytes | None]) -> int:
        """Append `compose(entries)` unless it is None, and return the last entry's number. After a
        conflict with another writer, `compose` is called again."""
        while True:
            entries = self.list_entries()
            last_number = int(entries[-1].stem) if entries else 0
            if (data := compose(entries)) is None:
                return last_number
            try:
                write_atomic(
                    self.directory / f"{last_number + 1:06d}{self.suffix}", data, overwrite=False
                )
            except FileExistsError:
                continue
            return last_number + 1
