"""The directory for what is the same in every workspace. It never holds patient data."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def create_cache_directory(name: str) -> Path | None:
    """None if the user has no writable cache, as in a container with a read-only file system."""
    with suppress(OSError, RuntimeError):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (directory := cache / "drpipe" / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    return None


@contextmanager
def lock_cache_entry(directory: Path | None, key: str) -> Iterator[None]:
    """The first process runs its block alone, to create the entry. The others wait, and then run
    theirs concurrently, so that an entry that cannot be stored does not serialize them."""
    with ExitStack() as stack:
        if directory:
            with suppress(OSError):  # a full cache must not fail the caller
                lock = stack.enter_context((directory / f"{key}.lock").open("a+"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    fcntl.flock(lock, fcntl.LOCK_SH)
        yield
