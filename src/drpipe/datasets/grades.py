"""Parses grades from numbers, names and diagnostic keywords."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class Grade(NamedTuple):
    value: int
    scale: str | None = None  # set if the wording implies a scale


MAX_CLASS_NUMBER = 5  # higher numbers are ids or dates; 5 often means ungradable
NO_GRADE, UNGRADABLE = Grade(-1), Grade(-2)
BLANK = {
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "<na>",
    "-",
    "?",
    "unlabeled",
    "unlabelled",
    "unknown",
    "\u2013",
    "\u2014",
}

_DR = "(?:dr|(?:diabetic)?retinopathy)"
_NPDR = f"(?:npdr|(?:nonproliferative)?{_DR}?)"
# Matched against the letters alone, in lower case.
_NAMES = {
    f"no(?:apparent|visible|signs?of)?{_DR}?(?:signs?)?|none|normal(?:fundus)?|healthy": Grade(0),
    "absent|negative|false": Grade(0),
    "yes|present|positive|true": Grade(1),
    f"(?:very)?mild(?:orearly)?{_NPDR}": Grade(1, "icdr"),
    f"moderate{_NPDR}": Grade(2, "icdr"),
    f"(?:very)?severe{_NPDR}": Grade(3, "icdr"),
    f"(?:severe|advanced|early|(?:non)?highrisk)?(?:pdr|proliferat(?:iv)?e{_DR}?)": Grade(
        4, "icdr"
    ),
    f"(?:any)?{_DR}": Grade(1, "any-dr"),
    f"no[nt]?referable{_DR}?|nrdr": Grade(0, "referable-dr"),
    f"referable{_DR}?|rdr": Grade(1, "referable-dr"),
    "hypertensive(?:retinopathy)?": Grade(1, "hypertensive"),
    "(?:un|non|not)grade?able": UNGRADABLE,
}
_NUMBER = re.compile(
    r"(?:(?:grade|level|class|stage|dr)[ _]?)?\+?(\d{1,9})(?:[.,]0*)?(?:e\+0+)?(?![\d.,])(.*)"
)


@lru_cache(maxsize=1024)
def parse_grade(text: str) -> Grade | None:
    """`2`, `2.0`, `Moderate NPDR` or `2 - Moderate`; None if `text` is invalid."""
    text = text.lower().removeprefix("'")
    if text in BLANK:
        return NO_GRADE
    if not (number := _NUMBER.fullmatch(text)):
        return _parse_name(text)
    if not number[2]:
        return Grade(int(number[1]))
    named = _parse_name(number[2])
    return named if named and named.value in (int(number[1]), UNGRADABLE.value) else None


def _parse_name(text: str) -> Grade | None:
    letters = re.sub(r"[ _\-.:()]", "", text)
    grade = next((grade for name, grade in _NAMES.items() if re.fullmatch(name, letters)), None)
    if grade is None and (match := re.fullmatch(r"(.+)\((.+)\)", text)):  # `Proliferative (PDR)`
        name, parenthesized = _parse_name(match[1]), parse_grade(match[2])
        return name if name and parenthesized and name.value == parenthesized.value else None
    return grade


_PREFIXED = re.compile(r"(\d{1,2}|[a-z](?=[.)_]))[ _\-.:)]+([^\W\d_].*)")


def parse_grades(texts: Iterable[str]) -> dict[str, Grade]:
    """The grade of each valid class name in `texts`, which may carry ordered prefixes.

    `1. No DR`, `2. Mild` are read by their words if those rise with the prefix. Five classes
    numbered from 0 or 1 are read by position if every word that is understood agrees.
    """
    texts = set(texts)
    grades = {text: grade for text in texts if (grade := parse_grade(text))}
    matches = {text: match for text in texts if (match := _PREFIXED.fullmatch(text.lower()))}
    ordered = sorted(matches, key=lambda text: (matches[text][1].zfill(2), text))
    by_word = {text: grade for text in ordered if (grade := _parse_name(matches[text][2]))}
    values = [grade.value for grade in by_word.values() if grade.value >= 0]
    prefixes = "".join(matches[text][1].lstrip("0") or "0" for text in ordered)
    if (
        (prefixes == "01234" or (prefixes in ("12345", "abcde") and by_word))
        and len({match[2] for match in matches.values()}) == len(ordered)
        and all(grade.value == ordered.index(text) for text, grade in by_word.items())
    ):
        return grades | {text: by_word.get(text, Grade(i)) for i, text in enumerate(ordered)}
    return grades | by_word if len(set(values)) > 1 and values == sorted(values) else grades


_UNGRADABLE_KEYWORDS = re.compile(
    "low image quality|no fundus|anterior segment|image offset|invisible"
)
_UNSTAGED_KEYWORDS = re.compile("diabetic|proliferative retinopathy|laser")


@lru_cache(maxsize=1024)
def parse_keywords(text: str) -> Grade:
    """One eye's findings. Other diseases are grade 0; suspected or treated DR has no grade."""
    text = text.lower()
    named = [_parse_name(word.strip()) for word in re.split("[,\uff0c]", text)]
    if stated := [grade for grade in named if grade and grade.scale == "icdr"]:
        return max(stated)
    if _UNGRADABLE_KEYWORDS.search(text):
        return UNGRADABLE
    return NO_GRADE if text in BLANK or _UNSTAGED_KEYWORDS.search(text) else Grade(0)
