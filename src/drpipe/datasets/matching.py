"""Match the rows of label tables to files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from drpipe.datasets.aliases import get_file_id
from drpipe.datasets.companions import find_companions
from drpipe.datasets.grades import NO_GRADE, UNGRADABLE
from drpipe.datasets.labels import Label, Table
from drpipe.datasets.names import (
    count_derived_words,
    find_split,
    normalize_name,
    split_words,
    strip_extension,
)
from drpipe.datasets.patients import infer_identities
from drpipe.datasets.walk import File
from drpipe.errors import InputError
from drpipe.sources.files import get_file_size, read_image
from drpipe.targets import TARGETS

MAX_SCALE_GRADE = max(len(target.grades) for target in TARGETS.values()) - 1
Key = tuple[str, ...]


class Match(NamedTuple):
    table: Table
    label: Label

    def __str__(self) -> str:
        return f"{self.table.title}, row {self.label.row}"


def split_image_path(label: Label) -> Key:
    parts = label.image.replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", "..")) or ("",)


def _make_key(parts: Key) -> Key:
    return tuple(normalize_name("/".join((*parts[:-1], strip_extension(parts[-1])))).split("/"))


def _generate_suffixes(key: Key) -> Iterator[Key]:
    return (key[start:] for start in range(len(key)))


def match_rows(files: list[File], tables: list[Table]) -> tuple[dict[File, Match], list[Match]]:
    """Each file's label, and the labels that have no file."""
    rows = [(row, _make_key(split_image_path(row.label))) for row in _expand_rows(files, tables)]
    keys = {key for _, key in rows}
    depth = max(map(len, keys), default=1)
    suffix_counts = Counter(suffix for key in keys for suffix in _generate_suffixes(key))
    splits = defaultdict(set)
    for row, key in rows:
        splits[key].add(_get_split(row))
    index, numeric_index = defaultdict(list), defaultdict(list)
    for file in files:
        key = _make_key(file.parts[-depth:])
        for suffix in _generate_suffixes(key):
            index[suffix].append(file)
        # Spreadsheets turn 007 into 7, and a column's format can do the reverse.
        if key[-1].isdecimal() and key[-1:] not in suffix_counts:
            numeric_index[key[-1].lstrip("0")].append(file)
    directories = {file.parts[:-1] for file in files}
    parents = {normalize_name(directory[-1]) for directory in directories}
    # Each directory that holds both a table and images is a separate data set.
    table_roots = {
        directory[:depth] for directory in directories for depth in range(1, len(directory) + 1)
    }
    table_roots &= {table.parts[:-1] for table in tables}

    get_companions = cache(lambda: find_companions(files))  # decodes images, so only on demand
    matches: dict[File, Match] = {}
    orphans: dict[tuple[Key, str], Match] = {}
    for row, key in rows:
        suffix = next((suffix for suffix in _generate_suffixes(key) if suffix in index), key)
        candidates = index.get(suffix, [])
        # Ignore a row's directories only if they distinguish no rows and hold no images here.
        if suffix != key and (
            suffix_counts[suffix] > 1 or (len(suffix) == 1 and key[-2] in parents)
        ):
            candidates = []
        if not candidates and len(key) == 1 and key[0].isdecimal():
            candidates = numeric_index.get(key[0].lstrip("0"), [])
        if (split := _get_split(row)) and (
            row.table.layout.has_repeated_names or len(splits[key]) > 1
        ):
            candidates = [file for file in candidates if find_split(file.parts[:-1]) in (split, "")]
        if len(table_roots) > 1 and row.table.parts[:-1] in table_roots:
            candidates = [file for file in candidates if _is_in_scope(file, row.table, table_roots)]
        if len(candidates) > 1:
            candidates = _select_files(candidates, row, get_companions)
        for file in candidates:
            matches[file] = merge_rows(file, matches[file], row) if file in matches else row
        if not candidates and row.label.grade_text:
            orphans.setdefault((key, split), row)
    return matches, list(orphans.values())


def _expand_rows(files: list[File], tables: list[Table]) -> Iterator[Match]:
    """Every row, with one copy for each image if it states only a patient and an eye."""
    files_by_eye = defaultdict(list)
    if any(not row.image and row.patient for table in tables for row in table.labels):
        for file, (patient, eye) in infer_identities(files, {}, for_split=True)[0].items():
            files_by_eye[normalize_name(patient).lstrip("0"), eye].append(file)
    for table in tables:
        is_keyed_by_patient = not any(label.image for label in table.labels)
        for label in table.labels:
            if not (is_keyed_by_patient and label.patient):
                yield Match(table, label)
                continue
            eye_files = files_by_eye[normalize_name(label.patient).lstrip("0"), label.eye]
            paths = ["/".join(file.parts) for file in eye_files]
            for path in paths or [f"{label.patient}_{label.eye}"]:
                yield Match(table, label._replace(image=path))


def _get_split(row: Match) -> str:
    return row.label.split or row.label.table_split or find_split(row.table.parts[-1:])


def _is_in_scope(file: File, table: Table, roots: set[Key]) -> bool:
    """A table does not apply to a sibling directory that has its own table."""
    ancestors = (file.parts[:depth] for depth in range(len(file.parts) - 1, 0, -1))
    owner = next((root for root in ancestors if root in roots), ())
    return all(
        table_part == owner_part
        for table_part, owner_part in zip(table.parts[:-1], owner, strict=False)
    )


def _select_files(
    files: list[File], row: Match, get_companions: Callable[[], set[File]]
) -> list[File]:
    path, directory, split = split_image_path(row.label), row.table.parts[:-1], _get_split(row)
    name = path[-1]
    preferences: list[Callable[[File], bool]] = [
        lambda file: bool(split) and find_split(file.parts[:-1]) == split,
        lambda file: file.parts[: len(directory)] == directory,
        lambda file: normalize_name(file.name) == normalize_name(name),
        lambda file: name in (file.name, strip_extension(file.name)),
        lambda file: len(path) > 1 and file.parts == directory + path,
    ]
    for predicate in preferences:
        files = list(filter(predicate, files)) or files
    if all(_is_identical(files[0], other) for other in files[1:]):
        return files
    ranks: dict[File, tuple[int, ...]] = {file: _rank_as_photograph(file) for file in files}
    if [*ranks.values()].count(min(ranks.values())) > 1:
        ranks = {file: (*rank, file in get_companions()) for file, rank in ranks.items()}
    best, *others = sorted(files, key=ranks.__getitem__)
    if ambiguous := next(
        (
            other
            for other in others
            if ranks[other] == ranks[best] and not _is_identical(best, other)
        ),
        None,
    ):
        raise InputError(
            f"{row}: {row.label.image!r} matches both {best.display_path} and "
            f"{ambiguous.display_path}. Write its directory and extension in the table, or pass "
            "only the directory that holds the right images and name the table with --labels."
        )
    _add_note(
        row.table,
        "Of files with one name",
        f"{best.display_path} is used, not {others[-1].display_path}.",
    )
    return [file for file in files if ranks[file] == ranks[best]]


def _rank_as_photograph(file: File) -> tuple[int, bool]:
    """Lowest for an original, as opposed to its masks and processed copies."""
    words = {word for part in file.parts[:-1] for word in split_words(part)}
    return count_derived_words(file.parts[:-1]), words.isdisjoint(("original", "originals", "raw"))


def _add_note(table: Table, topic: str, example: str) -> None:
    """Record the first example of `topic`."""
    if not any(note.startswith(topic) for note in table.notes):
        table.notes.append(f"{topic}, {example}")


def _is_identical(first: File, second: File) -> bool:
    try:
        if get_file_size(first.location) != get_file_size(second.location):
            return False
        is_same_file = get_file_id(first) == get_file_id(second)
        return is_same_file or read_image(first.location) == read_image(second.location)
    except OSError:
        return False


def merge_rows(file: File, first: Match, second: Match) -> Match:
    """Rows for one image may complete each other, but not contradict each other."""
    is_same_table = first.table is second.table
    if not is_same_table and _is_regraded(first, second):
        first = _discard_grade(first, second)
    elif not is_same_table and _is_regraded(second, first):
        second = _discard_grade(second, first)
    first_label, second_label = first.label, second.label
    values = [
        label.grade.value if label.grade else label.grade_text
        for label in (first_label, second_label)
    ]
    texts = [
        "ungradable" if row.grade == UNGRADABLE else row.grade_text
        for row in (first_label, second_label)
    ]
    comparable = is_same_table or not (
        first_label.is_patient_secondary or second_label.is_patient_secondary
    )
    for attribute, value, other_value, differs in (
        ("grades", texts[0], texts[1], len(set(values) - {NO_GRADE.value}) > 1),
        (
            "splits",
            first_label.split,
            second_label.split,
            (first_label.split == "test") != (second_label.split == "test"),
        ),
        (
            "patients",
            first_label.patient,
            second_label.patient,
            comparable
            and normalize_name(first_label.patient) != normalize_name(second_label.patient),
        ),
        ("eyes", first_label.eye, second_label.eye, first_label.eye != second_label.eye),
    ):
        if value and other_value and differs:
            fix = "Keep one row" if is_same_table else "Choose a table with --labels"
            raise InputError(
                f"{file.display_path} has two {attribute}: {value!r} ({first}) and {other_value!r} "
                f"({second}). {fix}."
            )
    identified = min(
        first, second, key=lambda row: (not row.label.patient, row.label.is_patient_secondary)
    )
    graded = (row for row in (first, second) if row.label.grade != NO_GRADE)
    table, label = next(graded, identified)
    # Beside a table of all images, train.csv and test.csv still assign the split.
    splits = [] if is_same_table else [_get_split(first), _get_split(second)]
    split = "test" if "test" in splits else max(splits, default="")
    return Match(
        table,
        label._replace(
            patient=identified.label.patient,
            is_patient_secondary=identified.label.is_patient_secondary,
            eye=first_label.eye or second_label.eye,
            split=first_label.split or second_label.split,
            table_split=split or first_label.table_split,
            extras={**second_label.extras, **first_label.extras, **label.extras},
        ),
    )


def _is_regraded(row: Match, other: Match) -> bool:
    """Whether `other` grades an image for which `row` has a code beyond every scale."""
    grade, new_grade = row.label.grade, other.label.grade
    return bool(
        grade
        and not grade.scale
        and new_grade
        and 0 <= new_grade.value <= MAX_SCALE_GRADE < grade.value
    )


def _discard_grade(row: Match, replacement: Match) -> Match:
    row.table.regraded.add((row.label.row, row.label.image))
    example = (
        f"{row.label.grade_text!r} ({row}) is {replacement.label.grade_text!r} ({replacement})."
    )
    _add_note(replacement.table, "Where a second table grades a value that is on no scale", example)
    return Match(row.table, row.label._replace(grade_text="", grade=NO_GRADE))
