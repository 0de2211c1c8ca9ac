"""Disk usage of a workspace, and removal of the files that nothing needs any more."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.cache import compaction, leases
from drpipe.cache.keypoints import compute_keypoint_digest
from drpipe.cache.store import Store
from drpipe.datasets.catalog import Catalog, follow_redirects
from drpipe.datasets.hashing import read_hash_index
from drpipe.errors import DrpipeError
from drpipe.maintenance.availability import Availability
from drpipe.maintenance.inventory import (
    PARTIAL,
    PATTERNS,
    Entry,
    list_entries,
    list_file_sizes,
    require_workspace,
)
from drpipe.networks.weights import list_pretrained_hashes
from drpipe.permissions import apply_umask, restrict_access
from drpipe.registry.versions import ModelRegistry, list_model_names
from drpipe.selection.trials import TrialStore
from drpipe.sources.filesystems import is_url, make_absolute
from drpipe.sources.s3 import cache_metadata
from drpipe.storage import is_local, list_children

# A version's lineage names the stores of these kinds that it uses. Others do not expire.
VERSIONED_KINDS = ("crops", "features")
DAY_SECONDS = 24 * 3600
Inventory = dict[str, list[Entry]]  # by top-level directory


def _list_keys(entries: Iterable[Entry]) -> set[str]:
    segments = (segment for entry in entries for segment in Store(entry.path).list_segments())
    return {key for segment in segments for key in segment.keys}


def merge_files(entries: Iterable[Entry]) -> dict[UPath, int]:
    return {file: size for entry in entries for file, size in entry.file_sizes.items()}


def _map_keypoints_to_crops(stores: list[Entry]) -> dict[Entry, Entry]:
    """The crop store of each `KeypointCache.store`. Only its name identifies it as one."""
    crops = {
        compute_keypoint_digest(store.path.name): store
        for store in stores
        if store.path.parent.name == "crops"
    }
    return {store: crops[store.path.name] for store in stores if store.path.name in crops}


def measure_sizes(workspace: UPath) -> dict[str, Any]:
    require_workspace(workspace)
    stores, parts = list_entries(workspace, "cache"), {}
    kinds = {store: store.path.parent.name for store in stores}
    kinds |= dict.fromkeys(_map_keypoints_to_crops(stores), "keypoints")
    for kind in dict.fromkeys([*VERSIONED_KINDS, *kinds.values()]):
        entries = [store for store in stores if kinds[store] == kind]
        byte_count = sum(merge_files(entries).values())
        parts[kind] = {"bytes": byte_count, "images": len(_list_keys(entries))}
    for path in list_children(workspace):
        if path.name not in ("cache", "leases") and (file_sizes := list_file_sizes(path)):
            parts[path.name] = {"bytes": sum(file_sizes.values())}
    return {"parts": parts, "bytes": sum(part["bytes"] for part in parts.values())}


@cache_metadata()
def _read_catalogs(
    workspace: UPath, catalogs: list[Entry], availability: Availability
) -> tuple[list[Entry], list[str]]:
    """Fill `availability`. Return the superseded catalogs, and the errors of the damaged ones."""
    hashes_by_catalog, errors = {}, []
    for entry in sorted(catalogs, key=Entry.get_modification_time, reverse=True):
        hashes: set[str] = set()
        if (path := entry.path.with_name(f"{entry.path.name}.parquet")) in entry.file_sizes:
            try:
                catalog = Catalog.load(path)
            except DrpipeError as error:
                errors.append(str(error))
                continue
            for source in catalog.sources:
                rows = catalog.images[catalog.images["source"] == source["name"]]
                hashes_by_location = dict(rows[["location", "sha256"]].to_numpy())
                hashes |= availability.add_source(hashes_by_location, tuple(source["tables"]))
        hashes_by_catalog[entry] = hashes
    # A run that stopped while preprocessing has no catalog yet, and needs its crops again.
    hashed_files = {location: row[1] for location, row in read_hash_index(workspace).items()}
    availability.add_source(hashed_files, None, has_common_root=False)
    current = availability.present | availability.get_unreachable_hashes()
    return [entry for entry, hashes in hashes_by_catalog.items() if not hashes & current], errors


def _list_referenced_names(workspace: UPath) -> set[str]:
    """Every version's catalog, and the caches of the versions that are aliased or the latest."""
    names: set[str] = set()
    for registry in (ModelRegistry(workspace, name) for name in list_model_names(workspace)):
        numbers = registry.list_numbers()
        numbers_in_use = {*registry.get_aliases().values(), numbers[-1]}
        for number in numbers:
            # A damaged version cannot be used, and so needs nothing.
            with suppress(FileNotFoundError, ValueError, KeyError, DrpipeError):
                lineage = json.loads(
                    (registry.get_version(number).directory / LINEAGE).read_bytes()
                )
                names.add(follow_redirects(workspace / lineage["catalog"]).stem)
                if number in numbers_in_use:
                    names |= {lineage["crop_cache"], *lineage["feature_caches"]}
    return names


def select_derived_entries(
    inventory: Inventory, training_hashes: dict[Entry, set[str] | None], removed: set[str]
) -> list[Entry]:
    """The networks, weights, searches and snapshots that derive from a `removed` photograph."""
    if not removed:
        return []
    affected = {entry for entry, hashes in training_hashes.items() if removed & (hashes or set())}
    # Without a record, a search is assumed to be affected and a network is not: it costs hours.
    affected |= {entry for entry in inventory["searches"] if training_hashes[entry] is None}
    checksums = {
        record["checksum"]
        for entry in affected.intersection(inventory["networks"])
        for record in TrialStore(entry.path).read_records().values()
    }
    weights = [entry for entry in inventory["weights"] if entry.path.stem in checksums]
    return [*affected, *weights, *inventory["snapshots"]]


def find_leftovers(inventory: Inventory) -> Iterator[tuple[UPath, int]]:
    """Files of runs that were killed."""
    yield from merge_files(inventory["candidates"]).items()
    for store in inventory["cache"]:
        orphans = set(compaction.find_orphans(Store(store.path)))
        if orphans:
            yield from (item for item in store.file_sizes.items() if orphans & {*item[0].parents})
    for entries in inventory.values():
        files = merge_files(entries).items()
        yield from ((file, size) for file, size in files if re.fullmatch(PARTIAL, file.name))


def delete_files(workspace: UPath, files: Iterable[UPath]) -> None:
    """Also deletes the directories that become empty, except the top-level ones."""
    for file in files:
        file.unlink(missing_ok=True)
        if is_local(workspace):
            with suppress(OSError):  # the first directory that is not empty
                for directory in file.parents[: len(file.parts) - len(workspace.parts) - 2]:
                    Path(directory.path).rmdir()


def _prune_entries(
    workspace: UPath, days: float, dry_run: bool, availability: Availability
) -> dict[str, Any]:
    inventory = {name: list_entries(workspace, name) for name in PATTERNS}
    superseded, errors = _read_catalogs(workspace, inventory["catalogs"], availability)
    referenced, cutoff = _list_referenced_names(workspace), time.time() - days * DAY_SECONDS
    trials = inventory["networks"] + inventory["searches"]
    training_hashes = {entry: TrialStore(entry.path).read_photographs() for entry in trials}
    stored = _list_keys(inventory["cache"]).union(*filter(None, training_hashes.values()))
    unreachable = stored & availability.get_unreachable_hashes()
    removed = stored - availability.present - unreachable
    if errors:  # a photograph that no intact catalog lists may be in a damaged one
        removed &= availability.removed

    derived = select_derived_entries(inventory, training_hashes, removed)
    pretrained = list_pretrained_hashes(workspace)  # an offline host has no other copy
    expiring = trials + inventory["snapshots"]
    expiring += [entry for entry in inventory["weights"] if entry.path.stem not in pretrained]
    derived += [entry for entry in expiring if entry.get_modification_time() < cutoff]
    crop_stores = _map_keypoints_to_crops(inventory["cache"])
    unused_stores = [
        entry
        for entry in inventory["cache"]
        # Keypoints expire together with their crops.
        if (owner := crop_stores.get(entry, entry)).path.parent.name in VERSIONED_KINDS
        and owner.path.name not in referenced
        and owner.get_modification_time() < cutoff
    ]
    files = {
        "searches, networks and weights": merge_files(derived),
        "unused caches": merge_files(unused_stores),
        "old catalogs": merge_files(
            entry for entry in superseded if entry.path.name not in referenced
        ),
    }
    selected = {file for file_sizes in files.values() for file in file_sizes}
    files["leftovers"] = {
        file: size for file, size in find_leftovers(inventory) if file not in selected
    }
    freed = {category: sum(file_sizes.values()) for category, file_sizes in files.items()}
    stores = [Store(entry.path) for entry in inventory["cache"] if entry not in unused_stores]
    kept = stored - removed
    freed["removed photographs"] = sum(
        round(sum(list_file_sizes(store.directory / array).values()) * fraction)
        for store in stores
        for array, fraction in compaction.get_stale_fractions(store, kept).items()
    )
    if not dry_run:
        delete_files(workspace, [*selected, *files["leftovers"]])
        for store in stores:
            compaction.compact_store(store, kept)
    return {
        "dry_run": dry_run,
        "photographs": len(removed),
        "freed": freed,
        "bytes": sum(freed.values()),
        "unreachable_photographs": len(unreachable),
        "unreachable_paths": availability.get_unreachable_paths(unreachable),
        "warnings": errors,
    }


def prune_workspace(
    workspace: UPath, days: float, dry_run: bool = False, deleted_paths: Sequence[str] = ()
) -> dict[str, Any]:
    """Remove only files that drpipe wrote and can compute again, so never `splits/` or `models/`.

    Missing photographs below `deleted_paths` count as removed, even if no other one is left there.
    """
    require_workspace(workspace)
    paths = [Path(path).expanduser() for path in deleted_paths if not is_url(path)]
    urls = [make_absolute(path) for path in deleted_paths if is_url(path)]
    spellings = [*map(Path.absolute, paths), *map(Path.resolve, paths), *urls]
    availability = Availability([*map(str, spellings)])
    with ExitStack() as stack:
        if not dry_run:
            if is_local(workspace):
                restrict_access(workspace)
            stack.enter_context(apply_umask(workspace))
            stack.enter_context(leases.hold_prune_lease(workspace))
        return _prune_entries(workspace, days, dry_run, availability)
