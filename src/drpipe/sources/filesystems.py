"""The operations through which data is listed and read, on a local path or an S3 URL.

Paths are strings: a path object costs more than a system call, and normalizes S3 keys.
"""

# ruff: noqa: PTH112, PTH116, PTH120, PTH123
import io
import os
import re
import stat
from pathlib import Path

from drpipe.errors import InputError
from drpipe.sources.s3 import S3FileSystem

# Changes whenever the file does: size, modification time, and ctime in nanoseconds or an ETag.
Stamp = tuple[int, int, int | str]
_URL_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://", re.IGNORECASE)


class LocalFileSystem:
    is_directory = staticmethod(os.path.isdir)
    is_file = staticmethod(os.path.isfile)
    has_entry = staticmethod(os.path.lexists)  # also true for a dangling symlink

    def make_absolute(self, path: str) -> str:
        """Without `..`, and with all symlinks resolved except in the last component."""
        expanded = Path(path).expanduser()
        if expanded.name in ("", ".."):
            return str(expanded.resolve())
        return str(expanded.parent.resolve() / expanded.name)

    def normalize_path(self, path: str) -> str:
        return str(Path(path))

    def resolve_links(self, path: str) -> str:
        return os.path.realpath(path)

    def scan_directory(self, path: str) -> list[tuple[str, bool]]:
        """Each entry's name and whether it is a directory, sorted."""
        return sorted(
            (entry.name, os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir())
            for entry in os.scandir(path)
        )

    def list_by_prefix(self, prefix: str) -> list[str]:
        paths = (entry.path for entry in os.scandir(os.path.dirname(prefix)))
        return [path for path in paths if path.startswith(prefix)]

    def get_stamp(self, path: str) -> Stamp:
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def get_size(self, path: str) -> int:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would block
            raise OSError("not a regular file")
        return status.st_size

    def read_range(self, path: str, start: int, length: int) -> bytes:
        """Fewer than `length` bytes only at the end of the file."""
        length = max(0, min(length, self.get_size(path) - start))
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length)


_LOCAL, _S3 = LocalFileSystem(), S3FileSystem()


def is_url(path: str) -> bool:
    return bool(_URL_SCHEME.match(path))


def get_filesystem(path: str) -> LocalFileSystem | S3FileSystem:
    if not (match := _URL_SCHEME.match(path)):
        return _LOCAL
    if match[1].lower() not in ("s3", "s3a"):
        # Without the rest of the URL, which may hold a password or a signature.
        raise InputError(f"Cannot read data from a {match[0]} URL. Give a path or an s3:// URL.")
    return _S3


def make_absolute(path: str) -> str:
    return get_filesystem(path).make_absolute(path)


def is_directory(absolute_path: str) -> bool:
    return get_filesystem(absolute_path).is_directory(absolute_path)


class RangeReader(io.RawIOBase):
    """Several files as one. It holds no descriptor, so a forked process can keep using it."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes, self.position = sizes, 0
        self.buffer_start, self.buffer = 0, b""  # a range that the caller has already read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, sum(self.sizes.values()))[whence]
        if position < 0:
            raise OSError("the archive is damaged")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        size = sum(self.sizes.values()) if size < 0 else size
        if 0 <= (offset := self.position - self.buffer_start) <= len(self.buffer) - size:
            data = self.buffer[offset : offset + size]
        else:
            data = self.read_range(self.position, size)
        self.position += len(data)
        return data

    def read_range(self, start: int, length: int) -> bytes:
        """Thread-safe: it neither uses nor changes `position`."""
        chunks = []
        for path, size in self.sizes.items():
            if (first := max(start, 0)) < (end := min(start + length, size)):
                chunks.append(get_filesystem(path).read_range(path, first, end - first))
            start -= size
        return b"".join(chunks)
