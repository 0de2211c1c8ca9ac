"""The record of withdrawn patients, which keeps them out of every later catalog.

It has a row for each of their images, with hashes only: of the file, of the picture (its
fingerprint), and of its source's name and root directory, its patient's id and its file name.
"""

import io
import uuid
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.cache.compaction import remove_keys
from drpipe.cache.store import FORMAT, list_stores
from drpipe.datasets.catalog import Catalog, apply_inspections
from drpipe.datasets.checksums import has_valid_checksum, serialize_table
from drpipe.datasets.copies import group_resaved
from drpipe.datasets.discovery import Listing
from drpipe.datasets.hashing import remove_from_hash_index
from drpipe.datasets.names import normalize_name, strip_extension
from drpipe.errors import DrpipeError, InputError
from drpipe.imaging.inspection import Inspection
from drpipe.sources.files import split_location
from drpipe.spec import compute_digest
from drpipe.storage import list_children, write_atomic

DIRECTORY, SUFFIX = "withdrawals", ".parquet"
COLUMNS = ["withdrawal", "sha256", "fingerprint", "source", "root", "patient", "file"]
Orphans = list[tuple[str, str, str]]


def read_withdrawals(workspace: UPath) -> pd.DataFrame:
    tables = [pd.DataFrame(columns=COLUMNS, dtype=str)]
    for path in list_children(workspace / DIRECTORY, SUFFIX):
        if not has_valid_checksum(data := path.read_bytes()):
            raise DrpipeError(
                f"{path} does not match its checksum. It records a withdrawn patient. Restore it "
                "from a backup, or delete it, ingest the data and run `drpipe forget` again."
            )
        tables.append(pd.read_parquet(io.BytesIO(data)))
    return pd.concat(tables, ignore_index=True)


def list_withdrawn_hashes(workspace: UPath) -> set[str]:
    return set(read_withdrawals(workspace)["sha256"]) - {""}


def append_withdrawals(workspace: UPath, entries: pd.DataFrame) -> None:
    """Writes the `entries` that are not yet recorded, in a new file for each withdrawal."""
    recorded = pd.MultiIndex.from_frame(read_withdrawals(workspace))
    entries = entries[COLUMNS].drop_duplicates()
    new_entries = entries[~pd.MultiIndex.from_frame(entries).isin(recorded)]
    for withdrawal, rows in new_entries.groupby("withdrawal"):
        path = workspace / DIRECTORY / f"{withdrawal}-{uuid.uuid4().hex[:8]}{SUFFIX}"
        write_atomic(path, serialize_table(rows))


def hash_name(name: str) -> str:
    return name and compute_digest(normalize_name(name))


def get_file_stem(path: str) -> str:
    return strip_extension(path.replace("\\", "/").rpartition("/")[2])


def add_roots(images: pd.DataFrame) -> pd.DataFrame:
    """Adds each source's path as `root` to the rows of one catalog: two clinics' directories may
    have one name. A source of several paths has one root."""

    def get_parent(source: str, location: str) -> str:
        path, member = split_location(location)
        return path.rpartition("/" if member else f"/{source}/")[0]

    parents = pd.Series([*map(get_parent, images["source"], images["location"])], images.index, str)
    return images.assign(
        root=parents.groupby(images["source"]).transform("max") + "/" + images["source"]
    )


def build_entries(images: pd.DataFrame) -> pd.DataFrame:
    """Rows from `add_roots` in the form of the record, without the `withdrawal` column."""
    # Blank frames and empty files are identical across patients, and so identify nobody.
    is_distinctive = (images["verdict"] == "ok") | (images["patient"] == "")
    names = {
        "source": images["source"],
        "root": images["root"],
        "patient": images["patient"].str.replace(r"^[^/]*/", "", regex=True),
        "file": images["image"].map(get_file_stem),
    }
    return pd.DataFrame(
        {key: images[key].where(is_distinctive, "") for key in ("sha256", "fingerprint")}
        | {key: text.map({v: hash_name(v) for v in text.unique()}) for key, text in names.items()}
    )


def _look_up_withdrawals(entries: pd.DataFrame, known: pd.DataFrame, *keys: str) -> pd.Series:
    """For each entry, the withdrawal of a `known` row with equal `keys`, or NaN."""
    known = known[(known[[*keys]] != "").all(axis=1)].drop_duplicates([*keys])
    return entries[[*keys]].merge(known, "left", on=[*keys])["withdrawal"].set_axis(entries.index)


def _is_known(entries: pd.DataFrame, known: pd.DataFrame, key: str) -> np.ndarray:
    """Whether the entry's own withdrawal has a `known` row with an equal `key`."""
    pairs = (pd.MultiIndex.from_frame(table[["withdrawal", key]]) for table in (entries, known))
    return np.asarray(pd.MultiIndex.isin(*pairs))


def match_entries(
    entries: pd.DataFrame, known: pd.DataFrame, copy_groups: np.ndarray | None = None
) -> pd.DataFrame:
    """The `entries` that belong to a withdrawal in `known`, with its `withdrawal` column.

    A copy of a withdrawn photograph identifies the same person in another source, under any id.
    In a source that already has the person's id, a copy under a second id is a filing error: the
    copy matches, with an empty `patient`, and the other images of that id do not.
    `copy_groups` joins further entries as copies of each other.
    """
    combined = pd.concat([entries, known], ignore_index=True)
    hashes = combined["sha256"]
    photos = group_resaved(
        combined.assign(sha256=hashes.mask(hashes == "", combined.index.map(str)))
    )
    entries = entries.assign(photo=photos[: len(entries)])
    known = known.assign(photo=photos[len(entries) :])
    matched = entries.iloc[:0].assign(withdrawal="")
    while True:
        copies = _look_up_withdrawals(entries, known, "photo")
        if copy_groups is not None:
            copies = copies.fillna(copies.groupby(copy_groups).transform("first"))
        candidates = entries.assign(withdrawal=copies).dropna()
        # The same id is linked first, as a renamed directory gives a source a new name.
        identified = known[known["patient"] != ""]
        identified = pd.concat(
            [identified, candidates[_is_known(candidates, identified, "patient")]]
        )
        identified = pd.concat([identified, candidates[~_is_known(candidates, identified, "root")]])
        by_patient = _look_up_withdrawals(entries, identified, "root", "patient")
        previous, matched = (
            matched,
            entries.assign(
                withdrawal=by_patient.fillna(copies),
                patient=entries["patient"].where(by_patient.notna(), ""),
            ).dropna(),
        )
        if matched["patient"].to_dict() == previous["patient"].to_dict():
            return matched[COLUMNS]
        known = pd.concat([known, matched], ignore_index=True)


def filter_orphans(orphans: Orphans, known: pd.DataFrame) -> Orphans:
    """Without the labels of withdrawn images whose files were deleted."""
    files = set(zip(known["source"], known["file"], strict=True))
    return [
        orphan
        for orphan in orphans
        if (hash_name(orphan[0]), hash_name(get_file_stem(orphan[1]))) not in files
    ]


def redact_texts(catalog: Catalog | Listing, image_names: Set[str]) -> dict[str, Any]:
    """The `notes` and `sources` of `catalog`, without the texts that quote one of `image_names`."""

    def is_quoting(text: Any) -> bool:
        return isinstance(text, str) and any(name in text for name in image_names if name)

    return {
        "notes": [note for note in catalog.notes if not is_quoting(note)],
        "sources": [
            {key: "" if is_quoting(value) else value for key, value in source.items()}
            for source in catalog.sources
        ],
    }


def remove_cached_data(workspace: UPath, hashes: Set[str]) -> None:
    for kind in list_children(workspace / "cache" / f"v{FORMAT}"):
        for store in list_stores(workspace, kind.name):
            remove_keys(store, hashes)
    remove_from_hash_index(workspace, hashes)


def exclude_withdrawn(
    listing: Listing, workspace: UPath, inspections: Mapping[str, Inspection] | None = None
) -> Listing:
    """Call before preprocessing, and again with its `inspections`: only they reveal re-encoded
    copies and DICOM patient ids. The matches are recorded, so they are not preprocessed again."""
    if (known := read_withdrawals(workspace)).empty:
        return listing
    images = listing.images.reset_index(drop=True)
    if inspections is None:
        qualified = (images["source"] + "/" + images["patient"]).where(images["patient"] != "", "")
        rows = images.assign(patient=qualified, fingerprint="", verdict="ok")
    else:
        rows = apply_inspections(listing, inspections)
    matched = match_entries(build_entries(add_roots(rows)), known)
    kept, removed = images.drop(matched.index), images.loc[matched.index]
    if inspections is None:  # until it is inspected, a new file may be a blank frame
        matched["sha256"] = matched["sha256"].where(matched["sha256"].isin(known["sha256"]), "")
    texts = redact_texts(listing, set(removed["image"]))
    if len(removed):
        append_withdrawals(workspace, matched)
        remove_cached_data(workspace, set(removed["sha256"]) - set(kept["sha256"]))
        texts["notes"].append(f"Left out {len(removed):,} image(s) of withdrawn patients.")
    if not (kept["status"] == "used").any():
        raise InputError("Every labelled image here belongs to a patient who was withdrawn.")
    orphans = filter_orphans(listing.orphans, known)
    return replace(listing, images=kept.reset_index(drop=True), orphans=orphans, **texts)
