"""Decide from a header, and the first rows below it, which columns play which role."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from drpipe.datasets import layouts
from drpipe.datasets.grades import MAX_CLASS_NUMBER, NO_GRADE, parse_grade, parse_grades
from drpipe.datasets.layouts import Layout, normalize_header
from drpipe.datasets.names import EYES, count_derived_words, split_words
from drpipe.datasets.options import DataOptions
from drpipe.datasets.vocabulary import get_vocabulary
from drpipe.datasets.walk import IMAGE
from drpipe.targets import GRADABILITY

_ICDR = r"(?!.*(dme|o?edema|patient|pred)).*(icdr|internationalclinical).*"
_PERSON = "(patient|pat|pt|subject|participant|person)"
# For each role, tiers of patterns for normalized headers, from the most specific down. The first
# tier that matches wins, and two columns in it are ambiguous.
_PATTERNS = {
    "image": (
        "imagepath|filepath|path|imgpath",
        "image|filename|file|imagefile|imagefilename|imagename|img|imgname|photo",
        "imageid|idcode|imgid",
        "id",
        "name",
        "(fundus|image|img|photo|photograph|picture)(image)?s?(id|no|name|file|filename|path)?",
    ),
    "grade": (
        "drgrade|drlevel|retinopathygrade|icdr|dricdr|icdrgrade|hypertensiveretinopathy",
        "grade|level|diagnosis|severity",
        "label|class|target|dr",
        _ICDR,
        "(final|adjudicated)?(dr|(diabetic)?retinopathy)(grad(e|ing)|level|stage|severity).*",
        "finalgrade|stage|(diabetic)?retinopathy",
    ),
    "patient": (
        "patient|patientid",
        "subject|subjectid|participantid|personid|pid|mrn",
        f"{_PERSON}(id|no|nr|num|number|code|key|identifier)|participant|caseid",
    ),
    "eye": (
        "eye",
        "laterality",
        "side",
        r"exameye|eyeside|whicheye|odos|.*(left\d?right|right\d?left)\d?",
    ),
    "split": ("split", "usage", "subset|partition", "set"),
    "gradable": ("(adjudicated)?grade?able",),
}
_GENERIC_GRADE_TIERS = ("grade|level|diagnosis|severity", "label|class|target")
_GENERIC_KEYS = ("id", "name")
_SECONDARY_PATIENT = _PATTERNS["patient"][-1]
_KNOWN_EYE_CODES = {"exameye": {"1": "right", "2": "left"}}  # BRSET


@dataclass
class Columns:
    """Column indices. Two image or grade columns are the left eye's and the right eye's."""

    header: list[str]
    roles: dict[str, list[int]]
    paired: set[str] = field(default_factory=set)  # the roles that have a column for each eye
    one_hot: list[int] = field(default_factory=list)
    grade_headers: set[str] = field(default_factory=set)  # of `one_hot`, those that name a grade

    def get_name(self, role: str) -> str:
        return "".join(normalize_header(self.header[index]) for index in self.roles[role][:1])

    @property
    def has_grades(self) -> bool:
        return bool(self.roles["grade"] or self.one_hot)

    @cached_property
    def extras(self) -> dict[str, int]:
        """The index of each named column without a role, by its header."""
        used = {index for indices in (*self.roles.values(), self.one_hot) for index in indices}
        return {
            header: index
            for index, header in enumerate(self.header)
            if index not in used and normalize_header(header)
        }

    @property
    def is_icdr(self) -> bool:
        return bool(re.fullmatch(_ICDR, self.get_name("grade")))

    @cached_property
    def is_patient_secondary(self) -> bool:
        return bool(re.fullmatch(_SECONDARY_PATIENT, self.get_name("patient")))

    @property
    def eye_codes(self) -> dict[str, str]:
        """Numeric codes, as a header such as `eye (left 0, right 1)` declares them."""
        name = self.get_name("eye")
        if match := re.search(r"(left|right)(\d)(left|right)(\d)$", name):
            return {match[2]: match[1], match[4]: match[3]}
        if match := re.search(r"(\d)(left|right)(\d)(left|right)$", name):
            return {match[1]: match[2], match[3]: match[4]}
        return _KNOWN_EYE_CODES.get(name, {})


def get_chosen_column(options: DataOptions, role: str) -> str | None:
    return getattr(options, f"{role}_column", None)


def detect_layout(header: list[str], sample: list[list[str]], options: DataOptions) -> Layout:
    names = [normalize_header(cell) for cell in header]
    vocabulary = get_vocabulary(options)
    chosen = None if vocabulary else options.grade_column
    for layout in layouts.LAYOUTS:
        if not {*layout.image, *layout.grade, *layout.other_columns} <= set(names):
            continue
        if chosen and normalize_header(chosen) not in layout.grade:
            continue
        cells = _get_cells(sample, names.index(layout.image[0]))
        images = (re.split(r"[/\\]", cell)[-1] for cell in cells)
        if any(re.match(layout.name_pattern, image, re.IGNORECASE) for image in images):
            # The grade column of a layout is retinopathy's.
            return replace(layout, grade=(), scale=None, ungradable=None) if vocabulary else layout
    return layouts.PLAIN


def detect_columns(
    header: list[str], sample: list[list[str]], layout: Layout, options: DataOptions
) -> Columns:
    names = [normalize_header(cell) for cell in header]
    patterns: dict[str, tuple[str, ...]] = dict(_PATTERNS)
    if vocabulary := get_vocabulary(options):
        is_generic = options.grades or layout == layouts.PLAIN
        patterns["grade"] = vocabulary.header_patterns + _GENERIC_GRADE_TIERS * bool(is_generic)
    columns = Columns(header, {role: _match_tiers(names, patterns[role]) for role in patterns})
    roles = columns.roles
    if any(map(IMAGE.search, header)):  # a data row
        return Columns(header, {role: [] for role in _PATTERNS})
    if len(icdr := [i for i in roles["grade"] if re.fullmatch(_ICDR, names[i])]) == 1:
        roles["grade"] = icdr
    _detect_pairs(columns, sample, patterns["grade"])
    if columns.get_name("image") in _GENERIC_KEYS:  # a row number, if a column has file names
        roles["image"] = [
            index
            for index, name in enumerate(names)
            if re.fullmatch(_PATTERNS["image"][-1], name)
            and _contains_images(columns, sample, index)
        ] or roles["image"]
    if not roles["image"]:
        roles["image"] = [
            index for index in range(len(header)) if _contains_images(columns, sample, index)
        ]
    if not roles["grade"]:
        _detect_one_hot(columns, sample, options)
    for role in _PATTERNS:
        chosen = get_chosen_column(options, role)
        if fixed_names := (normalize_header(chosen),) if chosen else getattr(layout, role, ()):
            roles[role] = [
                i
                for fixed_name in fixed_names
                for i, name in enumerate(names)
                if name == fixed_name
            ]
            columns.paired.discard(role)
            if len(fixed_names) == len(roles[role]) == 2:
                columns.paired.add(role)
    if options.grade_column:
        columns.one_hot = []
    if options.target == GRADABILITY or roles["gradable"] == roles["grade"]:
        roles["gradable"] = []  # the ungradable images are what the model must learn from
    return columns


def _match_tiers(names: list[str], tiers: tuple[str, ...]) -> list[int]:
    for pattern in tiers:
        if indices := [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]:
            return indices
    return []


def _get_cells(sample: list[list[str]], index: int) -> list[str]:
    return [row[index] for row in sample if index < len(row) and row[index]]


def _contains_images(columns: Columns, sample: list[list[str]], index: int) -> bool:
    cells = _get_cells(sample, index)
    is_derived = count_derived_words((columns.header[index],))
    return not is_derived and 2 * sum(bool(IMAGE.search(cell)) for cell in cells) > len(cells)


def _detect_pairs(columns: Columns, sample: list[list[str]], grade_tiers: tuple[str, ...]) -> None:
    """Find headers that differ only in the eye, such as `left_grade` and `right_grade`."""
    indices_by_stem: dict[str, dict[str, int]] = defaultdict(dict)
    for index, cell in enumerate(columns.header):
        words = split_words(cell)
        if len(eyes := [EYES[word] for word in words if word in EYES]) == 1:
            stem = "".join(word for word in words if word not in EYES and word != "eye")
            indices_by_stem[stem][eyes[0]] = index
    pairs = {
        stem: [indices["left"], indices["right"]]
        for stem, indices in indices_by_stem.items()
        if len(indices) == 2
    }
    roles = columns.roles
    stems = list(pairs)
    image_pairs = [pairs[stems[index]] for index in _match_tiers(stems, _PATTERNS["image"])]
    grade_pairs = [pairs[stems[index]] for index in _match_tiers(stems, grade_tiers)]
    if "" in pairs:  # `left` and `right` alone
        grades = map(parse_grade, _get_cells(sample, pairs[""][0]))
        contains_grades = all(grade and grade.value <= MAX_CLASS_NUMBER for grade in grades)
        (grade_pairs if contains_grades else image_pairs).append(pairs[""])
    # Beside per-eye columns, a bare `id` or `name` identifies the patient.
    row_id = roles["image"] if columns.get_name("image") in _GENERIC_KEYS else []
    if grade_pairs and set(roles["grade"]) <= {index for pair in grade_pairs for index in pair}:
        roles["grade"] = [index for pair in grade_pairs for index in pair]
        columns.paired.add("grade")
    if image_pairs and (row_id or not roles["image"]):
        roles["image"] = [index for pair in image_pairs for index in pair]
        columns.paired.add("image")
    elif row_id and "grade" in columns.paired and not _contains_images(columns, sample, row_id[0]):
        roles["image"], roles["patient"] = [], roles["patient"] or row_id


def _detect_one_hot(columns: Columns, sample: list[list[str]], options: DataOptions) -> None:
    """Selects all 0/1 columns, if at least two of them are named after different grades."""
    binary = [
        index
        for index in range(len(columns.header))
        if {parse_grade(cell) for cell in _get_cells(sample, index)} <= {(0, None), (1, None)}
    ]
    vocabulary = get_vocabulary(options)
    parse = vocabulary.parse_grades if vocabulary else parse_grades
    grades = parse(columns.header[index] for index in binary)
    if sample and len(set(grades.values()) - {NO_GRADE}) > 1:
        columns.one_hot, columns.grade_headers = binary, set(grades)
