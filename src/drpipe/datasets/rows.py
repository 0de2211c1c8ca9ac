"""The rows of a catalog that training and evaluation read."""

from functools import lru_cache

import pandas as pd

from drpipe.datasets.catalog import Catalog
from drpipe.datasets.extra_columns import EXTRA_PREFIX, GROUP_PREFIX, assign_groups

load_catalog = lru_cache(maxsize=2)(Catalog.load)


def list_assessable_rows(catalog: Catalog) -> pd.DataFrame:
    """`Catalog.assessable`, with the `status` and `label` columns of a prediction table, and
    the groups of --by in place of the extra columns."""
    rows = catalog.assessable
    groups = {
        GROUP_PREFIX + name.removeprefix(EXTRA_PREFIX): assign_groups(rows[name], rows["group"])
        for name in catalog.by
    }
    rows = rows.drop(columns=catalog.extra_columns).assign(**groups)
    status = rows["verdict"].where(rows["status"] != "used", "graded")
    return rows.assign(status=status).rename(columns={"grade": "label"}).reset_index(drop=True)


def get_locations(rows: pd.DataFrame) -> dict[str, str]:
    return dict(zip(rows["sha256"].tolist(), rows["location"].tolist(), strict=True))


def select_graded(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"] == "graded"]
