import numpy as np
import pandas as pd
import pytest

from drpipe.grading.patients import add_patient_results
from drpipe.grading.tables import merge_tables
from drpipe.grading.work_list import ACTIONS, build_work_list
from drpipe.targets import TARGETS, Target

ICDR = TARGETS["icdr"]
OEDEMA = Target(name="dme", title="Oedema", grades=("Absent", "Present"), referable_from=1)


def build_table(rows, target=ICDR, referred_indices=()):
    """`rows` are (patient, eye, grade), with None for an ungraded image."""
    table = pd.DataFrame(rows, columns=["patient", "eye", "grade"]).astype({"grade": "Int64"})
    is_graded = table["grade"].notna()
    return add_patient_results(
        table.assign(
            image=[f"{index}.jpg" for index in table.index],
            status=np.where(is_graded, "graded", "ungradable"),
            reason=np.where(is_graded, "", "blank"),
            flags="",
            p_referable=table["grade"].astype(float) / len(target.grades),
            referable=(table["grade"] >= target.referable_from)
            | table.index.isin(referred_indices),
        )
    )


@pytest.mark.parametrize(
    ("views", "action", "reason"),
    [
        ([("left", 0), ("right", 0)], "routine", "No DR."),
        ([("left", 1), ("left", 0), ("right", 0)], "routine", "Mild in the left eye."),
        ([("left", 0), ("right", 0), ("right", 3)], "refer", "Severe in the right eye."),
        ([("left", 2), ("right", 2)], "refer", "Moderate in both eyes."),
        ([("left", 0), ("left", 0)], "photograph again", "No photograph of the right eye."),
        ([("left", 0), ("right", None)], "photograph again", "Right eye: not graded (blank)."),
        ([("", 0)], "photograph again", "No photograph of the other eye."),
        (
            [("left", 0), ("right", 0), ("right", None)],
            "photograph again",
            "Right eye: 1 of 2 photographs not graded (blank).",
        ),
        (
            [("left", 4), ("right", None)],
            "refer",
            "Proliferative in the left eye. Right eye: not graded (blank).",
        ),
        (
            [("", 0), ("", 0)],
            "routine",
            "No DR. Left and right are not stated: check that both eyes were photographed.",
        ),
    ],
)
def test_the_action_and_reason_follow_from_every_view(views, action, reason):
    work_list = build_work_list(build_table([("a", *view) for view in views]), {"": ICDR}, "dr:3")
    assert work_list[["patient", "action", "reason", "model"]].to_numpy().tolist() == [
        ["a", action, reason, "dr:3"]
    ]


def test_a_referral_by_the_threshold_alone_says_so():
    table = build_table([("a", "left", 1), ("a", "right", 0)], referred_indices=[0])
    reason = build_work_list(table, {"": ICDR}, "")["reason"].item()
    assert reason == "Mild in the left eye, with a score over the referral threshold."


def test_an_incomplete_patient_is_ranked_by_the_worst_graded_eye():
    grades = {"a": (0, 0), "b": (2, 2), "c": (0, None), "d": (4, None), "e": (1, 0), "f": (3, 0)}
    rows = [
        (patient, eye, grade)
        for patient, pair in grades.items()
        for eye, grade in zip(("left", "right"), pair, strict=True)
    ]
    work_list = build_work_list(build_table(rows), {"": ICDR}, "").set_index("patient")
    assert "".join(work_list.index) == "dfbcea"
    assert work_list.loc["d", ["status", "left_grade"]].tolist() == ["incomplete", 4]
    assert work_list.loc["c", ["grade", "referable", "p_referable"]].isna().all()


@pytest.mark.parametrize("seed", range(5))
def test_random_batches_of_two_targets_lose_no_image_and_clear_only_complete_patients(seed):
    rng = np.random.default_rng(seed)
    identities = [
        (str(rng.integers(50)) if rng.random() < 0.9 else "", str(rng.choice(["left", "right"])))
        for _ in range(150)
    ]
    targets = {"dr.": ICDR, "dme.": OEDEMA}
    tables = {}
    for prefix, target in targets.items():
        grades = [0] * 16 + [None, target.referable_from - 1, target.referable_from]
        tables[prefix] = build_table([(*pair, rng.choice(grades)) for pair in identities], target)
    work_list = build_work_list(merge_tables(tables), targets, "dr:1, dme:1")

    assert work_list["action"].map(ACTIONS.index).is_monotonic_increasing
    assert set(work_list["action"]) == set(ACTIONS)
    assert sorted(work_list["images"].str.split(";").explode()) == sorted(tables["dr."]["image"])
    assert work_list["patient"][work_list["patient"] != ""].is_unique
    results = pd.concat(tables.values())
    for row in work_list.itertuples():
        views = results[results["image"].isin(row.images.split(";"))]
        is_complete = row.patient and views["grade"].notna().all() and views["eye"].nunique() == 2
        expected = "routine" if is_complete else "photograph again"
        assert row.action == ("refer" if views["referable"].any() else expected)
        assert row.reason
