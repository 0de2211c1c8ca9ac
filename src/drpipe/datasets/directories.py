"""Read grades from the names of the directories that hold the images."""

import re
from collections import defaultdict

from drpipe.datasets.aliases import get_file_id
from drpipe.datasets.companions import find_companions
from drpipe.datasets.grades import MAX_CLASS_NUMBER, NO_GRADE, UNGRADABLE, Grade, parse_grades
from drpipe.datasets.labels import Label, Table
from drpipe.datasets.layouts import Layout
from drpipe.datasets.matching import Match
from drpipe.datasets.names import count_derived_words, normalize_name, split_words, strip_extension
from drpipe.datasets.vocabulary import Vocabulary
from drpipe.datasets.walk import File
from drpipe.errors import InputError

CLASS_DIRECTORIES = Layout("class folders")
_UNLABELLED = re.compile(r"unlabell?ed|unsorted|unknown|ungraded|test|predict", re.IGNORECASE)
_GRADE_WORDS = {"dr", "npdr", "pdr", "retinopathy", "mild", "moderate", "severe", "proliferative"}

Parts = tuple[str, ...]


def match_class_directories(
    images: list[File], title: str, start: int, vocabulary: Vocabulary | None
) -> dict[File, Match]:
    """Each image's grade, from the directories in `File.parts[start:]`."""
    parse = vocabulary.parse_grades if vocabulary else parse_grades
    children: dict[Parts, set[str]] = defaultdict(set)
    for directory in {file.parts[:-1] for file in images}:
        for depth in range(start, len(directory)):
            children[directory[:depth]].add(directory[depth])
    grades = {
        (*parent, name): grade
        for parent, names in children.items()
        for name, grade in parse(names).items()
        if grade != NO_GRADE
    }
    table = Table(title, (), CLASS_DIRECTORIES, [])
    labels: dict[str, Label] = {}
    matches = {}
    for file in images:
        if path := _find_class_directory(file, grades):
            label = labels.setdefault(path[-1], Label(0, path[-1], path[-1], grades[path]))
            matches[file] = Match(table, label)
    table.labels = list(labels.values())
    values = {label.grade.value for label in table.labels if label.grade}
    if len(values) < 2 or max(values) > max(
        MAX_CLASS_NUMBER, len(vocabulary.grades if vocabulary else ())
    ):
        return {}
    class_parents = {path[:-1] for path in grades if path[-1] in labels}
    unmatched = [file for file in images if file not in matches]
    if unmatched:  # class directories may hold links into a directory of all images
        matched_ids = set(map(get_file_id, matches))
        unmatched = [file for file in unmatched if get_file_id(file) not in matched_ids]
    is_icdr = any(label.grade and label.grade.scale == "icdr" for label in table.labels)
    grade_counts = [len(vocabulary.grades)] if vocabulary else [5] if is_icdr else [2, 5]
    is_complete = any(values - {UNGRADABLE.value} == set(range(count)) for count in grade_counts)
    table.notes += _check_unknown_directories(unmatched, class_parents, is_complete)
    if any(parse([name]) != {name: label.grade} for name, label in labels.items()):
        mapping = ", ".join(
            f"{name!r} is {label.grade and label.grade.value}" for name, label in labels.items()
        )
        table.notes.append(f"Grades from the order and names of directories: {mapping}.")
    derived = _find_derived_images(list(matches))
    for value in values:
        derived |= find_companions(
            file
            for file, row in matches.items()
            if row.label.grade and row.label.grade.value == value and file not in derived
        )
    if derived:
        table.notes.append(
            f"Skipped {len(derived):,} mask(s) or processed copies, "
            f"such as {min(derived).display_path}."
        )
    return {file: row for file, row in matches.items() if file not in derived}


def _find_class_directory(file: File, grades: dict[Parts, Grade]) -> Parts:
    """The innermost grade with a word, as in DR/Mild or 3/Mild. Of two numbers, either may be
    the grade, and the other a batch or a patient."""
    paths = [path for depth in range(1, len(file.parts)) if (path := file.parts[:depth]) in grades]
    if with_words := [path for path in paths if re.search(r"[^\W\d_]", path[-1])]:
        return with_words[-1]
    digits = {path[-1] for path in paths if len(path[-1]) == 1}
    if sum(int(digit) <= MAX_CLASS_NUMBER for digit in digits) > 1:
        raise InputError(
            f"{file.display_path} is in two directories that could be its grade: "
            f"{' and '.join(path[-1] for path in paths)}. "
            "Name the grade directories in words, or give a table with --labels."
        )
    return next(iter(paths), ())


def _check_unknown_directories(
    unmatched: list[File], class_parents: set[Parts], is_complete: bool
) -> list[str]:
    """Raise if a sibling of the class directories may be a grade; return notes for the others."""
    examples: dict[str, File] = {}
    for file in unmatched:
        for depth in reversed(range(len(file.parts) - 1)):
            if file.parts[:depth] in class_parents:
                examples.setdefault(file.parts[depth], file)
                break
    for name, file in examples.items():
        if _UNLABELLED.search(name) or count_derived_words((name,)):
            continue
        if not is_complete or _GRADE_WORDS.intersection(split_words(name)):
            raise InputError(
                f"The directory {name!r}, which holds {file.display_path}, is beside grade "
                "directories but is not a grade. Rename it to its grade (0-4, or a name such as "
                "Mild), move it elsewhere, give a table with --labels, or list your own grades "
                "with --target and --grades."
            )
    return [
        f"The directory {name!r} is not a grade, so its images have no label."
        for name in list(examples)[:5]
    ]


def _find_derived_images(files: list[File]) -> set[File]:
    """Masks, and copies that differ from an original only in a directory such as `cropped`."""
    counts = {file: count_derived_words(file.parts) for file in files}
    minimum: dict[str, int] = {}
    keys = {
        file: re.sub(r"[-_ ]mask$", "", normalize_name(strip_extension(file.name)))
        for file in files
    }
    for file, key in keys.items():
        minimum[key] = min(minimum.get(key, counts[file]), counts[file])
    return {file for file, key in keys.items() if counts[file] > minimum[key]}
