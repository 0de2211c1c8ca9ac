"""The work list: one action for each patient, from the rows of their images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from drpipe.grading.patients import EYES
from drpipe.grading.tables import Row, list_rows
from drpipe.targets import Target

REFER, PHOTOGRAPH_AGAIN, ROUTINE = ACTIONS = ("refer", "photograph again", "routine")
Targets = Mapping[str, Target]  # by the prefix of their model's columns
_COLUMN_TYPES = {"p_referable": "float64", "referable": "boolean", "grade": "Int64"}  # by suffix


class Entry(NamedTuple):
    row: Row  # of the work list
    image_indices: list[int]


def build_work_list(table: pd.DataFrame, targets: Targets, model_title: str) -> pd.DataFrame:
    entries = list_entries(list_rows(table), targets, model_title)
    work_list = pd.DataFrame([entry.row for entry in entries])
    types = {
        name: next(dtype for suffix, dtype in _COLUMN_TYPES.items() if name.endswith(suffix))
        for name in work_list
        if name.endswith(tuple(_COLUMN_TYPES))
    }
    return work_list.astype(types)


def list_entries(images: Sequence[Row], targets: Targets, model_title: str) -> list[Entry]:
    """Most urgent first. An image with no known patient is an entry of its own."""
    groups: dict[str | int, list[int]] = {}
    for index, image in enumerate(images):
        groups.setdefault(image["patient"] or index, []).append(index)
    ranked = []
    for indices in groups.values():
        views = [images[index] for index in indices]
        row = _build_row(views, targets) | {"model": model_title}
        ranked.append((_get_sort_key(row["action"], views, targets), Entry(row, indices)))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]


def _get_max(views: Iterable[Row], column: str) -> Any:
    return max((view[column] for view in views if view[column] is not None), default=None)


def _get_sort_key(action: str, views: list[Row], targets: Targets) -> tuple[int, float, float]:
    """Grades of different targets are compared by their distance from the referral grade."""
    severities = [
        (grade - target.referable_from, _get_max(views, f"{prefix}p_referable"))
        for prefix, target in targets.items()
        if (grade := _get_max(views, f"{prefix}grade")) is not None
    ]
    # An ungraded patient may have any grade, so ranks as the referral grade does.
    severity, probability = max(severities, default=(0, 0))
    return ACTIONS.index(action), -severity, -probability


def _get_referral(views: list[Row], prefix: str = "") -> bool | None:
    """An image with no known patient has no `patient_referable`, but is referred if it is."""
    return _get_max(views, f"{prefix}referable") or views[0][f"{prefix}patient_referable"]


def _build_row(views: list[Row], targets: Targets) -> Row:
    referable = _get_referral(views)
    is_complete = all(views[0][f"{prefix}patient_grade"] is not None for prefix in targets)
    results: Row = {}
    for prefix in targets:
        referral = _get_referral(views, prefix)
        probability = None if referral is None else _get_max(views, f"{prefix}p_referable")
        results |= {
            f"{prefix}grade": views[0][f"{prefix}patient_grade"],
            f"{prefix}referable": referral,
            f"{prefix}p_referable": probability,
        }
        for eye in EYES:
            eye_views = (view for view in views if view["eye"] == eye)
            results[f"{prefix}{eye}_grade"] = _get_max(eye_views, f"{prefix}grade")
    probabilities = [results[f"{prefix}p_referable"] or 0.0 for prefix in targets]
    reasons = [*_describe_findings(views, targets, referable), *_describe_gaps(views, is_complete)]
    flags = (flag for view in views for flag in view["flags"].split(";") if flag)
    return {
        "patient": views[0]["patient"],
        "action": {True: REFER, None: PHOTOGRAPH_AGAIN, False: ROUTINE}[referable],
        "status": "graded" if is_complete else "incomplete",
        "reason": " ".join(reasons),
        **results,
        "referable": referable,
        "p_referable": None if referable is None else max(probabilities),
        "flags": ";".join(dict.fromkeys(flags)),
        "images": ";".join(view["image"] for view in views),
    }


def describe_grade(target: Target, grade: int, prefix: str) -> str:
    """With the model's label if there are several, as a grade such as `Present` needs it."""
    return f"{prefix[:-1]}: {target.grades[grade]}" if prefix else target.grades[grade]


def _describe_findings(views: list[Row], targets: Targets, referable: bool | None) -> Iterator[str]:
    """For a referred patient, the targets that refer. For a routine one, all of them."""
    for prefix, target in targets.items():
        if referable is None or _get_referral(views, prefix) != referable:
            continue
        grade = _get_max(views, f"{prefix}grade")
        eyes = {view["eye"] for view in views if view[f"{prefix}grade"] == grade} - {""}
        text = describe_grade(target, grade, prefix)
        if eyes and grade:
            text += " in both eyes" if len(eyes) > 1 else f" in the {min(eyes)} eye"
        if referable and grade < target.referable_from:
            text += ", with a score over the referral threshold"
        yield f"{text}."


def _describe_gaps(views: list[Row], is_complete: bool) -> Iterator[str]:
    for eye in (*EYES, ""):
        eye_views = [view for view in views if view["eye"] == eye]
        if reasons := [view["reason"] for view in eye_views if view["status"] != "graded"]:
            count = f"{len(reasons)} of {len(eye_views)} photographs " * (len(eye_views) > 1)
            causes = ", ".join(dict.fromkeys(reasons))
            yield f"{(eye or 'unknown').capitalize()} eye: {count}not graded ({causes})."
    stated_eyes = {view["eye"] for view in views}
    if not views[0]["patient"]:
        yield "The patient is unknown, so the other eye is too."
    elif "" not in stated_eyes:
        yield from (f"No photograph of the {eye} eye." for eye in EYES if eye not in stated_eyes)
    elif len(views) == 1:
        yield "No photograph of the other eye."
    elif is_complete and not stated_eyes >= set(EYES):
        yield "Left and right are not stated: check that both eyes were photographed."
