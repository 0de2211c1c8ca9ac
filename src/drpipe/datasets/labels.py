"""Find the header of a sheet, and read its rows as labels."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from drpipe.datasets import layouts
from drpipe.datasets.columns import Columns, detect_columns, detect_layout, get_chosen_column
from drpipe.datasets.grades import BLANK, NO_GRADE, UNGRADABLE, Grade, parse_grade, parse_grades
from drpipe.datasets.layouts import Layout, normalize_header
from drpipe.datasets.names import (
    EYES,
    find_split,
    parse_patient_and_eye,
    parse_split,
    strip_extension,
)
from drpipe.datasets.options import DataOptions
from drpipe.datasets.tables import Row, Sheet, read_sheets
from drpipe.datasets.vocabulary import get_vocabulary
from drpipe.datasets.walk import IMAGE, File
from drpipe.errors import InputError
from drpipe.targets import TargetName

MAX_HEADER_ROW = 30
SAMPLE_ROW_COUNT = 20
_NO_PATIENT = BLANK | {"none", "anonymous", "anonymized", "anonymised", "#ref!", "#value!"}
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
_TOTALS = {"total", "totals", "total:", "sum", "count", "mean", "average"}


class NotLabelsError(InputError):
    """The table lacks the columns of a label table."""


class PredictionsError(NotLabelsError):
    """A table that `predict` wrote."""


class Label(NamedTuple):
    row: int
    image: str  # empty if the row identifies its images by `patient` and `eye`
    grade_text: str
    grade: Grade | None  # None if `grade_text` is invalid
    patient: str = ""
    eye: str = ""
    split: str = ""
    # A secondary id groups images, but any other id for the same group overrides it.
    is_patient_secondary: bool = False
    table_split: str = ""  # from the names of all tables that list the image, once rows are merged
    extras: Mapping[str, str] = {}  # the cells of the columns without a role, by header


@dataclass(eq=False)
class Table:
    title: str
    parts: tuple[str, ...]  # the file's path
    layout: Layout
    labels: list[Label]
    notes: list[str] = field(default_factory=list)
    default_scale: TargetName | None = None  # implied by the grade column's header
    columns: str = ""  # the header of each role, for the user
    missing_grades: str = ""  # for a table that only links images, the error to show if alone
    regraded: set[tuple[int, str]] = field(default_factory=set)  # row and image; see `merge_rows`

    @property
    def effective_labels(self) -> list[Label]:
        return [label for label in self.labels if (label.row, label.image) not in self.regraded]


def read_tables(file: File, options: DataOptions, *, graded: bool = True) -> list[Table]:
    """Every sheet that states grades, patients, eyes or splits. Without `graded`, only patients
    and eyes are read."""
    tables, errors = [], []
    for sheet in read_sheets(file):
        try:
            tables.append(_parse_sheet(sheet, file, options, graded))
        except NotLabelsError as error:
            errors.append(error)
    if not tables:
        raise errors[0] if errors else NotLabelsError(f"{file.display_path} has no sheet.")
    return tables


def _parse_sheet(sheet: Sheet, file: File, options: DataOptions, graded: bool) -> Table:
    if not sheet.rows:
        raise NotLabelsError(f"{sheet.title} is empty. Name the label table with --labels.")
    candidates = []
    for start, (_, header) in enumerate(sheet.rows[:MAX_HEADER_ROW], 1):
        if layouts.PREDICTION_COLUMN in map(normalize_header, header) and not options.labels:
            raise PredictionsError(
                f"{sheet.title} holds predictions. To use it, name it with --labels."
            )
        sample = [cells for _, cells in sheet.rows[start : start + SAMPLE_ROW_COUNT]]
        layout = detect_layout(header, sample, options)
        columns = detect_columns(header, sample, layout, options)
        missing = _find_missing_roles(columns, options, graded)
        if not missing:
            return _build_table(sheet, start, file, layout, columns, options, graded)
        candidates.append((missing, start, columns))
    if table := _parse_headerless(sheet, file, options, graded):
        return table
    missing, start, columns = min(
        candidates, key=lambda candidate: (len(candidate[0]), -len(candidate[2].header))
    )
    role = missing[0]
    expected = (
        f"column {name!r}" if (name := get_chosen_column(options, role)) else f"{role} column"
    )
    if role == "grade" and not name and get_vocabulary(options):
        expected = f"{options.target} column"
    message = (
        f"{sheet.title} has no {expected}; its columns are {', '.join(columns.header[:20])[:300]}. "
        f"Name the right one with --{role}-column."
    )
    is_link = (
        any(columns.roles[link_role] for link_role in ("patient", "eye", "split")) or columns.paired
    ) or not {*map(normalize_header, options.by)}.isdisjoint(map(normalize_header, columns.extras))
    if (
        missing != ["grade"]
        or not columns.roles["image"]
        or not (is_link or find_split((file.name,)))
    ):
        raise NotLabelsError(message)
    table = _build_table(sheet, start, file, layouts.PLAIN, columns, options, graded)
    table.missing_grades = message
    return table


def _find_missing_roles(columns: Columns, options: DataOptions, graded: bool) -> list[str]:
    roles = columns.roles
    missing = []
    has_eye = roles["eye"] or "grade" in columns.paired
    is_keyed_by_patient = graded and roles["patient"] and has_eye and not options.image_column
    if not roles["image"] and not is_keyed_by_patient:
        missing.append("image")
    if graded and not columns.has_grades:
        missing.append("grade")
    missing += [
        role for role in ("patient", "eye") if get_chosen_column(options, role) and not roles[role]
    ]
    if not (graded or columns.has_grades or roles["patient"] or roles["eye"] or columns.paired):
        missing.append("patient")
    return missing


def _parse_headerless(sheet: Sheet, file: File, options: DataOptions, graded: bool) -> Table | None:
    """Rows of an image and a grade, or a list of images in a file named after a split."""
    first_row = sheet.rows[0][1]
    if not (options.labels or IMAGE.search(first_row[0])):
        return None
    roles: dict[str, list[int]] = {role: [] for role in ("grade", "patient", *_CODED_COLUMNS)}
    columns = Columns(["image", "grade"], roles | {"image": [0]})
    vocabulary = get_vocabulary(options)
    parse = vocabulary.parse_grade if vocabulary else parse_grade
    if len(first_row) == 2 and parse(first_row[1]) not in (None, NO_GRADE):
        columns.roles["grade"] = [1]
        layout = layouts.DDR if file.name.lower() in layouts.DDR_FILES else layouts.PLAIN
        return _build_table(sheet, 0, file, layout, columns, options, graded)
    if len(first_row) == 1 and graded and find_split((file.name,)):
        table = _build_table(sheet, 0, file, layouts.PLAIN, columns, options, graded)
        table.missing_grades = f"{sheet.title} has no grade column."
        return table
    return None


def _build_table(
    sheet: Sheet,
    start: int,
    file: File,
    layout: Layout,
    columns: Columns,
    options: DataOptions,
    graded: bool,
) -> Table:
    if not graded:
        columns.roles |= {"grade": [], "split": [], "gradable": []}
        columns.one_hot = []
    for role, indices in columns.roles.items():
        if len(indices) > (2 if role in columns.paired else 1):
            headers = " and ".join(repr(columns.header[index]) for index in indices)
            has_option = hasattr(options, f"{role}_column")
            fix = f"Choose with --{role}-column, or rename" if has_option else "Rename"
            raise InputError(
                f"{sheet.title}: the columns {headers} could each hold the {role}. {fix} one."
            )
    if "image" in columns.paired and len(columns.roles["grade"]) == 1 and not options.grade_column:
        raise InputError(
            f"{sheet.title} has an image column for each eye but one grade column, which may hold "
            "the worse eye's grade. Add a grade column for each eye, or apply "
            f"{columns.header[columns.roles['grade'][0]]!r} to both with --grade-column."
        )
    column_count = len(columns.header)
    rows = [
        (row_number, cells + [""] * (column_count - len(cells)))
        for row_number, cells in sheet.rows[start:]
        if cells != columns.header and next(filter(None, cells)).lower() not in _TOTALS
    ]
    if codes := columns.eye_codes:
        (index,) = columns.roles["eye"]
        for _, cells in rows:
            cells[index] = codes.get(_parse_identifier(cells[index]), cells[index])
    if vocabulary := get_vocabulary(options):
        layout = replace(layout, scale=None, parse=cache(vocabulary.parse_grade))
    table = Table(sheet.title, file.parts, layout, [])
    for role in _CODED_COLUMNS:
        if message := _check_values(sheet.title, columns, rows, role):
            # A column without any valid value may mean something else, such as `set` A and B.
            if get_chosen_column(options, role) or not graded or columns.get_name(role) == "split":
                raise InputError(message)
            table.notes.append(f"{message} The column is not used.")
            columns.roles[role] = []
    table.columns = ", ".join(
        f"{role} from {' and '.join(repr(columns.header[index]) for index in indices)}"
        for role, indices in (columns.roles | {"one-hot grade": columns.one_hot}).items()
        if indices and start
    )
    labels = [label for row in rows for label in _parse_row(row, columns, table)]
    # Values such as `1. No DR` are valid only as part of an ordered set.
    if not vocabulary and any(label.grade is None for label in labels):
        grades = parse_grades(label.grade_text for label in labels)
        labels = [
            label
            if label.grade == UNGRADABLE
            else label._replace(grade=grades.get(label.grade_text))
            for label in labels
        ]
    table.labels = labels
    if columns.get_name("grade").startswith("riskofmacular"):  # IDRiD and Messidor
        table.default_scale = "macular-oedema"
    elif columns.is_icdr:
        table.default_scale = "icdr"
    elif columns.get_name("grade") == "dr" and all(
        label.grade and label.grade.value <= 1 for label in labels
    ):
        table.default_scale = "any-dr"
    return table


def _parse_identifier(text: str) -> str:
    # pandas writes an integer column that has missing values as 10.0, 11.0.
    return text[:-2] if text.endswith((".0", ",0")) and text[:-2].isdecimal() else text


def _parse_eye(cell: str) -> str | None:
    return EYES.get(cell) or EYES.get(normalize_header(cell))


def _parse_gradable(cell: str) -> str | None:
    word = normalize_header(cell)
    grade = Grade(1) if word in ("gradable", "gradeable", "y") else parse_grade(cell)
    if grade in (Grade(0), UNGRADABLE) or word == "n":
        return "no"
    return "yes" if grade == Grade(1) else None


# For each role with a fixed set of values: its parser, and the values to suggest.
_CODED_COLUMNS: dict[str, tuple[Callable[[str], str | None], str]] = {
    "eye": (_parse_eye, "left or right"),
    "split": (parse_split, "train, validation or test"),
    "gradable": (_parse_gradable, "yes or no"),
}


def _check_values(title: str, columns: Columns, rows: list[Row], role: str) -> str:
    """Raise if the column mixes valid and invalid values. Return the message if none is valid."""
    if not columns.roles[role]:
        return ""
    (index,), (parse, suggestion) = columns.roles[role], _CODED_COLUMNS[role]
    first_rows: dict[str, int] = {}
    for row_number, cells in rows:
        if cells[index].lower() not in BLANK:
            first_rows.setdefault(cells[index], row_number)
    if not (invalid := [value for value in first_rows if parse(value) is None]):
        return ""
    message = (
        f"{title}, row {first_rows[invalid[0]]}: {invalid[0]!r} is not a valid {role} value. "
        f"Write {suggestion}, leave the cell empty, or rename the column {columns.header[index]!r}."
    )
    if len(invalid) < len(first_rows):
        raise InputError(message)
    return message


def _parse_row(row: Row, columns: Columns, table: Table) -> Iterator[Label]:
    """One label, or one for each eye."""
    row_number, cells = row
    values = {role: [cells[index] for index in indices] for role, indices in columns.roles.items()}
    eye, split, gradable = (
        (parse(values[role][0]) or "") if values[role] else ""
        for role, (parse, _) in _CODED_COLUMNS.items()
    )
    patient = _parse_patient("".join(values["patient"]), f"{table.title}, row {row_number}")
    is_secondary = columns.is_patient_secondary
    images = [_parse_identifier(cell) for cell in values["image"]]
    if len(images) == 2:
        images = ["" if image.lower() in BLANK else image for image in images]
        image_eyes = [pair for pair in zip(images, ("left", "right"), strict=True) if pair[0]]
        if image_eyes and not patient:
            patient, is_secondary = strip_extension(image_eyes[0][0]), True
    elif not images and not eye and "grade" in columns.paired:
        image_eyes = [("", "left"), ("", "right")]
    else:
        image_eyes = [("".join(images), eye)]
    texts = values["grade"] or [_decode_one_hot(cells, columns)]
    extras = {header: cells[index] for header, index in columns.extras.items() if cells[index]}
    for image, eye in image_eyes:
        text = texts[0] or texts[-1]
        if texts[0] != texts[-1] and (all(texts) or len(images) != 1):
            if not (graded_eye := eye or parse_patient_and_eye(image)[1]):
                raise InputError(
                    f"{table.title}, row {row_number}: the eyes have grades {texts[0]!r} and "
                    f"{texts[1]!r}, but the eye of {image!r} is unknown. Add an eye column."
                )
            text = texts[graded_eye == "right"]
        grade = table.layout.parse(text)
        if gradable == "no" or grade == (table.layout.ungradable, None):
            grade = UNGRADABLE
        yield Label(row_number, image, text, grade, patient, eye, split, is_secondary, "", extras)


def _parse_patient(cell: str, location: str) -> str:
    if _ROUNDED_NUMBER.fullmatch(cell):
        raise InputError(
            f"{location}: the patient id {cell!r} was rounded by a spreadsheet, which merges "
            "different patients. Format the column as text and export it again."
        )
    return "" if cell.lower() in _NO_PATIENT else _parse_identifier(cell)


def _decode_one_hot(cells: list[str], columns: Columns) -> str:
    """The header of the column that is set. Several, or an invalid cell, give an invalid grade."""
    headers = [
        columns.header[index] if value == Grade(1) else f"{columns.header[index]}={cells[index]!r}"
        for index in columns.one_hot
        if (value := parse_grade(cells[index])) not in (Grade(0), NO_GRADE)
    ]
    # Other 0/1 columns, such as `edema`, count only in a row that has no grade.
    grades = [text for text in headers if text in columns.grade_headers or "=" in text]
    return " + ".join(grades or headers)
