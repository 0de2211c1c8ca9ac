"""Group paths into sources, and find each source's labels in tables or in directory names."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import basename, dirname

from drpipe.datasets.aliases import get_file_id
from drpipe.datasets.directories import match_class_directories
from drpipe.datasets.grades import NO_GRADE, parse_grades
from drpipe.datasets.labels import NotLabelsError, Table, read_tables
from drpipe.datasets.layouts import TEMPLATE
from drpipe.datasets.matching import Match, match_rows, merge_rows, split_image_path
from drpipe.datasets.names import find_split, normalize_name
from drpipe.datasets.options import DataOptions
from drpipe.datasets.tables import TABLE, ParquetError
from drpipe.datasets.vocabulary import get_vocabulary
from drpipe.datasets.walk import PACKED, File, find_images, is_image, list_files
from drpipe.errors import InputError, make_printable
from drpipe.sources.archives import ARCHIVE, get_first_part
from drpipe.sources.filesystems import is_directory, is_url, make_absolute
from drpipe.sources.s3 import cache_metadata

MAX_TABLES = 500
_WIDEFIELD = re.compile(r"wide[-_ ]?field|(?<![a-z])uwf(?![a-z])", re.IGNORECASE)


@dataclass
class Source:
    """Images whose patient ids share one namespace."""

    name: str
    paths: list[str]
    images: list[File]
    tables: list[Table] = field(default_factory=list)  # those that label at least one image
    matches: dict[File, Match] = field(default_factory=dict)
    orphans: list[Match] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@cache_metadata()
def read_sources(paths: Sequence[str], options: DataOptions) -> list[Source]:
    if not paths:
        raise InputError("No data was given. Name a directory or a zip file of images.")
    # One table, one set of class directories or one official split implies one set of patient ids.
    names = {basename(make_absolute(path)) for path in paths}
    parse = vocabulary.parse_grades if (vocabulary := get_vocabulary(options)) else parse_grades
    grade_count = sum(grade != NO_GRADE for grade in parse(names).values())
    is_one_source = options.labels or 2 * grade_count > len(names)
    is_one_source = is_one_source or _are_split_directories(
        [make_absolute(get_first_part(path)) for path in paths]
    )
    grouped: dict[str, list[str]] = {}
    for path in paths:
        root = make_absolute(get_first_part(path))
        source_root = root if is_directory(root) or ARCHIVE.search(root) else dirname(root)
        if (
            TABLE.search(root)
            and not is_directory(root)
            and not options.labels
            and len(list_files(path)) == 1
        ):
            raise InputError(f"{path} is a table. Pass the images' directory, and --labels {path}.")
        grouped.setdefault(
            next(iter(grouped), source_root) if is_one_source else source_root, []
        ).append(path)
    sources, seen_locations, seen_ids = [], set[str](), set[Hashable]()
    for name, source_paths in zip(_make_source_names(list(grouped)), grouped.values(), strict=True):
        files = {file.location: file for path in source_paths for file in list_files(path)}
        # A path may lie within an earlier one, or link to it.
        file_ids = set(map(get_file_id, files.values())) if len(grouped) > 1 else set()
        if not file_ids or not seen_ids.issuperset(file_ids):
            new_files = [file for file in files.values() if file.location not in seen_locations]
            sources.append(_read_source(name, source_paths, new_files, options))
            seen_locations.update(files)
            seen_ids.update(file_ids)
    return sources


def _are_split_directories(roots: list[str]) -> bool:
    has_split_names = all(find_split((ARCHIVE.sub("", basename(root)),)) for root in roots)
    return has_split_names and len({dirname(root) for root in roots}) == 1


def _make_source_names(roots: list[str]) -> list[str]:
    names = [ARCHIVE.sub("", basename(source_root)) for source_root in roots]
    names = [
        f"{basename(dirname(source_root))}-{name}" if names.count(name) > 1 else name
        for source_root, name in zip(roots, names, strict=True)
    ]
    return [
        make_printable(f"{name}-{names[:index].count(name) + 1}" if names.count(name) > 1 else name)
        for index, name in enumerate(names)
    ]


def read_named_tables(options: DataOptions, *, graded: bool = True) -> list[Table]:
    """What --labels names: a table, or a zip or directory of tables."""
    files = list_files(options.labels or "")
    if len(files) > 1:
        files = filter_table_files(files)
    if not files:
        raise InputError(f"{options.labels} holds no table. Give --labels a CSV or Excel file.")
    return [table for file in files for table in read_tables(file, options, graded=graded)]


def filter_table_files(files: list[File]) -> list[File]:
    """Text files count only by name: annotation tools write one for every image."""
    return [
        file
        for file in files
        if TABLE.search(file.name)
        and not TEMPLATE.search(file.name)
        and (
            not file.name.lower().endswith(".txt")
            or re.fullmatch(r"(train|val|test)\D*|\D*(label|grade)\D*", file.name.lower())
        )
    ]


def _read_source(name: str, paths: list[str], files: list[File], options: DataOptions) -> Source:
    description = make_printable(paths[0]) + (" and the other paths" if len(paths) > 1 else "")
    widefield = find_widefield_files(files)
    tables, errors = (
        (read_named_tables(options), [])
        if options.labels
        else find_tables([file for file in files if file not in widefield], options)
    )
    listed = {
        normalize_name(split_image_path(label)[-1]) for table in tables for label in table.labels
    }
    image_files = find_images(files)
    source = Source(
        name, paths, [f for f in files if f in image_files or normalize_name(f.name) in listed]
    )
    if not source.images:
        if archive_paths := [file.display_path for file in files if PACKED.search(file.name)]:
            raise InputError(
                f"{description} holds no images, but holds {archive_paths[0]}. Unpack it first."
            )
        raise InputError(
            f"{description} holds no images. Name a directory or a zip file of photographs."
        )
    images = [file for file in source.images if file not in widefield]
    link_tables = [table for table in tables if table.missing_grades]
    tables = [table for table in tables if not table.missing_grades]
    source.matches, source.orphans = match_rows(images, tables)
    source.notes = check_unread_tables(errors, len(images) - len(source.matches))
    if not source.matches and not options.labels:
        # The name of a single path is not a grade.
        title, start = f"the class directories of {make_printable(paths[0])}", int(len(paths) == 1)
        source.matches = match_class_directories(images, title, start, get_vocabulary(options))
    if not source.matches:
        errors += [InputError(table.missing_grades) for table in link_tables]
        raise InputError(_explain_missing_labels(description, paths[0], images, tables, errors))
    source.tables = list(dict.fromkeys(row.table for row in source.matches.values()))
    source.notes += [note for table in source.tables for note in table.notes]
    for table in link_tables:
        source.notes += _apply_link_table(source, table)
    source.notes += describe_packed_files(files)
    if widefield:
        source.notes.append(
            f"Skipped {len(widefield):,} widefield file(s), such as {min(widefield).display_path}."
        )
    return source


def find_widefield_files(files: list[File]) -> set[File]:
    """The files in directories of widefield scans, if `files` also has other photographs."""
    directories = {file.parts[1:-1] for file in files}
    directories = {parts for parts in directories if any(map(_WIDEFIELD.search, parts))}
    widefield = {file for file in files if file.parts[1:-1] in directories}
    has_others = widefield and any(file not in widefield and is_image(file) for file in files)
    return widefield if has_others else set()


def _apply_link_table(source: Source, table: Table) -> list[str]:
    """Complete the labelled images' patients, eyes and splits from a table without grades."""
    example = None
    for file, row in match_rows(source.images, [table])[0].items():
        # Names may repeat between splits, and test.csv is not about the images in train/.
        splits = {find_split(table.parts[-1:]), find_split(file.parts[1:-1])}
        if file not in source.matches or splits == {"train", "test"}:
            continue
        label = row.label._replace(is_patient_secondary=True)
        merged = merge_rows(file, source.matches[file], Match(table, label))
        if merged != source.matches[file]:
            source.matches[file] = merged
            example = example or f"row {label.row} describes {file.display_path}"
    note = f"Patients, eyes or splits come from {table.title}: {example}."
    return [note, *table.notes] if example else []


def describe_packed_files(files: list[File]) -> list[str]:
    archive_paths = [file.display_path for file in files if PACKED.search(file.name)]
    return (
        [f"{len(archive_paths)} archive(s) such as {archive_paths[0]} need unpacking."]
        if archive_paths
        else []
    )


def find_tables(
    files: list[File], options: DataOptions, *, graded: bool = True
) -> tuple[list[Table], list[InputError]]:
    """The label tables among `files`, and the error for each table file that gave none."""
    candidates = filter_table_files(files)
    if len(candidates) > MAX_TABLES:
        raise InputError(f"Found {len(candidates):,} tables. Name the right one with --labels.")
    tables: list[Table] = []
    errors: list[InputError] = []
    for file in candidates:
        try:
            tables += read_tables(file, options, graded=graded)
        except ParquetError:
            raise
        except InputError as error:
            errors.append(error)
    return tables, errors


def check_unread_tables(errors: list[InputError], unmatched_count: int) -> list[str]:
    """Raise if an unreadable table may describe the unmatched images; otherwise return notes."""
    failures = [error for error in errors if not isinstance(error, NotLabelsError)]
    if failures and unmatched_count:
        raise InputError(
            f"{failures[0]} If this table is not about the images, move it or name the right "
            "one with --labels."
        )
    return [f"Skipped: {failure}" for failure in failures[:5]]


def _explain_missing_labels(
    description: str, path: str, images: list[File], tables: list[Table], errors: list[InputError]
) -> str:
    if tables and not tables[0].labels:
        return f"{tables[0].title} has no rows below its header. Add a row for each image."
    if tables:
        example = tables[0].labels[0].image or tables[0].labels[0].patient
        return (
            f"No row of {tables[0].title} names an image in {description}: it has "
            f"{example!r}, and the files are like {images[0].display_path}. "
            "Check the directory, or choose with --labels and --image-column."
        )
    if errors:
        return " ".join(map(str, errors[:3]))
    nearby = [] if is_url(path) else sorted(Path(make_absolute(path)).parent.glob("*.csv"))
    return (
        f"Found {len(images):,} images in {description}, but no labels. Name a table with "
        f"image and grade columns with --labels{f' (perhaps {nearby[0]})' if nearby else ''}, "
        "or sort the images into directories named after their grades. For grades of your own, "
        "add --target and --grades."
    )
