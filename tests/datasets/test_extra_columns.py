import pandas as pd
import pytest

from drpipe.datasets.extra_columns import assign_groups


def count_groups(values):
    values = pd.Series(values, dtype=str)
    return assign_groups(values, pd.Series(values.index)).value_counts().to_dict()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["F", "F", "f", "", "NA", "Smith"], {"F": 3, "unknown": 2, "all others": 1}),
        (["1", "1.0", "1", "02", "02", "02"], {"1": 3, "02": 3}),
        (["", ""], {"unknown": 2}),
        (
            [*map(str, range(40, 80)), "90+"],
            {"40 to 49": 10, "50 to 59": 10, "60 to 69": 10, "70 to 79": 10, "all others": 1},
        ),
    ],
)
def test_groups(values, expected):
    assert count_groups(values) == expected


def test_a_value_of_one_patient_is_not_a_group_name():
    names = pd.Series(["Smith"] * 6, dtype=str)
    assert set(assign_groups(names, pd.Series([7] * 6))) == {"all others"}
