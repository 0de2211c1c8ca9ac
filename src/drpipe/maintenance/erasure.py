"""Withdraws a patient: records them, and erases what the workspace derived from their images."""

import io
import re
import uuid
from collections.abc import Iterator, Set
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import escape
from upath import UPath

from drpipe.bundle import DamagedModelError
from drpipe.cache import leases
from drpipe.cache.store import Store, get_keys
from drpipe.datasets import withdrawals
from drpipe.datasets.catalog import REDIRECT_SUFFIX, Catalog
from drpipe.datasets.ledger_store import erase_rows, read_ledger
from drpipe.datasets.names import normalize_name
from drpipe.datasets.rows import load_catalog
from drpipe.errors import DrpipeError, InputError
from drpipe.evaluation.assessment import PRIVATE_FILES
from drpipe.imaging.keypoint_matching import group_signatures
from drpipe.maintenance import pruning
from drpipe.maintenance.inventory import PATTERNS, list_entries, require_workspace
from drpipe.permissions import apply_umask
from drpipe.registry.versions import ModelRegistry, list_model_names
from drpipe.registry.withdrawn import count_learned_images
from drpipe.selection.trials import TrialStore
from drpipe.storage import list_children, write_atomic

ROW_KEY = ["source", "patient", "image", "location", "sha256"]
ROW_COLUMNS = [*ROW_KEY, "root", "verdict", "fingerprint", "keypoints"]
ERROR_CASE = re.compile(r'<section class="case">.*?</section>', re.DOTALL)


def _iterate_catalogs(workspace: UPath) -> Iterator[Catalog]:
    for entry in list_entries(workspace, "catalogs"):
        if (path := entry.path.with_name(f"{entry.path.name}.parquet")) in entry.file_sizes:
            try:
                yield Catalog.load(path)
            except DrpipeError as error:
                raise DrpipeError(
                    f"Cannot search every catalog for the patient. {error}"
                ) from error


def _read_known_rows(workspace: UPath) -> pd.DataFrame:
    """The distinct rows of all catalogs, and of the split ledger, which outlasts pruning."""
    rows = pd.DataFrame(columns=ROW_COLUMNS)
    for catalog in _iterate_catalogs(workspace):
        rows = pd.concat([rows, withdrawals.add_roots(catalog.images).filter(ROW_COLUMNS)])
        rows = rows.sort_values("keypoints", key=pd.isna).drop_duplicates([*ROW_KEY, "root"])
    ledger = read_ledger(workspace)[["sha256", "patient"]]
    ledger = ledger[~ledger["patient"].isin({"", *rows["patient"]})]
    ledger = ledger.assign(source=ledger["patient"].str.replace(r"/.*", "", regex=True))
    rows = pd.concat([rows, ledger.assign(verdict="ok", root=ledger["source"])], ignore_index=True)
    keypoints = [value if isinstance(value, bytes) else b"" for value in rows.pop("keypoints")]
    return rows.fillna("").astype(str).assign(keypoints=keypoints)


def _select_named_rows(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """The rows of the patient `name` (ID or SOURCE/ID), or else of the image file `name`."""
    key, patients = normalize_name(name), rows["patient"].map(normalize_name)
    selected = rows[(patients == key) | (patients.str.replace(r"^[^/]*/", "", regex=True) == key)]
    if selected.empty:
        stems = rows["image"].map(withdrawals.get_file_stem)
        is_path = rows["location"].str.endswith(f"/{name.lstrip('/')}") | (rows["image"] == name)
        selected = rows[is_path | (stems == name)]
    return selected


def _match_rows(rows: pd.DataFrame, known: pd.DataFrame, name: str) -> pd.DataFrame:
    """The record's entries for `name`: earlier ones with a negative index, and those of `rows`."""
    entries, named = withdrawals.build_entries(rows), _select_named_rows(rows, name)
    if len(named):
        seeds = entries.loc[named.index[:1]].assign(withdrawal=uuid.uuid4().hex[:12])
    else:  # a repeated call, which finishes an interrupted one
        source, _, patient = name.rpartition("/")
        is_named = known["patient"] == withdrawals.hash_name(patient)
        if source:
            is_named &= known["source"] == withdrawals.hash_name(source)
        if not is_named.any():
            is_named = known["file"] == withdrawals.hash_name(withdrawals.get_file_stem(name))
        seeds = known[known["withdrawal"].isin(known.loc[is_named, "withdrawal"])]
    if seeds.empty:
        raise InputError(
            f"This workspace has no patient or image named {name!r}. Give ID or SOURCE/ID as in "
            "the `patient` column of predictions.csv. For new data, run `drpipe ingest` first."
        )
    matched = withdrawals.match_entries(entries, seeds, group_signatures([*rows["keypoints"]]))
    if len(named) and matched.empty:
        raise InputError(f"{name!r} has no label and no patient id, so nothing derives from it.")
    if not named.index.isin(matched.index).all():
        examples = named.groupby([entries["root"], "patient"]).first().reset_index("patient")
        choices = sorted(examples["patient"] + " (" + examples["location"] + ")")
        raise InputError(
            f"{name!r} names several patients who share no photograph: {', '.join(choices[:10])}. "
            "Give SOURCE/ID, or the path of one of the patient's images."
        )
    return pd.concat([seeds.set_axis(-1 - np.arange(len(seeds))), matched])


def _describe_versions(workspace: UPath, hashes: Set[str]) -> dict[str, list[Any]]:
    learned, unchecked = [], []
    for name in list_model_names(workspace):
        registry = ModelRegistry(workspace, name)
        aliases = registry.group_aliases()
        for number, version in registry.read_versions(registry.list_numbers()).items():
            if (
                isinstance(version, DamagedModelError)
                or (count := count_learned_images(version, hashes)) is None
            ):
                unchecked.append(f"{name}:{number}")
            elif count:
                row = {"model": name, "version": number, "images": count}
                learned.append(row | {"aliases": aliases[number]})
    return {"versions": learned, "unchecked_versions": unchecked}


def _redact_errors_page(page: str, names: Set[str]) -> bytes | None:
    cells = [f">{escape(name)}<" for name in names]

    def is_named(text: str) -> bool:
        return any(cell in text for cell in cells)

    if not is_named(page):
        return None
    page = ERROR_CASE.sub(lambda case: "" if is_named(case[0]) else case[0], page)
    return b"" if is_named(page) else page.encode()  # a page with other markup is emptied


def _redact_table(path: UPath, names: Set[str]) -> bytes | None:
    is_csv, data = path.suffix == ".csv", io.BytesIO(path.read_bytes())
    table = pd.read_csv(data, dtype=str, keep_default_na=False) if is_csv else pd.read_parquet(data)
    # A CSV has an apostrophe before text that resembles a formula.
    cells = {*names, *(f"'{name}" for name in names)}
    if not (is_named := table.filter(["image", "patient"]).isin(cells).any(axis=1)).any():
        return None
    kept = table[~is_named]
    return kept.to_csv(index=False).encode() if is_csv else kept.to_parquet(index=False)


def _redact_reports(workspace: UPath, names: Set[str]) -> Iterator[tuple[UPath, bytes]]:
    """The new content of each report file that mentions an image or patient in `names`."""
    for directory in list_children(workspace / "reports") + list_children(
        workspace / "comparisons"
    ):
        for path in list_children(directory):
            if path.name == PRIVATE_FILES["errors"]:
                data = _redact_errors_page(path.read_bytes().decode(), names)
            elif path.name in (PRIVATE_FILES["predictions"], "predictions.parquet"):
                data = _redact_table(path, names)
            else:
                continue
            if data is not None:
                yield path, data


def _redact_catalog(catalog: Catalog, rows: pd.DataFrame, entries: pd.DataFrame) -> Catalog | None:
    keys, removed_keys = (pd.MultiIndex.from_frame(t[ROW_KEY]) for t in (catalog.images, rows))
    is_removed, orphans = (
        keys.isin(removed_keys),
        withdrawals.filter_orphans(catalog.orphans, entries),
    )
    if not is_removed.any() and orphans == catalog.orphans:
        return None
    images = catalog.images[~is_removed].reset_index(drop=True)
    texts = withdrawals.redact_texts(catalog, set(rows["image"]))
    return replace(catalog, images=images, orphans=orphans, **texts)


def _replace_catalog(workspace: UPath, original: Catalog, redacted: Catalog) -> None:
    """Versions are immutable and name the original, so a redirect takes its path."""
    path = UPath(original.uri)
    write_atomic(path.with_suffix(REDIRECT_SUFFIX), UPath(redacted.save(workspace)).name.encode())
    UPath(original.rejections_uri).unlink(missing_ok=True)
    path.unlink()


def _erase_patient(workspace: UPath, name: str, dry_run: bool) -> dict[str, Any]:
    known_rows = _read_known_rows(workspace)
    entries = _match_rows(known_rows, withdrawals.read_withdrawals(workspace), name)
    is_matched = known_rows.index.isin(entries.index)
    rows = known_rows[is_matched]
    hashes = set(entries["sha256"]) - {""}
    cache_keys = hashes | (set(rows["sha256"]) - {"", *known_rows.loc[~is_matched, "sha256"]})
    patients = set(rows.loc[entries.loc[rows.index, "patient"] != "", "patient"])
    photographs = rows[rows["location"] != ""].drop_duplicates("location")
    inventory = {directory: list_entries(workspace, directory) for directory in PATTERNS}
    trials = inventory["networks"] + inventory["searches"]
    training_hashes = {entry: TrialStore(entry.path).read_photographs() for entry in trials}
    derived = pruning.select_derived_entries(inventory, training_hashes, hashes)
    unique_ids = patients - set(known_rows.loc[~is_matched, "patient"])
    reports = dict(_redact_reports(workspace, (unique_ids | set(rows["image"])) - {""}))
    cached = {
        key
        for entry in inventory["cache"]
        for key in get_keys(Store(entry.path).list_segments()) & cache_keys
    }
    if not dry_run:
        # The record is first and the catalogs are last, so a repeated call finds what remains.
        withdrawals.append_withdrawals(workspace, entries)
        files = pruning.merge_files([*derived, *inventory["snapshots"]])
        pruning.delete_files(workspace, {*files, *dict(pruning.find_leftovers(inventory))})
        withdrawals.remove_cached_data(workspace, cache_keys)
        for path, data in reports.items():
            write_atomic(path, data)
        erase_rows(workspace, hashes, unique_ids)
    catalog_count = 0
    for catalog in _iterate_catalogs(workspace):
        if redacted := _redact_catalog(catalog, rows, entries):
            catalog_count += 1
            if not dry_run:
                _replace_catalog(workspace, catalog, redacted)
    load_catalog.cache_clear()
    return {
        "patient": name,
        "dry_run": dry_run,
        "withdrawal": None if dry_run else entries["withdrawal"].iloc[0],
        "patients": sorted(patients),
        "images": sorted(photographs["location"]),
        "cached_images": len(cached),
        "catalogs": catalog_count,
        "reports": sorted(map(str, reports)),
        "networks": sorted(str(e.path) for e in derived if e in inventory["networks"]),
        **_describe_versions(workspace, hashes),
    }


def forget_patient(workspace: UPath, name: str, dry_run: bool = False) -> dict[str, Any]:
    """Writes only below `workspace`, and changes no registered version."""
    if not name.strip():
        raise InputError("`patient` is empty. Give ID, SOURCE/ID or an image's file name.")
    require_workspace(workspace)
    with ExitStack() as stack:
        stack.enter_context(apply_umask(workspace))
        if not dry_run:
            stack.enter_context(leases.hold_prune_lease(workspace))
        return _erase_patient(workspace, name.strip(), dry_run)
