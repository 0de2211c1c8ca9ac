"""Reads the labels of targets other than retinopathy, by the names of the target's own grades."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from drpipe.datasets.grades import NO_GRADE, UNGRADABLE, Grade, parse_grade
from drpipe.datasets.layouts import normalize_header
from drpipe.datasets.options import DataOptions
from drpipe.targets import GRADABILITY, RETINOPATHY_SCALES, normalize_grade

_OEDEMA_HEADERS = ("(?!.*(patient|pred)).*(o?edema|maculopathy).*|(adjudicated|final)?dm[eo].*",)
# Tiers of patterns for the normalized header of a built-in target's column.
_HEADERS = {
    "macular-oedema": _OEDEMA_HEADERS,
    "referable-oedema": _OEDEMA_HEADERS,
    GRADABILITY: ("(image)?(quality|gradability)(grade|label|level)?",),
}
_BOOLEANS = {
    **dict.fromkeys(("0", "no", "n", "false", "absent", "negative"), False),
    **dict.fromkeys(("1", "yes", "y", "true", "present", "positive"), True),
}
_ORDER_PREFIX = re.compile(r"^\d{1,2}[ \-.:)]+")


@dataclass(frozen=True)
class Vocabulary:
    name: str
    grades: tuple[str, ...]  # normalized
    header_patterns: tuple[str, ...]  # tiers, from the most specific down

    def parse_grade(self, text: str) -> Grade | None:
        """A grade's name, a yes/no synonym, or its index unless a name is itself a number."""
        name = normalize_grade(text)
        for candidate in name, _ORDER_PREFIX.sub("", name):
            if candidate in self.grades:
                return Grade(self.grades.index(candidate), self.name)
        if (grade := parse_grade(text)) in (NO_GRADE, UNGRADABLE):
            return grade
        if len(self.grades) == 2 and name in _BOOLEANS:
            first, second = map(_BOOLEANS.get, self.grades)
            is_reversed = first is True or second is False  # as in `--grades yes,no`
            if not any(map(str.isdecimal, set(self.grades) - {"0", "1"})):
                return Grade(int(_BOOLEANS[name] != is_reversed), self.name)
        if name.isdecimal() and len(name) < 10 and not any(map(str.isdecimal, self.grades)):
            return Grade(int(name), self.name)
        return None

    def parse_grades(self, texts: Iterable[str]) -> dict[str, Grade]:
        return {text: grade for text in set(texts) if (grade := self.parse_grade(text))}


def find_builtin_target(header: str) -> str | None:
    """The first built-in target whose column has this header."""
    name = normalize_header(header)
    return next((key for key, tiers in _HEADERS.items() if re.fullmatch(tiers[0], name)), None)


@lru_cache(maxsize=16)
def get_vocabulary(options: DataOptions) -> Vocabulary | None:
    """None if the labels are retinopathy grades, which `grades.parse_grade` reads."""
    target = options.build_target()
    if not target or (target.name in RETINOPATHY_SCALES and not options.grades):
        return None
    name = re.escape(normalize_header(target.name))
    patterns = (name, *_HEADERS.get(target.name, ()), f".*{name}.*")
    return Vocabulary(target.name, tuple(map(normalize_grade, target.grades)), patterns)
