"""Zip files, whole or split into numbered parts, read in place. Nothing is ever unpacked."""

import itertools
import re
import struct
import threading
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path

from drpipe.sources.filesystems import RangeReader, Stamp, get_filesystem

ARCHIVE = re.compile(r"\.zip(\.\d{3})?$", re.IGNORECASE)
# The larger of these two limits applies. Photographs compress by at most 10:1.
MAX_EXPANSION = 100
MAX_EXPANDED_BYTES = 1 << 30
# What zipfile raises for a corrupt archive; RuntimeError covers passwords and unknown features.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError)
_HEADER_BYTES = 8192  # covers a usual local header, and the minimum that zipfile reads


def get_first_part(path: str) -> str:
    """The path of part 001, which identifies a multi-part archive."""
    return re.sub(r"(?<=\.zip\.)\d{3}$", "001", path, flags=re.IGNORECASE)


def list_archive_parts(path: str) -> tuple[tuple[str, Stamp], ...]:
    numbers = range(2, 1000) if path.endswith(".001") else ()
    later_parts = (f"{path[:-3]}{number:03d}" for number in numbers)
    filesystem = get_filesystem(path)
    existing_parts = itertools.takewhile(filesystem.is_file, later_parts)
    return tuple((part, filesystem.get_stamp(part)) for part in (path, *existing_parts))


class Archive:
    def __init__(self, parts: tuple[tuple[str, Stamp], ...]) -> None:
        sizes = {path: size for path, (size, _, _) in parts}
        first_part = parts[0][0]
        is_multipart = first_part.endswith(".001")
        self.reader = RangeReader(sizes)
        try:
            self.zip = zipfile.ZipFile(self.reader)
        except ZIP_ERRORS as error:
            if is_multipart:
                raise OSError(
                    f"{Path(first_part).stem}.{len(parts) + 1:03d} is missing, or "
                    f"{Path(parts[-1][0]).name} is incomplete; download it again"
                ) from error
            raise OSError("it is incomplete or not a zip file; download it again") from error
        self.members = [member for member in self.zip.infolist() if member.filename[-1:] != "/"]
        self.lock = threading.Lock()
        if any(member.volume for member in self.members):
            raise OSError("it spans .z01 files, which are not read in place; unpack it first")
        if any(member.header_offset < 0 for member in self.members):
            shortest = min(list(sizes)[:-1] or sizes, key=sizes.__getitem__)
            raise OSError(f"{Path(shortest).name} is incomplete; download it again")
        expanded_bytes = sum(member.file_size for member in self.members)
        if expanded_bytes > max(MAX_EXPANDED_BYTES, MAX_EXPANSION * sum(sizes.values())):
            raise OSError(
                f"it expands to {expanded_bytes >> 20:,} MB, over {MAX_EXPANSION} times its size; "
                "if you trust it, unpack it first"
            )

    def read(self, name: str) -> bytes:
        # One byte more, so that the end is reached and the checksum is compared.
        return self.read_prefix(name, self.zip.getinfo(name).file_size + 1)

    def read_prefix(self, name: str, size: int) -> bytes:
        member = self.zip.getinfo(name)
        # zipfile inflates the other methods without a bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise OSError("the archive is not compressed with deflate; unpack it first")
        if member.flag_bits & 1:
            raise OSError("the archive needs a password; unpack it first")
        # One request for the header and the data, outside the lock so that threads overlap.
        length = _HEADER_BYTES + min(member.compress_size, 2 * size)
        buffer = self.reader.read_range(member.header_offset, length)
        with self.lock:
            self.reader.buffer_start, self.reader.buffer = member.header_offset, buffer
            try:
                with self.zip.open(member) as file:
                    return file.read(size)
            except ZIP_ERRORS as error:
                raise OSError(f"damaged in the archive ({error}); download it again") from error
            finally:
                self.reader.buffer = b""


_open_cached = lru_cache(maxsize=64)(Archive)
_open_lock = threading.Lock()


def open_archive(path: str) -> Archive:
    """An archive's directory is read once in a process, and again if a part changes."""
    with _open_lock:
        return _open_cached(list_archive_parts(path))
