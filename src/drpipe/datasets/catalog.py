"""The status of every image: used, with its grade and split, or rejected, with the reason."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from drpipe.compute import Compute
from drpipe.datasets import filter_kinds
from drpipe.datasets.components import get_group_minimum
from drpipe.datasets.copies import group_augmented, group_resaved
from drpipe.datasets.discovery import NO_LABEL, Listing
from drpipe.datasets.export import write_table
from drpipe.datasets.extra_columns import name_extra_columns
from drpipe.datasets.splits import ALL_TEST, assign_splits
from drpipe.errors import DrpipeError, InputError
from drpipe.imaging.dicom_patients import resolve_patients
from drpipe.imaging.inspection import Inspection
from drpipe.spec import compute_digest
from drpipe.storage import write_atomic
from drpipe.targets import TARGETS, Target

FORMAT = 1
REDIRECT_SUFFIX = ".redirect"
CONFLICT_REASON = "conflicting grades"
LEAKAGE_REASON = (
    "joins training and test: it is on the test side, and a copy or a patient connects it to "
    "the training side (a new workspace splits afresh)"
)
_INSPECTION_COLUMNS = ("width", "height", "brightness", "contrast", "sharpness", "fingerprint")


@dataclass(eq=False)
class Catalog:
    images: pd.DataFrame
    scale: str  # the target's name
    sources: list[dict[str, Any]]
    orphans: list[tuple[str, str, str]]  # labels without an image
    notes: list[str]
    uri: str = ""  # set by `save` and `load`
    definition: dict[str, Any] | None = None  # of the target, unless it is the built-in `scale`
    extra_columns: list[str] = field(default_factory=list)  # from the label tables
    by: list[str] = field(default_factory=list)  # the columns whose groups get their own metrics
    contrast_filter: str | None = None  # of the used images; None if they were not compared

    @property
    def target(self) -> Target:
        return Target(**self.definition) if self.definition else TARGETS[self.scale]

    @property
    def rejections_uri(self) -> str:
        path = UPath(self.uri)
        return str(path.with_name(f"{path.stem}-rejections.csv"))

    @cached_property
    def used(self) -> pd.DataFrame:
        return self.images[self.images["status"] == "used"].reset_index(drop=True)

    @property
    def assessable(self) -> pd.DataFrame:
        """The used images, and the labelled but ungradable ones, which count for coverage."""
        images = self.images
        is_refused = images["verdict"].isin(["ungradable", "unreadable"]) & (images["grade"] >= 0)
        return images[(images["status"] == "used") | is_refused]

    @cached_property
    def digest(self) -> str:
        """Identifies everything that a model is trained and tested on, independent of paths.

        Patient ids and source names are excluded; which images share a patient is included.
        """
        rows = self.assessable
        # The name of a group without a used image may derive from a path.
        rows = rows.assign(group=rows["group"].where(rows["group"].isin(self.used["group"]), ""))
        columns = ("patient", "sha256", "grade", "eye", "verdict", "group", "split")
        by_patient = defaultdict(list)
        for patient, *values in zip(*(rows[name].tolist() for name in columns), strict=True):
            by_patient[patient].append(values)
        without_patient = sorted(by_patient.pop("", []))
        target = self.definition or self.scale
        return compute_digest(target, without_patient, sorted(map(sorted, by_patient.values())))

    def summarize(self) -> dict[str, Any]:
        """`patients` counts an image whose patient is unknown as one, as the splits do."""
        images, used = self.images, self.used
        reasons = _count_reasons(images)
        copies = images.loc[images["photo"] != "", "photo"].value_counts().loc[lambda n: n > 1]
        conflicts = images.loc[images["reason"].str.startswith(CONFLICT_REASON), "photo"]
        grades = range(len(self.target.grades))
        return {
            "images": _count_images(images),
            "scale": self.scale,
            "patients": _count_patients(used),
            "grades": {str(grade): int((used["grade"] == grade).sum()) for grade in grades},
            "grade_names": list(self.target.grades),
            "contrast_filter": self.contrast_filter,
            "labels_without_image": len(self.orphans),
            "images_without_label": reasons.get(NO_LABEL, 0),
            "images_without_patient": int((used["patient"] == "").sum()),
            "reasons": reasons,
            "sources": [
                source | _count_images(images[images["source"] == source["name"]])
                for source in self.sources
            ],
            "splits": {
                split: {"images": len(rows), "patients": _count_patients(rows)}
                for split in ("train", "test")
                for rows in [used[used["split"] == split]]
            },
            "duplicates": {"groups": len(copies), "images": int(copies.sum())},
            "conflicts": {"groups": conflicts.nunique(), "images": len(conflicts)},
            "notes": self.notes,
        }

    def summarize_for_sharing(self) -> dict[str, Any]:
        """`summarize` without `notes`, `tables` and `example`, which contain the user's paths."""
        summary = self.summarize()
        sources = [
            {key: value for key, value in source.items() if key not in ("tables", "example")}
            for source in summary["sources"]
        ]
        return {key: value for key, value in summary.items() if key != "notes"} | {
            "sources": sources
        }

    def save(self, workspace: UPath) -> str:
        metadata = {f.name: getattr(self, f.name) for f in fields(self)}
        del metadata["images"], metadata["uri"]
        table = pa.Table.from_pandas(self.images, preserve_index=False)
        table = table.replace_schema_metadata(
            {"drpipe": json.dumps({"format": FORMAT, **metadata})}
        )
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd")
        data = sink.getvalue().to_pybytes()
        path = workspace / "catalogs" / _get_file_name(data)
        self.uri = str(path)
        self.write_rejections()
        write_atomic(path, data)
        return self.uri

    def write_rejections(self) -> None:
        rejected = self.images.loc[self.images["status"] != "used", ["source", "image", "reason"]]
        orphans = [
            (source, name, f"label without image: {table_row}")
            for source, name, table_row in self.orphans
        ]
        rows = [*rejected.itertuples(index=False), *orphans]
        write_table(pd.DataFrame(rows, columns=rejected.columns), UPath(self.rejections_uri))

    @classmethod
    def load(cls, uri: str | UPath) -> Self:
        path = follow_redirects(UPath(uri))
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the catalog {uri}. Run drpipe ingest.") from error
        if path.name != _get_file_name(data):
            raise DrpipeError(
                f"The catalog {uri} is corrupt: its content does not match the checksum in its "
                "name. Delete it, and run drpipe ingest to rebuild the catalog of the current data."
            )
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        metadata = json.loads(table.schema.metadata[b"drpipe"])
        if (stored_format := metadata.pop("format")) != FORMAT:
            raise InputError(
                f"{uri} has format {stored_format}, not {FORMAT}. Run drpipe ingest again."
            )
        metadata["orphans"] = [tuple(orphan) for orphan in metadata["orphans"]]
        return cls(table.to_pandas(), **metadata, uri=str(path))


def follow_redirects(path: UPath) -> UPath:
    """Withdrawing a patient replaces a catalog by a file that names its redacted copy."""
    while not path.exists() and (redirect := path.with_suffix(REDIRECT_SUFFIX)).exists():
        path = path.with_name(redirect.read_text())
    return path


def _get_file_name(data: bytes) -> str:
    """Content-addressed: the name is the checksum, and no other catalog can overwrite the file."""
    return f"{hashlib.sha256(data).hexdigest()[:24]}.parquet"


def _count_images(images: pd.DataFrame) -> dict[str, int]:
    used_count = int((images["status"] == "used").sum())
    return {"found": len(images), "used": used_count, "rejected": len(images) - used_count}


def _count_patients(images: pd.DataFrame) -> int:
    return images["patient"].mask(images["patient"] == "", images["photo"]).nunique()


def _count_reasons(images: pd.DataFrame) -> dict[str, int]:
    reasons = images.loc[images["status"] != "used", "reason"]
    return reasons.str.replace(r"(?s):.*", "", regex=True).value_counts().to_dict()


def build_catalog(
    listing: Listing,
    inspections: Mapping[str, Inspection],
    workspace: UPath,
    test_fraction: float | None,
    keypoints: Mapping[str, bytes] | None = None,
    compute: Compute | None = None,
) -> Catalog:
    images = apply_inspections(listing, inspections)
    contrast_filter = listing.contrast_filter
    if test_fraction != ALL_TEST or contrast_filter:  # in evaluation, the model refuses other kinds
        contrast_filter = filter_kinds.reject_other_filters(images, contrast_filter)
    images["keypoints"] = [(keypoints or {}).get(key, b"") for key in images["sha256"].tolist()]
    used = images[images["status"] == "used"].sort_values("sha256")
    resaved_groups = group_resaved(used)
    # Keypoints also match an eye photographed at another visit, whose grade may validly differ.
    _reject_conflicts(images, used.assign(photo=resaved_groups).sort_index())
    copy_groups = group_augmented(used, resaved_groups, compute)
    photos = get_group_minimum(used["sha256"], copy_groups).str[:16]
    images["photo"] = photos.reindex(images.index, fill_value="")
    _check_rejected_fraction(images, listing.max_rejected)  # before the ledger is written

    rows = images[images["verdict"] != ""]
    is_refused = rows["verdict"] != "ok"
    keys = rows["sha256"].mask(
        is_refused, _compute_refused_keys(rows[is_refused], rows.loc[~is_refused, "patient"])
    )
    rows = rows.assign(
        sha256=keys,
        photo=rows["photo"].mask(is_refused, keys),
        grade=rows["grade"].mask(is_refused, -1),
    )
    splits = assign_splits(rows, workspace, test_fraction)
    images[["group", "split"]] = splits.reindex(images.index, fill_value="")
    is_leaking = (images["status"] == "used") & (images["split"] == "")
    images.loc[is_leaking, ["status", "reason"]] = "rejected", LEAKAGE_REASON
    _check_rejected_fraction(images, listing.max_rejected)
    notes = listing.notes + _describe_shared_ids(images)
    notes += [] if test_fraction == ALL_TEST else _describe_splits(images, test_fraction)
    if contrast_filter and contrast_filter != "none":
        notes.append(
            f"The images are {filter_kinds.DESCRIPTIONS[contrast_filter]}. A model trained on them "
            "grades only that kind."
        )
    names = name_extra_columns(images.columns)
    return Catalog(
        images.rename(columns=names),
        listing.scale,
        listing.sources,
        listing.orphans,
        notes,
        definition=listing.definition,
        extra_columns=list(names.values()),
        by=[names.get(column, column) for column in listing.by],
        contrast_filter=contrast_filter,
    )


def _compute_refused_keys(refused: pd.DataFrame, gradable_patients: pd.Series) -> pd.Series:
    """Ledger keys that include the patient: blank frames and empty files are identical across
    patients, and must not connect them."""
    file_names = refused["location"].str.replace(r"^.*/", "", regex=True)
    contents = refused["sha256"].mask(refused["sha256"] == "", file_names)
    # Only this key identifies a patient without a gradable image once the source is renamed.
    patient_ids = refused["patient"].str.replace(r"^[^/]*/", "", regex=True)
    patients = refused["patient"].where(refused["patient"].isin(gradable_patients), patient_ids)
    keys = [compute_digest(*pair) for pair in zip(contents, patients, strict=True)]
    return pd.Series(keys, index=refused.index, dtype=str)


def apply_inspections(listing: Listing, inspections: Mapping[str, Inspection]) -> pd.DataFrame:
    images = listing.images.reset_index(drop=True)
    default_inspection = Inspection(status="ok")
    is_used = images["status"] == "used"
    hashes = images["sha256"].where(is_used, "").tolist()
    row_inspections = [inspections[sha256] if sha256 else default_inspection for sha256 in hashes]

    def get_column(name: str) -> pd.Series:
        return pd.Series([getattr(inspection, name) for inspection in row_inspections])

    is_unopened = images["reason"].str.startswith("unreadable")  # so never hashed or inspected
    verdict = get_column("status").where(is_used, "").mask(is_unopened, "unreadable")
    is_failed = is_used & (verdict != "ok")
    # Precedence of patient ids: label table, then DICOM tags, then file name.
    dicom_patients = pd.Series(
        resolve_patients(row_inspections, images["patient"], images["source"]), dtype=str
    )
    is_inferred = [location in listing.guessed for location in images["location"].tolist()]
    patient = images["patient"].mask(np.array(is_inferred), dicom_patients)
    return images.assign(
        patient=(images["source"] + "/" + patient).where(patient != "", ""),
        eye=images["eye"].mask(images["eye"] == "", get_column("eye")),
        status=images["status"].mask(is_failed, "rejected"),
        reason=images["reason"].mask(is_failed, verdict + ": " + get_column("reason")),
        verdict=verdict,
        flags=[";".join(inspection.flags) for inspection in row_inspections],
        outline=[np.array(inspection.outline, dtype=float) for inspection in row_inspections],
        **filter_kinds.build_filter_columns(row_inspections),
        **{name: get_column(name) for name in _INSPECTION_COLUMNS},
    ).astype(dict.fromkeys(("brightness", "contrast", "sharpness"), float))


def _reject_conflicts(images: pd.DataFrame, used: pd.DataFrame) -> None:
    """Reject all copies of a photograph whose grades differ, as the correct one is unknown."""
    conflicting = used[used.groupby("photo")["grade"].transform("nunique") > 1]
    examples: dict[int, dict[int, str]] = {}
    for row in conflicting.itertuples():
        examples.setdefault(row.photo, {}).setdefault(row.grade, f"{row.image} is {row.grade}")
    images.loc[conflicting.index, "status"] = "rejected"
    images.loc[conflicting.index, "reason"] = [
        f"{CONFLICT_REASON}: copies of one photograph, where "
        f"{' and '.join(examples[photo].values())}"
        for photo in conflicting["photo"]
    ]


def _check_rejected_fraction(images: pd.DataFrame, max_rejected: float) -> None:
    graded = images[(images["grade"] >= 0) & ~images["reason"].str.startswith(filter_kinds.REASON)]
    rejected = graded[graded["status"] != "used"]
    if len(rejected) < len(graded) and len(rejected) / len(graded) <= max_rejected:
        return
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in _count_reasons(graded).items())
    examples = "".join(f"\n  {row.image}: {row.reason}" for row in rejected[:3].itertuples())
    if len(rejected) == len(graded):
        raise InputError(f"No image is usable ({reasons}). Check or replace the files.{examples}")
    raise InputError(
        f"{len(rejected):,} of {len(graded):,} labelled images were rejected ({reasons}), over the "
        f"limit of {max_rejected:.0%}. Replace them, or raise the limit with "
        f"--max-rejected.{examples}"
    )


def _describe_shared_ids(images: pd.DataFrame) -> list[str]:
    ids = images["patient"].drop_duplicates().str.replace(r"^[^/]*/", "", regex=True)
    if not (shared_count := ids[ids.duplicated()].nunique()):
        return []
    return [
        f"{shared_count:,} patient ids occur in several sources, and are taken for different "
        "people. If they are the same, give one table for all the paths with --labels."
    ]


def _describe_splits(images: pd.DataFrame, test_fraction: float | None) -> list[str]:
    used = images[images["status"] == "used"]
    notes = []
    if test_fraction != 0 and used["split"].nunique() == 1:
        notes.append(
            f"Every image is in the {used['split'].iloc[0]} set: there are too few patients, "
            "or an official split or an earlier run in this workspace put them there."
        )
    for source, rows in used[used["official"] != ""].groupby("source"):
        is_official_test = rows["official"] == "test"
        if test_fraction == 0 or not is_official_test.any():
            continue
        notes.append(f"{source} has an official test set, which takes the place of a fraction.")
        if moved_count := (is_official_test != (rows["split"] == "test")).sum():
            notes.append(
                f"{moved_count:,} images of {source} are not on their official side, because this "
                "workspace placed them earlier or their patient is on both."
            )
    return notes
