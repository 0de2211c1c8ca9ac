"""The stages from directories to a catalog."""

from typing import Any

from drpipe.cache.crops import CropCache
from drpipe.datasets import ingestion
from drpipe.datasets.options import DataOptions
from drpipe.datasets.snapshot import Snapshot
from drpipe.engines.session import get_engines
from drpipe.sources.s3 import cache_metadata
from drpipe.tasks import artifacts
from drpipe.tasks.references import CatalogReference, Crops, ImageFiles, StoredListing
from drpipe.tasks.stage import log_info, stage


@stage("discover")
def discover_images(
    data: list[str],
    options: DataOptions | None,
    task: str | None,
    test_fraction: float | None,
    crop_size: int,
) -> ImageFiles:
    """Find the photographs, match them with labels, and hash them."""
    workspace, options = get_engines().workspace, options or DataOptions()
    with cache_metadata():
        snapshot = Snapshot.from_paths(workspace, data, options, task)
        if catalog := snapshot.load_catalog(CropCache(workspace, crop_size).digest, test_fraction):
            return ImageFiles(snapshot, test_fraction, CatalogReference(catalog.uri))
        listing = ingestion.list_and_hash_images(workspace, data, options, task, get_engines())
    stored = StoredListing.save(get_engines().create_output_directory(), listing)
    return ImageFiles(snapshot, test_fraction, stored)


@stage("preprocess")
def preprocess_images(files: ImageFiles, crop_size: int, feature_bytes: int = 0) -> Crops:
    """Decode, find the retina and crop, on Dask."""
    cache = CropCache(get_engines().workspace, crop_size)
    count = ingestion.fill_crops(files.listing.load().images, cache, feature_bytes, get_engines())
    log_info(f"Preprocessed {count:,} photographs; the rest were cached.")
    return Crops(cache, count)


@stage("catalog")
def build_catalog(files: ImageFiles, crops: Crops) -> CatalogReference:
    """Account for every image, group copies, and split the patients."""
    if isinstance(reference := files.listing, StoredListing):
        catalog = ingestion.write_catalog(
            reference.load(), crops.cache, files.snapshot, files.test_fraction, get_engines()
        )
        reference = CatalogReference(catalog.uri)
    summary = reference.summary
    grades = {
        f"grade {grade} ({summary['grade_names'][int(grade)]})": count
        for grade, count in summary["grades"].items()
    }
    counts = summary["images"] | {"patients": summary["patients"]} | grades
    log_info(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
    headline = f"{counts['used']:,} images of {counts['patients']:,} patients"
    artifacts.create_facts_table("data-summary", headline, counts)
    reasons = [{"reason": reason, "images": count} for reason, count in summary["reasons"].items()]
    artifacts.create_table("rejections", f"{counts['rejected']:,} rejected, by reason", reasons)
    return reference


def summarize_data(catalog: CatalogReference, crops: Crops, **computed: int) -> dict[str, Any]:
    return catalog.summary | {
        "catalog": catalog.uri,
        "rejections": catalog.load().rejections_uri,
        "computed": {"preprocess": crops.computed_count, **computed},
    }
