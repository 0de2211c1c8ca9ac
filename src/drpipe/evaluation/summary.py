"""The report's plain-language text about the metrics."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from drpipe.datasets.extra_columns import GROUP_PREFIX
from drpipe.targets import RETINOPATHY_SCALES, Target

# Agreement in kappa's conventional bands, by lower bound.
AGREEMENT_BANDS = ((0.8, "very good"), (0.6, "good"), (0.4, "moderate"), (-1.0, "weak"))
WIDE = 0.2  # an interval's width
KAPPA_MARGIN = 0.1
MIN_SHORTCUT_KAPPA = 0.2
MAX_ECE = 0.05
MIN_SLICE_SIZE = 30
SLICE_TITLES = {
    "source": "Source",
    "camera": "Camera size",
    "quality": "Image quality",
    "fellow_eye": "Graded",
}


def round_to_percent(share: float) -> int:
    """Rounded, but never to all or none unless it was all or none."""
    return round(share * 100) if share in (0, 1) else min(99, max(1, round(share * 100)))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_above_chance(metrics: dict[str, Any]) -> bool:
    """A constant guess has kappa 0, so the whole interval must lie above that."""
    bounds = metrics["intervals"]["qwk"]
    return bounds is not None and bounds[0] > 0


def is_shortcut_comparable(shortcut: float | None, kappa: float | None) -> bool:
    """Whether the shortcut check's kappa is within KAPPA_MARGIN of the model's, or above it."""
    if shortcut is None or kappa is None:
        return False
    return shortcut >= max(MIN_SHORTCUT_KAPPA, kappa - KAPPA_MARGIN)


def write_verdict(metrics: dict[str, Any], shortcut: float | None) -> str:
    if not metrics["graded"]:
        return "No photograph was graded, so nothing could be measured."
    if metrics["intervals"]["qwk"] is None:
        return "This test is too small or too uniform to show whether the model beats guessing."
    if not is_above_chance(metrics):
        if metrics["qwk"] > WIDE:
            return "This test is too small to show that the model is any better than guessing."
        return "On this test the model is no better than guessing."
    low, high = (
        next(word for lower_bound, word in AGREEMENT_BANDS if bound >= lower_bound)
        for bound in metrics["intervals"]["qwk"]
    )
    band = low if low == high else f"{low} to {high}"
    caveat = ", but the frame's outline alone does about as well or better"
    return (
        f"On this test, agreement with the reference grades is {band}"
        f"{caveat if is_shortcut_comparable(shortcut, metrics['qwk']) else ''}."
    )


def list_findings(metrics: dict[str, Any], graded: pd.DataFrame, target: Target) -> Iterator[str]:
    if not metrics["graded"]:
        return
    severe = graded[graded["label"] > target.referable_from]
    if len(severe):
        names = " or ".join(target.grades[target.referable_from + 1 :])
        missed_count = len(severe) - int(severe["referable"].sum())
        eyes = format_count(len(severe), "eye")
        description = f"with {names.lower()} disease"
        if target.name not in RETINOPATHY_SCALES:
            description = f"labelled “{names}”"
        yield f"Of {eyes} {description}, it missed {missed_count}."
    baseline = metrics["baseline"]
    yield (
        f"It gives exactly the reference grade to {round_to_percent(metrics['accuracy'])} of 100 "
        f"eyes. Always answering “{target.grades[baseline['grade']]}” would get "
        f"{round_to_percent(baseline['accuracy'])}."
    )
    if metrics["ppv"] is not None:
        yield (
            f"Of 100 eyes that it refers, {round_to_percent(metrics['ppv'])} need referral. "
            "That share will be lower where the disease is rarer than in this test."
        )
    patients = metrics["per_patient"]
    if patients["sensitivity"] is not None and patients["specificity"] is not None:
        yield (
            f"Referring a patient when either eye is referred, it refers "
            f"{round_to_percent(patients['sensitivity'])} of 100 patients who need it and "
            f"{100 - round_to_percent(patients['specificity'])} of 100 who do not."
        )
    refused = metrics["refused_as_referred"]
    if refused["refused"]:
        referable_count = sum(list(refused["grades"].values())[target.referable_from :])
        yield (
            f"It refused to grade {refused['refused']:,} of the {metrics['images']:,} photographs, "
            f"and {referable_count:,} of those needed referral. The figures above leave refused "
            "photographs out; each needs a new photograph or a person's review."
        )
    else:
        yield f"It graded every one of the {metrics['images']:,} test photographs."


def describe_shortcut(shortcut: float | None, kappa: float | None) -> str:
    if shortcut is None:
        return "The check was not run, or there were too few images for it."
    if shortcut < MIN_SHORTCUT_KAPPA:
        return "The frame's size and outline say little about the grade in these data."
    finding = f"The frame's size and outline alone reach kappa {shortcut:.2f}"
    if is_shortcut_comparable(shortcut, kappa):
        return (
            f"{finding}, against the model's {kappa:.2f}. The model may be recognising the camera "
            "and not the disease. Test it on photographs from another clinic."
        )
    return (
        f"{finding}, so the camera gives the grade away in part. "
        "Expect lower figures on photographs from another clinic."
    )


def list_cautions(facts: dict[str, Any]) -> Iterator[str]:
    """Yields a warning for each limitation of the evaluation."""
    metrics = facts["metrics"]
    yield from facts.get("warnings") or ()
    if (facts.get("shortcut") or 0) >= MIN_SHORTCUT_KAPPA:
        yield describe_shortcut(facts["shortcut"], metrics["qwk"])

    wide = [
        f"{label} could be anywhere from {bounds[0]:{format_spec}} to {bounds[1]:{format_spec}}"
        for name, label, format_spec in (
            ("qwk", "kappa", ".2f"),
            ("sensitivity", "sensitivity", ".0%"),
            ("specificity", "specificity", ".0%"),
        )
        if (bounds := metrics["intervals"][name]) and bounds[1] - bounds[0] > WIDE
    ]
    if wide:
        yield f"The test is small, so its figures are uncertain: {'; '.join(wide)}."

    target: Any = (facts.get("screening") or {}).get("target_sensitivity")
    actual = metrics["sensitivity"]
    if None not in (target, actual) and round_to_percent(actual) < round_to_percent(target):
        bounds = metrics["intervals"]["sensitivity"]
        caveat = ", though the gap could be chance" if bounds and bounds[1] >= target else ""
        yield (
            f"The referral threshold was set to find {round_to_percent(target)} of 100 eyes that "
            f"need referral. Here it found {round_to_percent(actual)}{caveat}."
        )
    if (metrics["ece"] or 0) > MAX_ECE:
        yield (
            f"Its probabilities of referable disease are off by {round_to_percent(metrics['ece'])} "
            "points in 100 on average, so do not read them as exact risks."
        )
    weak = [
        f"{SLICE_TITLES.get(kind, kind.removeprefix(GROUP_PREFIX)).lower()} "
        f"“{row['name']}” ({row['qwk']:.2f})"
        for kind, rows in metrics["slices"].items()
        for row in rows
        if is_weak(row, metrics)
    ]
    if weak:
        yield f"Kappa is clearly lower in some groups of photographs: {', '.join(weak)}."
    if facts["basis"] == "out-of-fold":
        yield (
            "No patients were held out. Settings and thresholds were chosen on these same "
            "photographs, so the figures are somewhat optimistic."
        )
    if metrics["graded"] and (count := count_without_patient(facts)):
        yield (
            f"For {format_count(count, 'photograph')}, the data do not say which photographs "
            "share a patient. If a patient's photographs were in both training and test, the "
            "figures are optimistic."
        )


def count_without_patient(facts: dict[str, Any]) -> int:
    """Includes training images: such an image may show a test patient."""
    if not facts["metrics"]["patients"]:
        return int(facts["data"].get("images_without_patient") or facts["metrics"]["images"])
    return int(facts["data"].get("images_without_patient", 0))


def is_weak(row: dict[str, Any], metrics: dict[str, Any]) -> bool:
    """Whether a slice's kappa is significantly below the overall kappa, by over KAPPA_MARGIN."""
    bounds, overall_qwk = row["intervals"]["qwk"], metrics["qwk"]
    if bounds is None or row["graded"] < MIN_SLICE_SIZE:
        return False
    return bounds[1] < overall_qwk and row["qwk"] < overall_qwk - KAPPA_MARGIN
