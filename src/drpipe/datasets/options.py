"""User options that override the automatic detection of tables, columns and scales."""

from typing import Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from drpipe.errors import InputError
from drpipe.imaging.inspection import ContrastFilter
from drpipe.spec import Spec
from drpipe.targets import Target, TargetName, define_target


class DataOptions(Spec):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    labels: str | None = None  # one table for every path, instead of those found beside the images
    image_column: str | None = None
    grade_column: str | None = None
    patient_column: str | None = None
    eye_column: str | None = None
    scale: TargetName | None = None  # of tables whose layout does not declare one
    max_rejected: float = Field(0.4, ge=0, le=1)  # a fraction of the images that have a grade
    target: str | None = None  # overrides the recipe's task
    grades: tuple[str, ...] = ()  # of `target`, in order of severity
    refer_from: str | None = None  # the first referable grade
    by: tuple[str, ...] = ()  # the columns whose groups get their own metrics
    contrast_filter: ContrastFilter | None = None  # the kind of image to use from mixed data

    @field_validator("grades")
    @classmethod
    def _split_grades(cls, grades: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(str.strip, grades[0].split(",") if len(grades) == 1 else grades))

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.grades or self.refer_from) and not self.target:
            raise InputError("--grades and --refer-from describe a target. Name it with --target.")
        self.build_target()
        return self

    def build_target(self) -> Target | None:
        return define_target(self.target, self.grades, self.refer_from) if self.target else None

    def bind_target(self, target: Target) -> Self:
        """The options that read labels for a model of `target`."""
        if (requested := self.build_target()) and requested.name != target.name:
            raise InputError(
                f"--target is {self.target}, but the model grades {target.name}. Omit --target."
            )
        values: dict[str, Any] = {
            "target": target.name,
            "grades": () if target.is_builtin else target.grades,
            "refer_from": target.grades[target.referable_from],
        }
        # --grades may give this data's own names for the model's grades.
        if self.grades and len(self.grades) == len(target.grades):
            values |= {"grades": self.grades, "refer_from": self.grades[target.referable_from]}
        elif self.grades:
            raise InputError(f"--grades needs one value for each of: {', '.join(target.grades)}.")
        return self.model_copy(update=values)
