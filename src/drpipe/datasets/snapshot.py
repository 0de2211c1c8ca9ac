"""Caches the catalog of a set of files, so that unchanged data is not ingested again."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from upath import UPath

from drpipe.datasets.catalog import FORMAT, Catalog
from drpipe.datasets.hashing import get_file_stamps
from drpipe.datasets.ledger_store import read_entries
from drpipe.datasets.options import DataOptions
from drpipe.datasets.splits import ALL_TEST
from drpipe.datasets.walk import list_stored_files
from drpipe.errors import DrpipeError
from drpipe.sources.s3 import cache_metadata
from drpipe.spec import compute_digest
from drpipe.storage import list_children, write_atomic

DIRECTORY = "snapshots"
VERSION = 4  # part of the key: increment it whenever the same files would give another catalog


def _hash_rejections(catalog: Catalog) -> str:
    path = UPath(catalog.rejections_uri)
    return hashlib.sha256(path.read_bytes() if path.exists() else b"").hexdigest()


@dataclass(frozen=True)
class Snapshot:
    workspace: UPath
    name: str  # empty if a file is too recent for reliable timestamps

    @classmethod
    @cache_metadata()
    def from_paths(
        cls,
        workspace: UPath,
        paths: Sequence[str],
        options: DataOptions,
        target_name: str | None,
    ) -> "Snapshot":
        """Call before reading the files, so that the next run detects a concurrent change."""
        input_paths = [*paths, *filter(None, [options.labels])]
        stamps = get_file_stamps(
            [file.location for path in input_paths for file in list_stored_files(path)]
        )
        name = compute_digest(
            FORMAT, VERSION, version("drpipe"), input_paths, options, target_name, stamps
        )
        return cls(workspace, name if all(stamps.values()) else "")

    @property
    def is_known(self) -> bool:
        entries = list_children(self.workspace / DIRECTORY)
        return any(entry.name.startswith(f"{self.name}-") for entry in entries)

    def _get_entry_path(self, crop_digest: str, test_fraction: float | None) -> UPath:
        entries = [] if test_fraction == ALL_TEST else read_entries(self.workspace)
        ledger_digest = hashlib.sha256(b"".join(entries)).hexdigest()
        key = compute_digest(crop_digest, test_fraction, ledger_digest)
        return self.workspace / DIRECTORY / f"{self.name}-{key}"

    def load_catalog(self, crop_digest: str, test_fraction: float | None) -> Catalog | None:
        """None if the catalog must be rebuilt. An entry holds the catalog's file name, which is
        its checksum, and the checksum of its rejections, which are rewritten if they differ."""
        path = self._get_entry_path(crop_digest, test_fraction)
        try:
            name, rejections_checksum = path.read_text().split()
            catalog = Catalog.load(self.workspace / "catalogs" / name)
        except (FileNotFoundError, DrpipeError, ValueError):
            return None
        if _hash_rejections(catalog) != rejections_checksum:
            catalog.write_rejections()
        return catalog

    def record_catalog(
        self, crop_digest: str, test_fraction: float | None, catalog: Catalog
    ) -> None:
        images = catalog.images  # a file that could not be opened is retried on the next run
        if self.name and not ((images["verdict"] != "") & (images["sha256"] == "")).any():
            path = self._get_entry_path(crop_digest, test_fraction)
            write_atomic(path, f"{UPath(catalog.uri).name} {_hash_rejections(catalog)}".encode())
