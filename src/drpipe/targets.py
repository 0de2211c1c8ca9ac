"""Targets: what a model grades. Labels have one target, and a model predicts one."""

import re
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from drpipe.errors import InputError
from drpipe.spec import Spec

TargetName = Literal[
    "icdr",
    "messidor",
    "any-dr",
    "referable-dr",
    "hypertensive",
    "macular-oedema",
    "referable-oedema",
    "gradability",
]
RETINOPATHY_SCALES = ("icdr", "messidor", "any-dr", "referable-dr", "hypertensive")
GRADABILITY = "gradability"
MAX_GRADE_COUNT = 20
_ALIASES = {
    **dict.fromkeys(("macular-edema", "oedema", "edema", "dme", "dmo"), "macular-oedema"),
    "referable-edema": "referable-oedema",
}


class Target(Spec):
    name: str
    title: str
    grades: tuple[str, ...] = Field(min_length=2)  # in order of severity
    referable_from: int = Field(ge=1)
    # By the name of another target whose labels can be translated: their grade -> ours.
    translations: dict[str, tuple[int, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_referral_grade(self) -> Self:
        if self.referable_from >= len(self.grades):
            raise ValueError(f"referable_from is {self.referable_from}, beyond the last grade")
        return self

    @property
    def is_builtin(self) -> bool:
        """Whatever its referral grade."""
        return self.name in TARGETS and TARGETS[self.name].grades == self.grades


TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        Target(
            name="icdr",
            title="Diabetic retinopathy, grades 0-4",
            grades=("No DR", "Mild", "Moderate", "Severe", "Proliferative"),
            referable_from=2,
        ),
        Target(
            name="messidor",
            title="Diabetic retinopathy, Messidor's grades 0-3",
            grades=("No DR", "Mild", "Moderate", "Severe"),
            referable_from=2,
        ),
        Target(
            name="any-dr",
            title="Any diabetic retinopathy",
            grades=("No DR", "Any DR"),
            referable_from=1,
            translations={"icdr": (0, 1, 1, 1, 1), "messidor": (0, 1, 1, 1)},
        ),
        Target(
            name="referable-dr",
            title="Referable diabetic retinopathy",
            grades=("Not referable", "Referable"),
            referable_from=1,
            translations={"icdr": (0, 0, 1, 1, 1), "messidor": (0, 0, 1, 1)},
        ),
        Target(
            name="hypertensive",
            title="Hypertensive retinopathy",
            grades=("Absent", "Present"),
            referable_from=1,
        ),
        Target(
            name="macular-oedema",
            title="Risk of macular oedema, grades 0-2",
            grades=("No exudates", "Distant exudates", "Macular exudates"),
            referable_from=2,
        ),
        Target(
            name="referable-oedema",
            title="Referable macular oedema",
            grades=("No oedema", "Oedema"),
            referable_from=1,
            translations={"macular-oedema": (0, 0, 1)},
        ),
        Target(
            name=GRADABILITY,
            title="Image quality",
            grades=("Good", "Usable", "Reject"),
            referable_from=2,
        ),
    )
}


def normalize_grade(text: str) -> str:
    """Ignores case, spacing, and what spreadsheets add: an apostrophe, or `.0` after an integer."""
    text = " ".join(text.removeprefix("'").replace("_", " ").casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def define_target(name: str, grades: Sequence[str] = (), refer_from: str | None = None) -> Target:
    """From --target, --grades and --refer-from. Without `grades`: built in, or else no and yes."""
    if not re.fullmatch(r"\w[\w .-]{0,63}", name):
        raise InputError(f"--target is {name!r}. Use up to 64 letters, digits, spaces and hyphens.")
    key = normalize_grade(name).replace(" ", "-")
    builtin = None if grades else TARGETS.get(_ALIASES.get(key, key))
    grades = builtin.grades if builtin else grades or ("no", "yes")
    names = [*map(normalize_grade, grades)]
    if not (2 <= len(set(names)) == len(names) <= MAX_GRADE_COUNT and all(names)):
        raise InputError(
            f"--grades is {','.join(grades)!r}. Give 2 to {MAX_GRADE_COUNT} distinct names, "
            "separated by commas, from the mildest to the most severe."
        )
    indices = {grade: index for index, grade in enumerate(names)}
    if builtin:
        indices |= {str(index): index for index in range(len(names))}
    if refer_from is not None:
        referable_from = indices.get(normalize_grade(refer_from), 0)
    else:
        referable_from = builtin.referable_from if builtin else int(len(names) == 2)
    if not referable_from:
        raise InputError(
            f"--refer-from must name the first grade that needs referral: "
            f"{' or '.join(grades[1:])}{f', not {refer_from!r}' if refer_from else ''}."
        )
    if builtin:
        return builtin.model_copy(update={"referable_from": referable_from})
    return Target(name=name, title=name, grades=tuple(grades), referable_from=referable_from)
