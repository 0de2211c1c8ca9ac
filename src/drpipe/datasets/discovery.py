"""Turn the paths that a user names into a list of images, without reading any pixels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from drpipe.datasets.aliases import Attributes, find_aliases
from drpipe.datasets.extra_columns import build_extra_columns, find_group_columns
from drpipe.datasets.grades import NO_GRADE, UNGRADABLE
from drpipe.datasets.labels import PredictionsError, Table
from drpipe.datasets.matching import Match, match_rows
from drpipe.datasets.names import find_split, normalize_name, parse_patient_and_eye
from drpipe.datasets.options import DataOptions
from drpipe.datasets.patients import Identity, find_directory_eye, infer_identities, prefer_ids
from drpipe.datasets.sources import (
    Source,
    check_unread_tables,
    describe_packed_files,
    find_tables,
    find_widefield_files,
    read_named_tables,
    read_sources,
)
from drpipe.datasets.translation import resolve_scales, translate_grade
from drpipe.datasets.vocabulary import find_builtin_target
from drpipe.datasets.walk import File, find_images, list_files
from drpipe.errors import InputError
from drpipe.sources.archives import ARCHIVE
from drpipe.sources.files import split_location
from drpipe.sources.filesystems import is_directory, make_absolute
from drpipe.sources.s3 import cache_metadata
from drpipe.sources.shards import is_parquet
from drpipe.targets import RETINOPATHY_SCALES, TARGETS, Target

NO_LABEL = "no label"
COLUMNS = ["source", "image", "location", "patient", "eye", "grade", "official", "status", "reason"]
log = logging.getLogger("drpipe")


@dataclass(frozen=True)
class Listing:
    images: pd.DataFrame  # COLUMNS; a reason is a category, then perhaps ": " and the detail
    scale: str  # the target's name
    max_rejected: float = DataOptions().max_rejected
    sources: list[dict[str, Any]] = field(default_factory=list)
    orphans: list[tuple[str, str, str]] = field(default_factory=list)  # source, name, table's row
    notes: list[str] = field(default_factory=list)  # messages for the user
    guessed: frozenset[str] = frozenset()  # locations whose patient no table states
    definition: dict[str, Any] | None = None  # of the target, unless it is the built-in `scale`
    by: list[str] = field(default_factory=list)  # columns of `images`
    contrast_filter: str | None = None  # as the user chose

    @property
    def target(self) -> Target:
        return Target(**self.definition) if self.definition else TARGETS[self.scale]


def _apply_default_target(options: DataOptions, target_name: str | None) -> DataOptions:
    """Without --target: the recipe's task, else the target that --scale or --grade-column imply."""
    if target_name and target_name not in TARGETS and not options.target:
        raise InputError(f"Give the grades of {target_name} with --target and --grades.")
    implied: str | None = options.scale if options.scale not in RETINOPATHY_SCALES else None
    if not options.scale and options.grade_column:
        implied = find_builtin_target(options.grade_column)
    return options.model_copy(update={"target": options.target or target_name or implied})


def discover_images(
    paths: Sequence[str], options: DataOptions, target_name: str | None = None
) -> Listing:
    sources = read_sources(paths, options := _apply_default_target(options, target_name))
    target, scales = resolve_scales(sources, options)
    splits = {
        file: split for source in sources for file, split in _get_official_splits(source).items()
    }
    attributes = {
        file: (*_get_attributes(row), splits[file])
        for source in sources
        for file, row in source.matches.items()
    }
    aliases = find_aliases((file for source in sources for file in source.images), attributes)
    rows: list[tuple] = []
    extras, examples = [], {}
    for source in sources:
        source.images = [file for file in source.images if file not in aliases]
        source.notes += _describe_unassigned(source, splits)
        identities, note = _resolve_identities(source.images, source.matches, for_split=True)
        source.notes += filter(None, [note])
        source_rows = _build_rows(source, identities, splits, scales, target)
        examples[source.name] = _describe_example(source, source_rows, target)
        rows += source_rows
        extras += [row.label.extras if (row := source.matches.get(f)) else {} for f in identities]
    images = pd.DataFrame(rows, columns=COLUMNS).join(build_extra_columns(extras))
    if not (images["status"] == "used").any():
        raise InputError(
            f"None of the {len(images):,} images has a grade in {sources[0].tables[0].title}. "
            "Fill in the grades, or choose with --labels and --grade-column."
        )
    return Listing(
        images,
        target.name,
        options.max_rejected,
        sources=[
            {
                "name": source.name,
                "layout": ", ".join(sorted({table.layout.name for table in source.tables})),
                "scale": ", ".join(sorted({scales[table] for table in source.tables})),
                "tables": [table.title for table in source.tables],
                "example": examples[source.name],
            }
            for source in sources
        ],
        orphans=[
            (source.name, row.label.image, str(row)) for source in sources for row in source.orphans
        ],
        notes=[note for source in sources for note in source.notes] + _describe_aliases(aliases),
        guessed=frozenset(
            file.location
            for source in sources
            for file, row in source.matches.items()
            if not row.label.patient
        ),
        definition=None if target == TARGETS.get(target.name) else target.model_dump(mode="json"),
        by=find_group_columns(options.by, images.columns),
        contrast_filter=options.contrast_filter,
    )


def _describe_example(source: Source, rows: list[tuple], target: Target) -> str:
    """Where the labels come from, and how the first labelled image was read."""
    for file, (_, image, _, patient, eye, grade, *_) in zip(source.images, rows, strict=True):
        if grade >= 0:
            table, label = source.matches[file]
            return (
                f"Labels from {table.title}{f' ({table.columns})' if table.columns else ''}. "
                f"Example: {image} is patient {patient or 'unknown'}, {eye or 'unknown'} eye, and "
                f"{label.grade_text!r} is {target.name} grade {grade} ({target.grades[grade]})."
            )
    return ""


def _get_attributes(row: Match) -> Attributes:
    grade = row.label.grade
    return str(grade.value) if grade and grade != NO_GRADE else "", row.label.patient, row.label.eye


def _describe_aliases(aliases: set[File]) -> list[str]:
    if not aliases:
        return []
    return [
        f"Skipped {len(aliases):,} path(s), such as {min(aliases).display_path}, "
        "that link to images which are already listed."
    ]


def _describe_unassigned(source: Source, splits: dict[File, str]) -> list[str]:
    labelled = [file for file in source.images if file in splits]
    unassigned = [file for file in labelled if not splits[file]]
    if len(unassigned) in (0, len(labelled)):
        return []
    return [
        f"{len(unassigned):,} labelled image(s), such as {unassigned[0].display_path}, have no "
        "official split while others do, and are assigned by --test-fraction. To hold them out, "
        "name their directory or split value `test`."
    ]


def _resolve_identities(
    files: list[File], matches: dict[File, Match], *, for_split: bool
) -> tuple[dict[File, Identity], str]:
    """Each file's patient and eye from its table row, or else from its path; and a note."""
    labels = {file: matches[file].label for file in files if file in matches}
    eyes = {file: label.eye for file, label in labels.items()}
    stated = {file: label.patient for file, label in labels.items() if label.patient}
    if secondary := [file for file in stated if labels[file].is_patient_secondary]:
        # Recorded splits hold the ids of `ID_EYE` names.
        names = [parse_patient_and_eye(file.name)[0] for file in stated]
        ids = dict(zip(stated, prefer_ids(names, list(stated.values())), strict=True))
        stated |= {file: ids[file] for file in secondary}
    # Unlabelled files, such as masks, are not used and must not obscure the structure.
    used = [file for file in (labels if for_split else files) if file not in stated]
    inferred, note = infer_identities(used, eyes, for_split=for_split)
    identities = {}
    for file in files:
        patient, eye = inferred.get(file) or parse_patient_and_eye(file.name)
        identities[file] = Identity(stated.get(file, patient), eyes.get(file) or eye)
    return identities, note


def _build_rows(
    source: Source,
    identities: dict[File, Identity],
    splits: dict[File, str],
    scales: dict[Table, str],
    target: Target,
) -> list[tuple]:
    spellings: dict[str, str] = {}
    rows = []
    for file, (patient, eye) in identities.items():
        grade, reason = -1, NO_LABEL
        if (row := source.matches.get(file)) and row.label.grade:
            if row.label.grade == UNGRADABLE:
                reason = "labelled ungradable"
            elif row.label.grade == NO_GRADE:
                reason = f"{NO_LABEL}: {row} states no grade"
            else:
                grade = translate_grade(row.label.grade.value, scales[row.table], target)
                reason = ""
        spelling = spellings.setdefault(normalize_name(patient), patient)
        outcome = (splits.get(file, ""), "rejected" if reason else "used", reason)
        rows.append((source.name, file.display_path, file.location, spelling, eye, grade, *outcome))
    return rows


def _get_official_splits(source: Source) -> dict[File, str]:
    """From a split column, else the table's name, else the directory's."""
    start = 0 if len(source.paths) > 1 else 1
    splits = {
        file: row.label.split
        or row.label.table_split
        or (find_split(row.table.parts[-1:]) if len(source.tables) > 1 else "")
        or find_split(file.parts[start:-1])
        for file, row in source.matches.items()
    }
    # A name that all images share, such as `test`, divides nothing.
    if "train" in splits.values() or len(set(splits.values())) > 1:
        return splits
    return {file: row.label.split for file, row in source.matches.items()}


@cache_metadata()
def list_images(paths: Sequence[str], options: DataOptions) -> pd.DataFrame:
    """Every image to predict, with its patient and eye where a table or its name gives them."""
    images: dict[str, File] = {}
    matches: dict[File, Match] = {}
    for path in paths:
        files = list_files(path)
        is_single_file = not is_directory(make_absolute(path)) and not ARCHIVE.search(path)
        is_single_file = is_single_file and len(files) == 1
        image_files = set(files) if is_single_file else find_images(files)
        new_files = [file for file in files if file in image_files]
        new_files = [file for file in new_files if images.setdefault(file.location, file) is file]
        for note in [] if is_single_file else describe_packed_files(files):
            log.warning(note)
        if not options.labels and not is_single_file:
            matches |= _match_nearby_tables(new_files, files, options)
    if not images:
        raise InputError(
            f"Found no images in {', '.join(paths[:3])}. "
            "Name photographs, or directories or zip files that hold them."
        )
    if options.labels:
        tables = read_named_tables(options, graded=False)
        matches, _ = match_rows(list(images.values()), tables)
        if not matches:
            raise InputError(
                f"No row of {tables[0].title} names one of these images. "
                "Check --labels and --image-column."
            )
    attributes = {file: _get_attributes(row) for file, row in matches.items()}
    aliases = find_aliases(images.values(), attributes)
    listed = [file for file in images.values() if file not in aliases]
    identities, note = _resolve_identities(listed, matches, for_split=False)
    if note:
        log.warning(note)
    scope_indices: dict[object, int] = {}
    unique_ids: dict[tuple[object, str], str] = {}
    used_ids: set[str] = set()
    rows = []
    for file, (patient, eye) in identities.items():
        row = matches.get(file)
        # An id is unique only within its table, or within the directory that holds it.
        scope = row.table if row and row.label.patient else _get_scope(file)
        key = scope, normalize_name(patient)
        if patient and key not in unique_ids:
            name, number = patient, scope_indices.setdefault(scope, len(scope_indices) + 1)
            while name in used_ids:
                name = f"{name}#{number}"
            unique_ids[key] = name
            used_ids.add(name)
        is_guessed = not (row and row.label.patient)
        rows.append((file.display_path, file.location, unique_ids.get(key, ""), eye, is_guessed))
    # An id from a path never pairs with an id from a table.
    unlisted = [image for image, _, patient, _, is_guessed in rows if patient and is_guessed]
    if unlisted and not all(is_guessed for *_, is_guessed in rows):
        log.warning(
            f"The table gives no patient for {len(unlisted):,} image(s), such as {unlisted[0]}, "
            "so they are not paired with the images that it lists."
        )
    unpaired = [image for image, _, patient, eye, _ in rows if not (patient and eye)]
    if unpaired and len(unpaired) < len(rows):
        log.warning(
            f"No table row or file name gives the patient and eye of {len(unpaired):,} image(s), "
            f"such as {unpaired[0]}. Without DICOM tags they are graded without a fellow eye."
        )
    for note in _describe_aliases(aliases):
        log.warning(note)
    return pd.DataFrame(rows, columns=["image", "location", "patient", "eye", "guessed"])


def _get_scope(file: File) -> tuple[str, ...]:
    """The file's directory, without the levels that name an eye."""
    path, member = split_location(file.location)
    if member and is_parquet(path):  # shards divide one data set arbitrarily
        return (path.rpartition("/")[0],)
    directories = file.location.replace("\\", "/").split("/")[:-1]
    return tuple(name for name in directories if not find_directory_eye((name,)))


def _match_nearby_tables(
    images: list[File], files: list[File], options: DataOptions
) -> dict[File, Match]:
    """Prediction needs no table, but one that is present decides which eyes are paired."""
    widefield = find_widefield_files(files)
    images = [file for file in images if file not in widefield]
    files = [file for file in files if file not in widefield]
    tables, errors = find_tables(files, options, graded=False)
    matches = match_rows(images, tables)[0]
    notes = check_unread_tables(errors, len(images) - len(matches))
    if images and not matches:
        notes += [f"No row of {table.title} names one of the images." for table in tables[:5]]
        if errors and (options.image_column or options.patient_column or options.eye_column):
            raise errors[0]
        notes += [
            f"Skipped: {error}" for error in errors[:5] if not isinstance(error, PredictionsError)
        ]
    for note in notes:
        log.warning(note)
    return matches
