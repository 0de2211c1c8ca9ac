"""File permissions of a local workspace: its owner, optionally its group, and no other user.

The workspace directory's own mode selects the group's access. Access is denied at the top-level
directories, so it does not depend on the umask of a Dask or Ray worker that writes below them.
"""

import os
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from drpipe.storage import is_local

# Every top-level directory that drpipe writes in a workspace.
DIRECTORY_NAMES = (
    "cache",
    "candidates",
    "catalogs",
    "comparisons",
    "demo",
    "engines",
    "leases",
    "models",
    "networks",
    "predictions",
    "reports",
    "searches",
    "snapshots",
    "splits",
    "splits-backup",
    "weights",
    "withdrawals",
)
PRIVATE_UMASK = stat.S_IRWXG | stat.S_IRWXO
_umask_lock = threading.RLock()


def _get_umask(workspace: UPath) -> int:
    if not is_local(workspace):
        return PRIVATE_UMASK
    status = Path(workspace.path).stat()
    group_bits, other_bits = status.st_mode & stat.S_IRWXG, status.st_mode & stat.S_IRWXO
    is_member = os.geteuid() == 0 or status.st_gid in (os.getegid(), *os.getgroups())
    # Mode 755 is the default of mkdir, and does not grant anything to the group in particular.
    is_granted = group_bits & stat.S_IWGRP or group_bits >> 3 != other_bits
    is_shared = status.st_mode & stat.S_ISGID or (is_member and is_granted)
    return PRIVATE_UMASK & ~group_bits if is_shared else PRIVATE_UMASK


@contextmanager
def apply_umask(workspace: UPath) -> Iterator[None]:
    """Set the process-wide umask to that of `workspace`. Child processes inherit it."""
    with _umask_lock:
        previous_umask = os.umask(_get_umask(workspace))
        try:
            yield
        finally:
            os.umask(previous_umask)


def _remove_permissions(directory: Path, umask: int) -> None:
    if (mode := stat.S_IMODE(directory.stat().st_mode)) & umask:
        with suppress(OSError):  # another owner, or a file system without modes
            directory.chmod(mode & ~umask)


def _create_directory(directory: Path, umask: int) -> None:
    with suppress(FileExistsError):
        directory.mkdir(mode=0o777 & ~umask)
        with suppress(OSError):  # a file system without modes
            directory.chmod(0o777 & ~umask)  # mkdir also applied the process's umask


def _assign_group(directory: Path, gid: int) -> None:
    """Also to the files created in `directory` later, whatever their owner's primary group."""
    status = directory.stat()
    if status.st_gid != gid or not status.st_mode & stat.S_ISGID:
        with suppress(OSError):  # another owner, or a file system without groups
            os.chown(directory, -1, gid)
            directory.chmod(stat.S_IMODE(status.st_mode) | stat.S_ISGID)


def restrict_access(workspace: UPath) -> None:
    """Deny other users access to all that drpipe stores in the local directory `workspace`."""
    root, umask = Path(workspace.path), _get_umask(workspace)
    status = root.stat()
    is_owned = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    # A directory that also holds the user's own files keeps its mode.
    if is_owned and all(entry.name in DIRECTORY_NAMES for entry in root.iterdir()):
        _remove_permissions(root, umask)
    root_mode = root.stat().st_mode
    for directory in (root / name for name in DIRECTORY_NAMES):
        if root_mode & PRIVATE_UMASK:
            _create_directory(directory, umask)
        if directory.is_dir():
            if umask != PRIVATE_UMASK:
                _assign_group(directory, status.st_gid)
            _remove_permissions(directory, umask)
            if root_mode & directory.stat().st_mode & stat.S_IXOTH:
                warnings.warn(
                    f"Cannot deny other users access to {workspace}. "
                    "Its owner must run `chmod o-rwx` on it or on its drpipe directories.",
                    stacklevel=1,
                )
