"""A hashed record of a model's training images, used to exclude them from its test sets."""

import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd

from drpipe.bundle import LINEAGE
from drpipe.cache.crops import CropCache
from drpipe.cache.keypoints import KeypointCache
from drpipe.compute import Compute
from drpipe.datasets.copies import group_augmented, group_resaved
from drpipe.jobs.job import Job
from drpipe.jobs.reuse import IN_SAMPLE
from drpipe.spec import compute_digest

TRAINING_RECORD_FILE = "seen.parquet"
NETWORK_PREFIX = "network:"
PARTIAL_RECORD_KEY = "partial_record"  # in the lineage of a version calibrated from an export
UNCHECKED_WARNING = (
    "An exported model has no record of its training images, so drpipe cannot check "
    "overlap with them. If it trained on these images or patients, these results are too "
    "good. To exclude them, use the registered version in its workspace."
)


def _compute_pseudonyms(rows: pd.DataFrame) -> pd.DataFrame:
    texts = {
        "source": rows["source"],
        "folder": rows["location"].str.replace(r"/[^/]*$", "", regex=True),
        "patient": rows["patient"].str.replace(r"^[^/]*/", "", regex=True),
    }
    return pd.DataFrame(
        {
            name: text.map({value: value and compute_digest(value) for value in text.unique()})
            for name, text in texts.items()
        }
    )


def build_training_record(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["sha256", "label", "fingerprint", "keypoints"]].join(_compute_pseudonyms(rows))


def has_complete_record(files: dict[str, bytes]) -> bool:
    return TRAINING_RECORD_FILE in files and not json.loads(files[LINEAGE]).get(PARTIAL_RECORD_KEY)


def serialize_training_record(job: Job) -> bytes:
    """The training rows, then those that only reused networks have seen, marked `inherited`. Each
    network has a column as in `ReusedNetworks`."""
    record = build_training_record(job.training)
    for name in job.recipe.learned:
        folds = np.where(job.roles == "unseen", np.nan, IN_SAMPLE)
        if name not in job.recipe.in_sample_names:
            folds = job.assign_detector_folds(name)
        record[NETWORK_PREFIX + name] = np.nan if name in job.reused_features else folds
    record["inherited"] = False
    if job.reused and len(inherited := job.reused.read_training_record()):
        record = pd.concat([record, inherited.assign(inherited=True)])
    return bytes(record.to_parquet(index=False))


def read_training_record(files: dict[str, bytes]) -> pd.DataFrame:
    seen = pd.read_parquet(io.BytesIO(files[TRAINING_RECORD_FILE]))
    return seen.assign(keypoints=seen.get("keypoints", b""), inherited=seen.get("inherited", False))


def _find_copy_sources(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.Series:
    """For each row that is or copies a training image, that image's source."""
    sources = seen.drop_duplicates("sha256").set_index("sha256")["source"]
    copy_sources = rows["sha256"].map(sources).astype(object)
    if len(unmatched := rows[copy_sources.isna() & (rows["fingerprint"] != "")]):
        columns = ["sha256", "fingerprint", "keypoints"]
        images = pd.concat([unmatched[columns], seen[columns]], ignore_index=True)
        groups = group_augmented(images, group_resaved(images))
        source_by_group = dict(zip(groups[len(unmatched) :], seen["source"], strict=True))
        copy_sources[unmatched.index] = [*map(source_by_group.get, groups[: len(unmatched)])]
    return copy_sources


def find_overlap(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.Series:
    """Rows that are, copy, or share a patient with a training image. An id means the same patient
    only in a source that shares a photograph or a directory with its training source."""
    pseudonyms, copy_sources = _compute_pseudonyms(rows), _find_copy_sources(rows, seen)
    source_by_directory = seen.drop_duplicates("folder").set_index("folder")["source"]
    matches = copy_sources, pseudonyms["folder"].map(source_by_directory)
    links = pd.concat([pd.DataFrame({"own": pseudonyms["source"], "seen": s}) for s in matches])
    is_seen = copy_sources.notna()
    for source, training_source in links.dropna().drop_duplicates().itertuples(index=False):
        patients = seen["patient"][(seen["source"] == training_source) & (seen["patient"] != "")]
        is_seen |= (pseudonyms["source"] == source) & pseudonyms["patient"].isin(patients)
    return is_seen | rows["group"].isin(rows.loc[is_seen, "group"])


def count_shared_ids(rows: pd.DataFrame, seen: pd.DataFrame) -> int:
    return len(set(_compute_pseudonyms(rows)["patient"]) & set(seen["patient"]) - {""})


def restore_keypoints(seen: pd.DataFrame, crops: CropCache, compute: Compute) -> pd.DataFrame:
    """`seen` with the keypoints that a format 1 version lacks, for the crops still cached."""
    keys = set(seen.loc[seen["keypoints"] == b"", "sha256"])
    cache = KeypointCache(crops := replace(crops, include_stale=True))
    # The originals' locations are unknown, so only segments that pass their checksum can be used.
    available = [
        segment.keys[row]
        for segment, rows in crops.store.find_segments(cache.store.find_missing(keys))
        if crops.store.read(segment) is not None
        for row in rows
    ]
    cache.fill(dict.fromkeys(available, ""), compute)
    restored = seen["sha256"].map(cache.load(keys)).astype(object)
    return seen.assign(keypoints=restored.fillna(seen["keypoints"]))
