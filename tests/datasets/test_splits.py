import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from upath import UPath

from drpipe.datasets.splits import assign_grouped_folds, assign_splits, require_every_grade
from drpipe.errors import InputError
from drpipe.spec import compute_digest
from drpipe.targets import TARGETS

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=20)


def build_rows(rows, source="s", official=""):
    """From rows of image, patient and grade."""
    hashes = [compute_digest(image) for image, _, _ in rows]
    return pd.DataFrame(
        {
            "source": source,
            "sha256": hashes,
            "photo": hashes,
            "patient": ["" if patient is None else f"{source}/{patient}" for _, patient, _ in rows],
            "grade": [grade for _, _, grade in rows],
            "official": official,
            "status": "used",
        }
    )


def make_cohort(patients):
    return [(f"{n}{eye}", n, max(0, n % 20 - 15)) for n in patients for eye in "lr"]


def get_splits(rows, workspace, fraction=None):
    return assign_splits(rows, UPath(workspace), fraction)["split"]


def test_stratified_as_data_arrives_in_small_batches(tmp_path):
    for count in range(20, 241, 20):
        rows = build_rows(make_cohort(range(count)))
        split = get_splits(rows, tmp_path)
    is_test_by_grade = (split == "test").groupby(rows["grade"])
    patient_deviation = (is_test_by_grade.sum() - 0.2 * is_test_by_grade.size()).abs() / 2
    assert patient_deviation.max() < 2
    assert (get_splits(rows, tmp_path, 0.5)[split == "test"] == "test").all()
    assert set(get_splits(rows, tmp_path, 0)) == {"train"}
    with pytest.raises(InputError, match="--test-fraction is 2"):
        get_splits(rows, tmp_path, 2)


def test_splits_are_independent_of_row_order_and_source_name(tmp_path):
    rows = make_cohort(range(60))
    other = get_splits(build_rows(rows[::-1], "renamed"), tmp_path / "b")
    assert get_splits(build_rows(rows), tmp_path / "a").tolist() == other.tolist()[::-1]


def test_a_patient_keeps_the_split_by_id_or_by_image(tmp_path):
    rows = make_cohort(range(40))
    first = get_splits(build_rows(rows), tmp_path)
    retaken = [(f"new {image}", patient, 4 - grade) for image, patient, grade in rows]
    assert get_splits(build_rows(retaken), tmp_path).equals(first)
    assert get_splits(build_rows(rows, "moved"), tmp_path).equals(first)
    # Another data set reuses the directory name, and the same ids for other patients.
    others = [(f"other {image}", patient, 0) for image, patient, _ in rows]
    other_splits = get_splits(build_rows(others, "elsewhere"), tmp_path)
    assert get_splits(build_rows(others), tmp_path).equals(
        other_splits
    ) and not other_splits.equals(first)
    assert get_splits(build_rows(rows), tmp_path).equals(first)


def test_official_splits_are_kept(tmp_path):
    official = ["train"] * 20 + ["validation"] * 10 + ["test"] * 10
    rows = build_rows(make_cohort(range(20)), official=official)
    assert get_splits(rows, tmp_path / "a", 0.9).tolist() == ["train"] * 30 + ["test"] * 10
    assert set(get_splits(rows, tmp_path / "a", 0)) == {"train"}
    initial_splits = get_splits(rows[:30], tmp_path / "b")
    assert set(initial_splits) == {"train", "test"}
    assert get_splits(rows, tmp_path / "b").tolist() == [*initial_splits, *["test"] * 10]


def test_test_images_connected_to_training_are_rejected(write_files, ingest):
    root = write_files("d", *(f"{n % 2}/{n}_left.jpg" for n in range(10)))
    before = ingest(root).used
    test, train = (
        before[before["split"] == split_name].iloc[0] for split_name in ("test", "train")
    )
    name = f"{test.grade}/{train.patient.removeprefix('d/')}_right.jpg"
    write_files("d", {name: UPath(test.location).read_bytes()})
    after = ingest(root)
    assert after.used.equals(before[before["sha256"] != test.sha256].reset_index(drop=True))
    rejected = after.images[after.images["status"] == "rejected"]
    assert rejected["sha256"].tolist() == [test.sha256] * 2
    assert rejected["reason"].str.startswith("joins training and test").all()


@pytest.mark.parametrize("is_copy_recorded", [False, True])
def test_a_copy_across_the_split_removes_only_the_test_patient(tmp_path, is_copy_recorded):
    rows = build_rows(make_cohort(range(20)))
    before = get_splits(rows, tmp_path)
    test_row, train_row = (rows[before == split_name].iloc[0] for split_name in ("test", "train"))
    copy = build_rows([("copy", train_row.patient.removeprefix("s/"), 0)])
    rows = pd.concat([rows, copy], ignore_index=True)
    if is_copy_recorded:  # by a release that did not detect it
        get_splits(rows, tmp_path)
    rows.loc[40, "photo"] = test_row.photo
    after = get_splits(rows, tmp_path)
    assert after[40] == "train"
    assert after.drop(40).equals(before[rows["patient"][:40] != test_row.patient])


def test_concurrent_runs_agree(tmp_path):
    runs = [build_rows(make_cohort(range(start, start + 40))) for start in (0, 10, 20, 30)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: rows.assign(split=get_splits(rows, tmp_path)), runs)
    assert (pd.concat(results).groupby("patient")["split"].nunique() == 1).all()


@PROPERTY_SETTINGS
@given(
    batches=st.lists(
        st.lists(
            st.tuples(st.integers(0, 24), st.none() | st.integers(0, 12), st.integers(0, 2)),
            min_size=1,
            max_size=20,
        ),
        min_size=2,
        max_size=4,
    ),
    official=st.booleans(),
)
def test_splits_are_disjoint_and_stable(batches, official):
    with tempfile.TemporaryDirectory() as workspace:
        assignments = []
        for batch in batches:
            official_splits = (
                [("train", "test", "")[grade] for _, _, grade in batch] if official else ""
            )
            rows = build_rows(batch, official=official_splits)
            rows["photo"] = [
                compute_digest(image - (image % 5 == 1)) for image, _, _ in batch
            ]  # near copies
            result = assign_splits(rows, UPath(workspace), 0.4)
            assignments.append(rows.join(result, how="inner"))
            assert (assignments[-1].groupby("photo")["group"].nunique() == 1).all()
            assert (assignments[-1].groupby("group")["split"].nunique() == 1).all()
        assert assign_splits(rows, UPath(workspace), 0.4).equals(result)
    all_rows = pd.concat(assignments)
    assert (all_rows.groupby("sha256")["split"].nunique() == 1).all()
    assert (all_rows[all_rows["patient"] != ""].groupby("patient")["split"].nunique() == 1).all()


def test_folds_are_grouped_stratified_and_seeded():
    rng = np.random.default_rng(0)
    labels = rng.choice(5, 4000, p=[0.73, 0.07, 0.15, 0.03, 0.02])
    groups = rng.integers(0, 1800, 4000).astype(str)
    folds = assign_grouped_folds(labels, groups, 5, seed=1)
    assert (pd.Series(folds).groupby(groups).nunique() == 1).all()
    counts = pd.crosstab(folds, labels)
    assert (counts.max() - counts.min()).max() <= 3
    assert (assign_grouped_folds(labels[::-1], groups[::-1], 5, seed=1)[::-1] == folds).all()
    assert (assign_grouped_folds(labels, groups, 5, seed=2) != folds).mean() > 0.5


@PROPERTY_SETTINGS
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1), st.integers(2, 5))
def test_no_fold_is_empty(rows, fold_count):
    labels, groups = zip(*rows, strict=True)
    if len(set(groups)) < fold_count:
        with pytest.raises(
            InputError, match=f"{fold_count} folds need at least {fold_count} patients"
        ):
            assign_grouped_folds(labels, groups, fold_count, 0)
    else:
        assert set(assign_grouped_folds(labels, groups, fold_count, 0)) == set(range(fold_count))


def test_a_rare_grade_is_named_with_the_fix():
    rows = build_rows([*make_cohort(range(59)), ("x", None, 3)])
    with pytest.raises(
        InputError, match=r"grade 4 \(Proliferative\) has 2 patients.*--set task=referable-dr"
    ):
        require_every_grade(rows, TARGETS["icdr"])
    require_every_grade(rows, TARGETS["icdr"], minimum=2)
