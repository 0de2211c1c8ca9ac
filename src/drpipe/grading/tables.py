"""The columns of a table of predictions, for one model and for several."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import pandas as pd

from drpipe.grading.model import PATIENT_COLUMNS

Row = dict[str, Any]
_SHARED_COLUMNS = ["image", "status", "reason", "flags", "patient", "eye"]


def order_columns(table: pd.DataFrame) -> pd.DataFrame:
    last_columns = [
        name for name in ("flags", "patient", "eye", *PATIENT_COLUMNS, "heat_map") if name in table
    ]
    first_columns = [name for name in table if name not in (*last_columns, "location")]
    return table[first_columns + last_columns]


def merge_tables(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One table from each model's, by column prefix. An image is `graded` if every model graded
    it. A referral is true if any model's is, and false only if every model's is."""
    first, *others = tables.values()
    if not others:
        return first
    outcome = first[["status", "reason"]]
    for table in others:
        outcome = outcome.where(outcome["status"] != "graded", table[["status", "reason"]], axis=0)
    flags = [
        ";".join(dict.fromkeys(filter(None, ";".join(values).split(";"))))
        for values in zip(*(table["flags"] for table in tables.values()), strict=True)
    ]
    referrals = {  # `|` on nullable booleans is Kleene's OR
        name: reduce(operator.or_, (table[name] for table in tables.values()))
        for name in ("referable", "patient_referable")
    }
    shared = first[_SHARED_COLUMNS].assign(**outcome, flags=flags, **referrals)
    results = (t.drop(columns=_SHARED_COLUMNS).add_prefix(prefix) for prefix, t in tables.items())
    return pd.concat([shared, *results], axis=1)


def list_rows(table: pd.DataFrame) -> list[Row]:
    """With built-in types only, and None for a missing value."""
    names, rows = list(table), table.to_numpy(object, na_value=None).tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]
