"""Resolves, creates and checks a workspace: a directory or an fsspec URL."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from upath import UPath

from drpipe.errors import DrpipeError, InputError
from drpipe.permissions import restrict_access
from drpipe.storage import S3_ADVICE, is_local, prepare_s3_access, write_atomic

DEFAULT_WORKSPACE = "drpipe-workspace"
DISK_FULL_BYTES = 2**20
RESERVE_BYTES = 200 * 2**20  # for the model, the reports and the engines' own files
Location = str | os.PathLike[str] | UPath


@cache
def _open_bucket(url: str) -> UPath:
    prepare_s3_access(url)
    try:
        # Other machines write here too, so a cached listing would hide their files.
        root = UPath(url, use_listings_cache=False)
        # Credentials that are limited to a prefix may not query the bucket itself.
        bucket, _, prefix = f"{root.path.rstrip('/')}/".partition("/")
        root.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except Exception as error:  # the S3 client's errors share no base class
        cause = "there is no bucket of that name" if type(error) is FileNotFoundError else error
        raise InputError(f"Cannot use the workspace {url}: {cause}. {S3_ADVICE}") from error
    return root


def resolve_workspace(workspace: Location | None = None) -> UPath:
    """The workspace named here, or by DRPIPE_WORKSPACE, or the default; absolute."""
    name = str(workspace or os.environ.get("DRPIPE_WORKSPACE") or DEFAULT_WORKSPACE)
    if "://" not in name:
        return UPath(Path(name).expanduser().resolve())
    if name.startswith(("s3://", "s3a://")):
        return _open_bucket(name)
    try:
        root = UPath(name)
        root.fs  # noqa: B018 - loads the driver
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot use the workspace {name}: {error}") from error
    return root


@contextmanager
def write_marker(directory: UPath) -> Iterator[UPath]:
    """A temporary file with a unique name, to test whether another host shares `directory`."""
    path = directory / f".{uuid.uuid4().hex}.marker"
    try:
        write_atomic(path, b"first", overwrite=False)
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror or error}. Choose another --workspace."
        ) from error
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def require_exclusive_writes(directory: UPath) -> None:
    with write_marker(directory) as path, suppress(FileExistsError):
        write_atomic(path, b"second", overwrite=False)
        raise InputError(
            f"The store behind {directory} ignores conditional writes, so two runs could take one "
            "version number. Upgrade it, or choose another --workspace."
        )


def find_root_cause(error: Exception, workspace: UPath) -> Exception:
    """On a full disk an engine's database may fail first, with an unrelated message."""
    with suppress(OSError):
        is_unexpected = is_local(workspace) and not isinstance(error, DrpipeError)
        if is_unexpected and shutil.disk_usage(workspace.path).free < DISK_FULL_BYTES:
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return error


def create_workspace(workspace: UPath) -> None:
    """Create `workspace` if necessary, and deny other users access: it holds patient data."""
    if not is_local(workspace):
        require_exclusive_writes(workspace)
        return
    try:
        Path(workspace.path).mkdir(mode=0o700, parents=True, exist_ok=True)
        restrict_access(workspace)
    except OSError as error:
        raise InputError(
            f"Cannot create the workspace {workspace}: {error.strerror}. "
            "Choose another directory with --workspace."
        ) from error


def require_disk(workspace: UPath, required_bytes: int) -> None:
    if not is_local(workspace):
        return
    required_bytes, free_bytes = (
        required_bytes + RESERVE_BYTES,
        shutil.disk_usage(workspace.path).free,
    )
    if required_bytes > free_bytes:
        raise InputError(
            f"This run needs about {required_bytes / 1e9:.1f} GB in {workspace}, and "
            f"{free_bytes / 1e9:.1f} GB are free. Free some space (`drpipe cache prune`), "
            "or choose another --workspace."
        )
