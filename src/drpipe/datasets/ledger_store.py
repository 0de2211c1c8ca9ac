"""Storage of the split ledger: a journal of checksummed entries, each with a backup.

The ledger depends on the order in which data arrived, so it cannot be recomputed. A corrupt or
missing entry is restored from its backup, and a corrupt or missing backup from its entry.
"""

import io
from collections.abc import Callable, Set

import pandas as pd
import pyarrow as pa
from upath import UPath

from drpipe.datasets.checksums import PREFIX, has_valid_checksum, serialize_table
from drpipe.errors import DrpipeError
from drpipe.storage import Journal, list_children, write_atomic

DIRECTORY, BACKUP_DIRECTORY, SUFFIX = "splits", "splits-backup", ".parquet"
# A low-discrepancy sequence: any run of consecutive multiples covers [0, 1) evenly.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_DTYPES = {"sha256": str, "patient": str, "position": float, "stratum": int, "draw": int}
COLUMNS = list(_DTYPES)


def compute_positions(draws: pd.Series) -> pd.Series:
    return (0.5 + draws * _GOLDEN_RATIO) % 1


def read_entries(workspace: UPath) -> list[bytes]:
    """Every entry in order, verified, and repaired on disk if necessary."""
    directories = workspace / DIRECTORY, workspace / BACKUP_DIRECTORY
    stems = [path.stem for directory in directories for path in list_children(directory, SUFFIX)]
    last_number = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
    return [
        _read_entry(*(directory / f"{number:06d}{SUFFIX}" for directory in directories))
        for number in range(1, last_number + 1)
    ]


def read_ledger(workspace: UPath) -> pd.DataFrame:
    tables = [pd.read_parquet(io.BytesIO(entry)) for entry in read_entries(workspace)]
    return pd.concat([pd.DataFrame(columns=COLUMNS).astype(_DTYPES), *tables], ignore_index=True)


def append_entry(workspace: UPath, compose: Callable[[pd.DataFrame], pd.DataFrame]) -> None:
    """Append the rows that `compose` returns for the current ledger. It is called again if a
    concurrent writer appends first."""

    def compose_entry(_paths: list[UPath]) -> bytes | None:
        new_rows = compose(read_ledger(workspace))
        return serialize_table(new_rows[COLUMNS]) if len(new_rows) else None

    read_entries(workspace)  # restores a missing last entry before its number is reused
    Journal(workspace / DIRECTORY, SUFFIX).append(compose_entry)
    read_entries(workspace)  # backs up the new entry


def erase_rows(workspace: UPath, hashes: Set[str], patients: Set[str]) -> None:
    """Blanks the hash and id of matching rows. Their draws stay, as later ones follow them."""
    for number, entry in enumerate(read_entries(workspace), 1):
        table = pd.read_parquet(io.BytesIO(entry))
        if (is_erased := table["sha256"].isin(hashes) | table["patient"].isin(patients)).any():
            table.loc[is_erased, ["sha256", "patient"]] = "0" * 64, ""
            write_atomic(workspace / DIRECTORY / f"{number:06d}{SUFFIX}", serialize_table(table))
    read_entries(workspace)  # rewrites the backups


def _read_entry(path: UPath, backup_path: UPath) -> bytes:
    contents = {file: _read_if_exists(file) for file in (path, backup_path)}
    verified = next(filter(has_valid_checksum, contents.values()), None)
    if not (entry := verified or _migrate_format_1(contents[path])):
        raise DrpipeError(
            f"{path} is corrupt or missing, and has no valid backup at {backup_path}. It records "
            "which patients are in the test set. Restore it from a backup of the workspace, or "
            "use a new --workspace, which splits the patients again."
        )
    for file, data in contents.items():
        if data != entry:
            write_atomic(file, entry)
    return entry


def _read_if_exists(path: UPath) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _migrate_format_1(data: bytes) -> bytes | None:
    """Add a checksum to an entry written without one, if the entry satisfies its invariants."""
    if PREFIX in data:
        return None
    try:
        table = pd.read_parquet(io.BytesIO(data))[COLUMNS].astype(_DTYPES)
        is_valid = (
            table["sha256"].str.fullmatch("[0-9a-f]{24}|[0-9a-f]{64}")
            & table["position"].between(0, 1)
            & ((table["draw"] == -1) | (table["position"] == compute_positions(table["draw"])))
        )
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None
    return serialize_table(table) if len(table) and is_valid.all() else None
