"""The ingestion steps: list and hash the images, cache their crops, and write the catalog."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from upath import UPath

from drpipe.cache.crops import CropCache
from drpipe.cache.keypoints import KeypointCache
from drpipe.compute import Compute
from drpipe.datasets.catalog import Catalog, build_catalog
from drpipe.datasets.discovery import Listing, discover_images
from drpipe.datasets.hashing import hash_images
from drpipe.datasets.options import DataOptions
from drpipe.datasets.rows import get_locations, list_assessable_rows
from drpipe.datasets.snapshot import Snapshot
from drpipe.datasets.withdrawals import exclude_withdrawn
from drpipe.imaging.contact_sheet import draw_contact_sheet
from drpipe.sources.s3 import cache_metadata
from drpipe.workspace import require_disk

CROP_BYTES_PER_PIXEL = 0.35
SHEET_TILE_COUNT = 240


@cache_metadata()
def list_and_hash_images(
    workspace: UPath,
    paths: Sequence[str],
    options: DataOptions,
    target_name: str | None,
    compute: Compute | None = None,
) -> Listing:
    listing = discover_images(paths, options, target_name)
    listing = replace(listing, images=hash_images(listing.images, workspace, compute))
    return exclude_withdrawn(listing, workspace)


def _estimate_crop_bytes(file_sizes: pd.Series, crop_size: int) -> int:
    """A crop is never enlarged, so a small file gives a small one."""
    return int((3 * file_sizes).clip(upper=CROP_BYTES_PER_PIXEL * crop_size**2).sum())


def fill_crops(images: pd.DataFrame, crops: CropCache, feature_bytes: int, compute: Compute) -> int:
    """Returns the number computed. The disk must also hold `feature_bytes` for each of them."""
    uncached = images[images["sha256"].isin(crops.store.find_missing(_list_hashes(images)))]
    uncached = uncached.drop_duplicates("sha256")
    required_bytes = (
        _estimate_crop_bytes(uncached["bytes"], crops.size) + len(uncached) * feature_bytes
    )
    require_disk(crops.workspace, required_bytes)
    return crops.fill(get_locations(uncached), compute)


def write_catalog(
    listing: Listing,
    crops: CropCache,
    snapshot: Snapshot,
    test_fraction: float | None,
    compute: Compute,
) -> Catalog:
    workspace = crops.workspace
    inspections = crops.get_inspections(_list_hashes(listing.images))
    listing = exclude_withdrawn(listing, workspace, inspections)
    gradable = {
        key: location
        for key, location in get_locations(listing.images).items()
        if key and inspections[key].status == "ok"
    }
    (keypoint_cache := KeypointCache(crops)).fill(gradable, compute)
    keypoints = keypoint_cache.load(gradable)
    catalog = build_catalog(listing, inspections, workspace, test_fraction, keypoints, compute)
    catalog.save(workspace)
    snapshot.record_catalog(crops.digest, test_fraction, catalog)
    return catalog


def _list_hashes(images: pd.DataFrame) -> list[str]:
    return [key for key in images["sha256"].tolist() if key]


def render_contact_sheet(catalog: Catalog, cache: CropCache) -> bytes:
    """Refused and flagged images first, then a random sample of the others."""
    rows = list_assessable_rows(catalog).sample(frac=1, random_state=0)
    priority = 2 * (rows["status"] != "graded") + (rows["flags"] != "")
    priority_index = priority[priority > 0].nlargest(SHEET_TILE_COUNT // 2).index
    rows = rows.loc[
        [
            *priority_index,
            *priority.drop(priority_index).nsmallest(SHEET_TILE_COUNT - len(priority_index)).index,
        ]
    ]
    crops = cache.load(get_locations(rows[rows["status"] == "graded"]))
    captions = [
        f"{Path(row.image).name} {row.flags if row.status == 'graded' else row.status}"
        for row in rows.itertuples()
    ]
    return draw_contact_sheet([crops.get(key, b"") for key in rows["sha256"]], captions)
