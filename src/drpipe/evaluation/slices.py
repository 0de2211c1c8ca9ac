"""Subsets of the images by source, camera, quality, pairing and --by, for subgroup metrics."""

from typing import Any

import pandas as pd

from drpipe.datasets.extra_columns import GROUP_PREFIX, OTHERS_NAME

MAX_CAMERA_COUNT = 6
MAX_SOURCE_COUNT = 12


def build_slices(outcomes: pd.DataFrame) -> dict[str, dict[str, pd.DataFrame]]:
    """For each attribute, the rows with each of its values, largest slice first."""
    outcomes = outcomes.reset_index(drop=True)
    graded = outcomes["status"] == "graded"
    width, height = (outcomes[side].fillna(0).astype(int) for side in ("width", "height"))
    camera = (width.astype(str) + " x " + height.astype(str)).where(width > 0, "unknown")
    flags = outcomes["flags"].fillna("").astype(str)
    flags = flags.where(flags != "", graded.map({True: "no flag", False: "refused"}))
    paired = outcomes["paired"].fillna(False).astype(bool)
    names = {
        "source": _merge_rare_names(outcomes["source"].astype(str), MAX_SOURCE_COUNT),
        "camera": _merge_rare_names(camera, MAX_CAMERA_COUNT),
        "quality": flags.astype(object).str.split(";").explode(),
        "fellow_eye": paired.map({True: "with the fellow eye", False: "alone"}),
        **{name: outcomes[name] for name in outcomes if name.startswith(GROUP_PREFIX)},
    }
    return {
        kind: {name: outcomes.loc[values.index[values == name]] for name in _sort_by_count(values)}
        for kind, values in names.items()
    }


def select_group_slices(metrics: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The metrics of each group of --by, by column name."""
    return {
        kind.removeprefix(GROUP_PREFIX): rows
        for kind, rows in metrics["slices"].items()
        if kind.startswith(GROUP_PREFIX)
    }


def _sort_by_count(names: pd.Series) -> list[str]:
    counts = names.value_counts().to_dict()
    return sorted(counts, key=lambda name: (name == OTHERS_NAME, -counts[name], name))


def _merge_rare_names(names: pd.Series, max_count: int) -> pd.Series:
    return names.where(names.isin(_sort_by_count(names)[:max_count]), OTHERS_NAME)
