"""Test splits and cross-validation folds that never divide a patient or a group of copies."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from upath import UPath

from drpipe.datasets.components import get_group_minimum, group_by_shared_keys
from drpipe.datasets.ledger import assign_positions
from drpipe.errors import InputError
from drpipe.targets import RETINOPATHY_SCALES, TARGETS, Target

DEFAULT_TEST_FRACTION = 0.2
ALL_TEST = 1.0  # for external evaluation, which must not write to the ledger


def check_fraction(test_fraction: float | None) -> None:
    if test_fraction is not None and not 0 <= test_fraction < 1:
        raise InputError(f"--test-fraction is {test_fraction}. It must be at least 0 and below 1.")


def assign_splits(
    rows: pd.DataFrame, workspace: UPath, test_fraction: float | None
) -> pd.DataFrame:
    """`group` and `split` for the rows, without test rows that are connected to training."""
    test_fraction = DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
    if test_fraction == ALL_TEST:
        positions = pd.Series(0.0, rows.index)
    else:
        check_fraction(test_fraction)
        positions = assign_positions(rows, workspace, test_fraction).dropna()
    rows = rows.loc[positions.index]
    groups = group_by_shared_keys(
        rows["patient"].mask(rows["patient"] == "", rows["sha256"]), rows["photo"]
    )
    # Named after an image in use, so that neither a move nor a rejected file renames a group.
    names = get_group_minimum(
        rows["sha256"].mask(rows["status"] != "used", "~" + rows["sha256"]), groups
    )
    split = np.where(positions < test_fraction, "test", "train")
    return pd.DataFrame({"group": names.str.lstrip("~").str[:16], "split": split})


def assign_grouped_folds(
    grades: ArrayLike, groups: ArrayLike, fold_count: int, seed: int
) -> np.ndarray:
    """Each row's fold. Groups are never divided, and grades are stratified as far as possible."""
    group_indices, group_names = pd.factorize(np.asarray(groups), sort=True)
    if len(group_names) < fold_count:
        raise InputError(
            f"{fold_count} folds need at least {fold_count} patients, and there are "
            f"{len(group_names)}. Add images or use fewer folds."
        )
    grade_indices = np.unique(np.asarray(grades), return_inverse=True)[1]
    counts = np.zeros((len(group_names), grade_indices.max() + 1))
    np.add.at(counts, (group_indices, grade_indices), 1)
    fractions = counts / counts.sum(axis=0)
    # Greedy: groups with the largest fraction of any grade are assigned first.
    shuffled = np.random.default_rng(seed).permutation(len(group_names))
    order = shuffled[np.argsort(-fractions[shuffled].max(axis=1), kind="stable")]
    # A low-weight column for group size breaks ties in favour of the smallest fold.
    fractions = np.column_stack([fractions, counts.sum(axis=1) / len(group_indices) / 100])
    fold_fractions = np.zeros((fold_count, fractions.shape[1]))
    group_folds = np.empty(len(group_names), dtype=np.int64)
    for group in order:
        group_folds[group] = fold = (fold_fractions @ fractions[group]).argmin()
        fold_fractions[fold] += fractions[group]
    return group_folds[group_indices]


def require_every_grade(images: pd.DataFrame, target: Target, minimum: int = 3) -> None:
    """Raise unless each grade has `minimum` patients. An image without a patient counts as one."""
    used = images[images["status"] == "used"] if "status" in images else images
    is_repeated = used.filter(["source", "patient", "grade"]).duplicated()
    grades = used.loc[(used["patient"] == "") | ~is_repeated, "grade"]

    def find_rare_grades(candidate: Target, grades: np.ndarray) -> dict[int, int]:
        counts = np.bincount(grades, minlength=len(candidate.grades))
        return {grade: count for grade, count in enumerate(counts) if count < minimum}

    if not (rare_grades := find_rare_grades(target, grades)):
        return
    names = [
        name
        for name, other in TARGETS.items()
        if target.is_builtin
        and target.name in other.translations
        and not find_rare_grades(other, np.take(other.translations[target.name], grades))
    ]
    if (
        target.is_builtin and grades.max() == 1 and len(target.grades) > 2
    ):  # 1 may mean any of these
        names = [
            name
            for name, other in TARGETS.items()
            if len(other.grades) == 2
            and (target.name in other.translations or {name, target.name} <= {*RETINOPATHY_SCALES})
        ]
    option = "--set task=" if target.name in RETINOPATHY_SCALES else "--target "
    description = ", ".join(
        f"grade {grade} ({target.grades[grade]}) has {count} patient{'' if count == 1 else 's'}"
        for grade, count in rare_grades.items()
    )
    raise InputError(
        f"Too few images: {description}, and every grade needs at least {minimum}. "
        "Add images, or choose a task that the labels cover with "
        f"{' or '.join(option + name for name in names) or '--target and --grades'}."
    )
