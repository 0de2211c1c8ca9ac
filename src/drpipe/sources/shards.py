"""Parquet files with embedded images, as Hugging Face `datasets` writes them, read in place."""

import json
import threading
from collections import Counter
from functools import lru_cache
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from drpipe.sources.filesystems import RangeReader, Stamp, get_filesystem

MAX_ROW_GROUP_BYTES = 2 << 30  # a row group is read whole
MAX_ROW_COUNT = 1_000_000


def is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """For each `ClassLabel` column, the names that its integers index."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            name: list(feature["names"]) for name, feature in features.items() if "names" in feature
        }
    except KeyError:
        return {}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"its `huggingface` metadata is malformed ({error})") from error


class Shard:
    """`members` maps each image's name to its row group and its row within that group."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self.path, self.stamp = path, stamp
        self.members: dict[str, tuple[int, int]] = {}
        with self.open_file() as file:
            columns = [
                field.name
                for field in file.schema_arrow
                if pa.types.is_struct(field.type) and {"bytes", "path"} <= set(field.type.names)
            ]
            self.column = "image" if "image" in columns else next(iter(columns), "")
            if not self.column:
                return
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            max_group_bytes = max((group.total_byte_size for group in groups), default=0)
            if file.metadata.num_rows > MAX_ROW_COUNT or max_group_bytes > MAX_ROW_GROUP_BYTES:
                raise OSError(
                    f"it is over the limit of {MAX_ROW_COUNT:,} rows, or "
                    f"{MAX_ROW_GROUP_BYTES >> 30} GB in a row group; write smaller shards"
                )
            paths = (
                file.read([f"{self.column}.path"], use_threads=False)
                .flatten()
                .column(0)
                .to_pylist()
            )
        names = [
            PurePosixPath((image_path or "").replace("\\", "/")).name or "image.jpg"
            for image_path in paths
        ]
        counts = Counter(names)
        rows = [(index, row) for index, group in enumerate(groups) for row in range(group.num_rows)]
        for row_number, (name, row) in enumerate(zip(names, rows, strict=True), 1):
            self.members[name if counts[name] == 1 else f"row {row_number}/{name}"] = row

    def open_file(self) -> pq.ParquetFile:
        """Read it without Arrow's threads, which abort if they hold a Python object at exit."""
        return pq.ParquetFile(RangeReader({self.path: self.stamp[0]}), pre_buffer=False)

    def read(self, member: str) -> bytes:
        if member not in self.members:
            raise OSError("no longer in the Parquet file")
        group, row = self.members[member]
        try:
            with _lock:
                data = _read_row_group(self, group)[row].as_py()
        except pa.ArrowException as error:
            raise OSError(f"damaged in the Parquet file ({error})") from error
        if data is None:
            raise OSError("the row has no image bytes")
        return data

    def read_labels(self) -> pa.Table:
        """The columns that are not nested or binary."""
        with self.open_file() as file:
            return file.read(
                [
                    field.name
                    for field in file.schema_arrow
                    if not (pa.types.is_nested(field.type) or "binary" in str(field.type))
                ],
                use_threads=False,
            )


@lru_cache(maxsize=2)
def _read_row_group(shard: Shard, group: int) -> pa.ChunkedArray:
    with shard.open_file() as file:
        table = file.read_row_group(group, [f"{shard.column}.bytes"], use_threads=False)
        return table.flatten().column(0)


_open_cached = lru_cache(maxsize=1024)(Shard)
_lock = threading.Lock()


def open_shard(path: str) -> Shard:
    """Has no members if the file embeds no images. Cached until the file changes."""
    try:
        with _lock:
            return _open_cached(path, get_filesystem(path).get_stamp(path))
    except (pa.ArrowException, ValueError) as error:
        raise OSError(str(error)) from error
