"""Mutual exclusion of pruning and runs across machines, on a file system or an object store.

Each process writes its lease before it checks for conflicting ones, so at least one of two
conflicting processes detects the other.
"""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from upath import UPath

from drpipe.errors import DrpipeError
from drpipe.storage import list_children, read_json, write_json

RENEW_SECONDS, EXPIRY_SECONDS = 30, 600
RUN_SUFFIX, PRUNE_SUFFIX = ".run", ".prune"


def _is_lease_active(lease: UPath) -> bool:
    try:
        holder = read_json(lease)
        if holder["host"] != socket.gethostname():
            return bool(time.time() < holder["renewed"] + EXPIRY_SECONDS)
        process = psutil.Process(holder["pid"])
        # A process that started after the lease was written has reused the PID.
        is_same_process = process.create_time() < holder["renewed"] + RENEW_SECONDS
        return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        return False


def _has_active_lease(workspace: UPath, suffix: str) -> bool:
    for lease in list_children(workspace / "leases", suffix):
        if _is_lease_active(lease):
            return True
        lease.unlink(missing_ok=True)
    return False


@contextmanager
def _hold_lease(workspace: UPath, suffix: str) -> Iterator[None]:
    lease, stop_event = workspace / "leases" / f"{uuid.uuid4().hex}{suffix}", threading.Event()
    holder = {"host": socket.gethostname(), "pid": psutil.Process().pid}

    def write_lease() -> None:
        write_json(lease, holder | {"renewed": time.time()})

    def renew_lease() -> None:
        while not stop_event.wait(RENEW_SECONDS):
            with suppress(OSError):
                write_lease()

    write_lease()
    (renewal_thread := threading.Thread(target=renew_lease, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        renewal_thread.join()
        lease.unlink(missing_ok=True)


@contextmanager
def hold_run_lease(workspace: UPath) -> Iterator[None]:
    """A shared lease. Blocks while a prune lease is held."""
    with _hold_lease(workspace, RUN_SUFFIX):
        while _has_active_lease(workspace, PRUNE_SUFFIX):
            time.sleep(1)
        yield


@contextmanager
def hold_prune_lease(workspace: UPath) -> Iterator[None]:
    if _has_active_lease(workspace, PRUNE_SUFFIX):
        raise DrpipeError("Another command is pruning this workspace. Nothing was removed.")
    with _hold_lease(workspace, PRUNE_SUFFIX):
        if _has_active_lease(workspace, RUN_SUFFIX):
            raise DrpipeError(
                "A run is using this workspace, so nothing was removed. Retry when it has ended."
            )
        yield
