"""Replaces stale crop entries, and invalidates what was derived from a crop that changed.

An entry is stale if its note has another `preprocess.INSPECTION_VERSION`. It is deleted last, so
it marks the migration of its key as pending, and a killed run repeats the remaining steps.
"""

import re
from collections.abc import Iterable, Set
from itertools import filterfalse

from upath import UPath

from drpipe.cache.compaction import remove_keys
from drpipe.cache.store import Segment, Store, get_keys, list_stores, pack_crops, unpack_crops
from drpipe.imaging import preprocess
from drpipe.storage import list_children

_DIGEST_PATTERN = re.compile(r"[0-9a-f]{24}")


def is_current(segment: Segment) -> bool:
    return all(note.get("version") == preprocess.INSPECTION_VERSION for note in segment.notes)


class CurrentCropStore(Store):
    """A crop store in which stale entries count as missing."""

    def list_segments(self) -> list[Segment]:
        return list(filter(is_current, super().list_segments()))


class StaleCropStore(Store):
    """Only the stale entries of a crop store."""

    def list_segments(self) -> list[Segment]:
        return [segment for segment in super().list_segments() if not is_current(segment)]


def mark_unverified_features(workspace: UPath, store: Store, missing_keys: Iterable[str]) -> None:
    """Writes a stale placeholder for each key that has features but no crop to compare with."""
    keys: set[str] = set()
    for feature_store in list_stores(workspace, "features"):
        keys |= get_keys(feature_store.list_segments())
    if keys := keys.intersection(missing_keys):
        keys -= get_keys(StaleCropStore(store.directory).list_segments())
        for crop_store in list_stores(workspace, "crops"):
            segments = crop_store.list_segments()
            pending_keys = get_keys(filterfalse(is_current, segments))
            keys -= get_keys(segments) - pending_keys
    if keys:
        store.write(sorted(keys), pack_crops([b"\0"] * len(keys)), [{"bytes": 1}] * len(keys))


def remove_superseded_entries(workspace: UPath, store: Store) -> None:
    """Completes the migration of every key that has both a stale and a current entry."""
    current, stale = CurrentCropStore(store.directory), StaleCropStore(store.directory)
    if not (stale_keys := get_keys(stale.list_segments())):
        return
    notes = {
        segment.keys[row]: segment.notes[row]
        for segment, rows in current.find_segments(stale_keys)
        for row in rows
    }
    # Only DICOM and Gaussian-filtered crops have changed. A refused image is in no training set,
    # so it needs no check.
    checked_keys = {
        key
        for key, note in notes.items()
        for inspection in [note["inspection"]]
        if note["bytes"] and (inspection["dicom"] or inspection["contrast_filter"] == "gaussian")
    }
    old_hashes, new_hashes = (
        _hash_crops(crop_store, checked_keys) for crop_store in (stale, current)
    )
    if changed_keys := {k for k in checked_keys if old_hashes.get(k, 0) != new_hashes.get(k)}:
        _invalidate_derived_results(workspace, changed_keys)
        # Otherwise the migration of another crop size would invalidate the new results.
        for other in list_stores(workspace, "crops"):
            if other.directory.name != store.directory.name:
                remove_keys(StaleCropStore(other.directory), changed_keys)
    remove_keys(stale, notes.keys())


def _hash_crops(store: Store, keys: Set[str]) -> dict[str, int]:
    """Omits the keys of a damaged segment, without deleting it: it may mark a pending migration."""
    hashes: dict[str, int] = {}
    for segment, rows in store.find_segments(keys):
        if (packed := store.read_verified(segment)) is not None:
            crops = unpack_crops(packed, segment)
            hashes |= {segment.keys[row]: hash(crops[row]) for row in rows}
    return hashes


def _invalidate_derived_results(workspace: UPath, keys: Set[str]) -> None:
    # The name of a search or a network does not identify its photographs, so all are deleted.
    for directory in (
        *list_children(workspace / "searches"),
        *list_children(workspace / "networks"),
    ):
        if _DIGEST_PATTERN.fullmatch(directory.name):
            directory.fs.rm(directory.path, recursive=True)
    for feature_store in list_stores(workspace, "features"):
        remove_keys(feature_store, keys)
