"""Keeps contrast-filtered and unfiltered photographs apart, in a catalog and at prediction."""

from collections.abc import Sequence

import pandas as pd

from drpipe.errors import InputError
from drpipe.imaging.inspection import Inspection

REASON = "another contrast filter"
DESCRIPTIONS = {
    "none": "unfiltered",
    "gaussian": "Gaussian-filtered",
    "clahe": "CLAHE-filtered",
    "equalized": "histogram-equalised",
}
MIN_VOTER_COUNT = 10  # with fewer images, a majority is no more reliable than one of them
MIN_CLAHE_COUNT, MIN_CLAHE_FRACTION = 4, 0.02
MAX_MINORITY_FRACTION = 0.1  # with more images of other kinds, the user must choose


def build_filter_columns(inspections: Sequence[Inspection]) -> dict[str, list]:
    return {
        "contrast_filter": [inspection.contrast_filter for inspection in inspections],
        "is_filter_certain": [inspection.is_filter_certain for inspection in inspections],
    }


def resolve_filters(images: pd.DataFrame) -> pd.Series:
    """Each image's filter: its own if certain, else the majority's in its directory, else in its
    source. Missing if there are too few images to vote."""
    guesses = images["contrast_filter"].astype(object)
    is_certain = images["is_filter_certain"].astype(bool)
    # Severe disease also gives a high contrast, so a few such images are no evidence of CLAHE.
    is_clahe = is_certain & (guesses == "clahe")
    if is_clahe.sum() < max(MIN_CLAHE_COUNT, MIN_CLAHE_FRACTION * len(images)):
        is_certain &= ~is_clahe
    filters = guesses.where(is_certain)
    if len(images) < MIN_VOTER_COUNT:
        return filters
    directories = images["location"].str.replace(r"[^/\\]*$", "", regex=True)
    for keys in directories, images.get("source", pd.Series("", images.index)):
        if filters.isna().any():
            votes = guesses.groupby([keys, guesses]).size().unstack(fill_value=0)
            majorities = votes[votes.sum(axis=1) >= MIN_VOTER_COUNT].T.idxmax()
            filters = filters.where(filters.notna(), keys.map(majorities.to_dict()))
    return filters


def reject_other_filters(images: pd.DataFrame, chosen: str | None) -> str:
    """Rejects the used images that lack the `chosen` filter, or else the majority's. Returns it."""
    used = images[images["status"] == "used"]
    filters = resolve_filters(used).dropna()
    counts = filters.value_counts()
    if not chosen and counts.iloc[1:].sum() > max(1, MAX_MINORITY_FRACTION * len(used)):
        readings = "; ".join(
            f"{count:,} {DESCRIPTIONS[kind]}, such as {used['image'][(filters == kind).idxmax()]} "
            f"(--contrast-filter {kind})"
            for kind, count in counts.items()
        )
        raise InputError(f"One model cannot mix these kinds of image. Choose one: {readings}.")
    if chosen and len(filters) and chosen not in counts:
        raise InputError(
            f"--contrast-filter is {chosen}, but the images are {DESCRIPTIONS[counts.index[0]]}."
        )
    kind = chosen or str(next(iter(counts.index), "none"))
    others = filters[filters != kind]
    images.loc[others.index, ["status", "verdict"]] = "rejected", ""
    images.loc[others.index, "reason"] = [
        f"{REASON}: it looks {DESCRIPTIONS[other]}, and the others {DESCRIPTIONS[kind]}"
        for other in others
    ]
    return kind
