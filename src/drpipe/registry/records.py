"""A journal of JSON records that detects missing entries.

Entries are numbered from 1, so a gap reveals a missing one. A receipt in a second directory, with
the entry's SHA-256, reveals a missing last entry and keeps its number from being reused.
"""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from upath import UPath

from drpipe.storage import is_local, write_atomic

CONCURRENT_REQUESTS = 32


class NumberedFiles:
    """Uses string paths, because constructing a UPath costs more than reading a small file."""

    def __init__(self, directory: UPath, suffix: str) -> None:
        self.directory, self.suffix = directory, suffix

    def get_path(self, number: int) -> UPath:
        return self.directory / f"{number:06d}{self.suffix}"

    def list_numbers(self) -> set[int]:
        self.directory.fs.invalidate_cache()
        try:
            paths = self.directory.fs.ls(self.directory.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return set()
        pattern = re.compile(rf"/([0-9]{{6}}){re.escape(self.suffix)}$")
        return {int(match[1]) for path in paths if (match := pattern.search(path))}

    def read_files(self, numbers: Iterable[int]) -> dict[int, bytes | None]:
        """The value is None for a missing file."""
        filesystem, prefix = self.directory.fs, self.directory.path

        def read_file(number: int) -> tuple[int, bytes | None]:
            try:
                return number, filesystem.cat_file(f"{prefix}/{number:06d}{self.suffix}")
            except FileNotFoundError:
                return number, None

        if is_local(self.directory):
            return dict(map(read_file, numbers))
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return dict(pool.map(read_file, numbers))


def compute_receipt(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


class Records:
    def __init__(self, model_directory: UPath, name: str) -> None:
        self.entries = NumberedFiles(model_directory / name, ".json")
        self.receipts = NumberedFiles(model_directory / "receipts" / name, ".sha256")

    def get_last_number(self) -> int:
        return max(self.receipts.list_numbers() | self.entries.list_numbers(), default=0)

    def create_entry(self, number: int, data: bytes) -> bool:
        """Returns False if a concurrent writer has taken `number`."""
        try:
            write_atomic(self.entries.get_path(number), data, overwrite=False)
        except FileExistsError:
            return False
        self.write_receipts([number])
        return True

    def write_receipts(self, numbers: Iterable[int]) -> None:
        for number, data in self.entries.read_files(numbers).items():
            if data is not None:
                write_atomic(self.receipts.get_path(number), compute_receipt(data))
