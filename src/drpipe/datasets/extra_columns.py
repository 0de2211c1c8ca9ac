"""The other columns of label tables, such as site and age, and the groups that --by makes."""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from drpipe.datasets.grades import BLANK
from drpipe.datasets.layouts import normalize_header
from drpipe.errors import InputError

EXTRA_PREFIX = "table:"  # in a listing; the catalog keeps it only if the header is a column's name
GROUP_PREFIX = "by:"
OTHERS_NAME = "all others"
MAX_GROUP_COUNT = 30
MAX_NUMERIC_VALUES = 12  # a numeric column with more is divided at its quartiles
MIN_GROUP_PATIENTS = 3  # the value of a smaller group could identify a patient
_CATALOG_COLUMNS = ("source", "eye")


def build_extra_columns(rows: Sequence[Mapping[str, str]]) -> pd.DataFrame:
    """Headers that differ only in case and punctuation make one column."""
    table = pd.DataFrame(list(rows), index=range(len(rows)))
    columns: dict[str, pd.Series] = {}
    for header in table:
        first = columns.get(key := normalize_header(header))
        columns[key] = table[header] if first is None else first.fillna(table[header])
    return pd.DataFrame(
        {EXTRA_PREFIX + str(c.name): c.fillna("").astype(str) for c in columns.values()},
        index=table.index,
    )


def name_extra_columns(columns: Collection[str]) -> dict[str, str]:
    """The catalog's name for each extra column of a listing."""
    return {
        column: column if header in columns else header
        for column in columns
        if (header := column.removeprefix(EXTRA_PREFIX)) != column
    }


def find_group_columns(names: Sequence[str], columns: Collection[str]) -> list[str]:
    """The listing's column for each of the --by `names`."""
    available = {name: name for name in _CATALOG_COLUMNS} | {
        column.removeprefix(EXTRA_PREFIX): column for column in name_extra_columns(columns)
    }
    by_header = {normalize_header(header): column for header, column in available.items()}
    for name in names:
        if normalize_header(name) not in by_header:
            raise InputError(
                f"--by {name!r} is not a column that can group the images. "
                f"Choose from: {', '.join(available)[:300]}."
            )
    return list(dict.fromkeys(by_header[normalize_header(name)] for name in names))


def assign_groups(values: pd.Series, patients: pd.Series) -> pd.Series:
    """Each row's group name. Case is ignored, and the most frequent spelling names the group."""
    known = values[~values.str.lower().isin(BLANK)]
    numbers = pd.to_numeric(known.str.replace(",", "."), errors="coerce").astype(float)
    finite = numbers[numbers.abs() < float("inf")]
    spellings = known.value_counts().index[::-1]
    names = known.str.casefold().map({name.casefold(): name for name in spellings}).astype(object)
    # A few values may be text, such as `90+` among ages.
    if finite.nunique() > MAX_NUMERIC_VALUES and len(finite) >= 0.9 * len(known):
        quartiles = finite.groupby(pd.qcut(finite, 4, labels=False, duplicates="drop"))
        low, high = (quartiles.transform(name).map("{:g}".format) for name in ("min", "max"))
        names[finite.index] = low + " to " + high
    else:
        names[finite.index] = known[finite.index].str.replace(r"[.,]0$", "", regex=True)
    counts = patients[names.index].groupby(names).nunique()
    kept = counts[counts >= MIN_GROUP_PATIENTS].nlargest(MAX_GROUP_COUNT).index
    return names.where(names.isin(kept), OTHERS_NAME).reindex(values.index, fill_value="unknown")
