"""The short summaries that commands end with."""

from collections.abc import Iterator
from typing import Any

from drpipe.cli.output import format_columns, format_value
from drpipe.percent import format_percent

Summary = dict[str, Any]
METRIC_TITLES = {
    "qwk": "QWK",
    "accuracy": "Accuracy",
    "auc": "Referable AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
SYNTHETIC_NOTICE = (
    "These images are synthetic: the figures test the pipeline, and say nothing of real eyes."
)


def _format_counts(counts: dict[str, int]) -> str:
    return f"{counts['found']:,} found = {counts['used']:,} used + {counts['rejected']:,} rejected"


def format_data(summary: Summary) -> Iterator[str]:
    yield f"Images: {_format_counts(summary['images'])}; {summary['patients']:,} patients"
    for reason, count in summary["reasons"].items():
        yield f"  rejected, {reason}: {count:,}"
    yield "Grades: " + ", ".join(
        f"{grade} ({name}): {count:,}"
        for (grade, count), name in zip(
            summary["grades"].items(), summary["grade_names"], strict=True
        )
    )
    if count := summary["labels_without_image"]:
        yield f"Labels without an image: {count:,}"
    if count := summary["images_without_patient"]:
        yield f"Images without a patient id, and so split by image: {count:,}"
    if count := summary["duplicates"]["groups"]:
        yield f"Photographs with copies, kept on one side of every split: {count:,}"
    yield from filter(None, (source.get("example") for source in summary["sources"]))
    yield from summary["notes"]
    if summary["reasons"] or summary["labels_without_image"]:
        yield f"Details: {summary['rejections']}"


def format_ingest(summary: Summary) -> Iterator[str]:
    yield from format_data(summary)
    yield f"Catalog: {summary['catalog']}"
    if "contact_sheet" in summary:
        yield f"Contact sheet: {summary['contact_sheet']}"


def format_metrics(metrics: Summary, basis: str) -> Iterator[str]:
    yield (
        f"Results ({basis}): {metrics['graded']:,} of {metrics['images']:,} images graded, "
        f"coverage {format_percent(metrics['coverage'])}"
    )
    rows = [
        (
            f"  {title}",
            metrics[key],
            " to ".join(map(format_value, metrics["intervals"].get(key) or ())),
            metrics["baseline"].get(key),
        )
        for key, title in METRIC_TITLES.items()
    ]
    yield from format_columns([("", "model", "95% interval", "guessing"), *rows])
    yield from _format_groups(metrics)


def format_estimate(metrics: Summary, key: str) -> str:
    """One metric, with its 95% interval if it has one."""
    bounds = " to ".join(map(format_value, metrics["intervals"][key] or ()))
    return format_value(metrics[key]) + (f" ({bounds})" if bounds else "")


def _format_groups(metrics: Summary) -> Iterator[str]:
    from drpipe.evaluation.slices import select_group_slices

    keys = [key for key in METRIC_TITLES if key != "accuracy"]
    for column, groups in select_group_slices(metrics).items():
        header = f"By {column}", "images", *(METRIC_TITLES[key] for key in keys)
        rows = [
            (f"  {row['name']}", row["images"], *(format_estimate(row, key) for key in keys))
            for row in groups
        ]
        yield from format_columns([header, *rows])


def _format_assessment(summary: Summary) -> Iterator[str]:
    yield from format_metrics(summary["metrics"], summary["basis"])
    yield from format_report(summary)


def format_report(summary: Summary) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in summary["warnings"])
    if summary["synthetic"]:
        yield SYNTHETIC_NOTICE
    yield f"Report: {summary['report']}"
    yield f"Worst errors, with photographs: {summary['errors']}"


def format_change_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


def format_train(summary: Summary) -> Iterator[str]:
    yield from format_data(summary)
    if counts := (summary["changes"] or {}).get("images"):
        yield f"Since {summary['changes']['since']}: {format_change_counts(counts)}"
    computed = summary["computed"]
    yield f"Computed: {computed['preprocess']:,} crops, features of {computed['features']:,} images"
    yield from _format_registration(summary)


def _format_registration(summary: Summary) -> Iterator[str]:
    yield from _format_assessment(summary)
    yield format_decision(summary)


def format_decision(summary: Summary) -> str:
    status = "the champion" if summary["champion"] else "not the champion"
    return f"Registered {summary['model']}:{summary['version']}, {status}: {summary['decision']}."


def format_evaluate(summary: Summary) -> Iterator[str]:
    yield from format_data(summary)
    if summary["overlap_checked"]:
        yield f"Left out, as the model trained on them or their patient: {summary['excluded']:,}"
    yield from _format_assessment(summary)


def format_leaderboard(summary: Summary) -> Iterator[str]:
    def format_with_interval(row: Summary, key: str) -> str:
        return "{} ({} to {})".format(
            *(format_value(row[key + suffix]) for suffix in ("", "_low", "_high"))
        )

    yield from format_data(summary)
    keys = ("qwk", "accuracy", "macro_f1", "auc")
    header = "recipe", "QWK", "accuracy", "macro F1", "AUC", "coverage", "p", "fit s", "s/image"
    rows = [
        (
            row["recipe"] + (" (stopped)" if row["stopped"] else ""),
            *(format_with_interval(row, key) for key in keys),
            format_percent(row["coverage"]),
            row["p_vs_best"],
            round(row["fit_seconds"]),
            row["seconds_per_image"],
        )
        for row in summary["leaderboard"]
    ]
    baseline = "(guessing)", *(summary["baseline"].get(key) for key in keys), "", "", "", ""
    yield from format_columns([header, *rows, baseline])
    yield "Brackets are 95% intervals; p tests QWK against the best, on the same patients."
    yield from (f"{name} failed: {reason}" for name, reason in summary["failed"].items())
    if summary["test"]:
        yield f"The best on the training patients is {summary['leaderboard'][0]['recipe']}."
    if summary["registered"]:
        yield from _format_registration(summary["registered"])
    elif summary["test"]:
        yield from format_metrics(summary["test"]["metrics"], summary["test"]["basis"])
        yield from (f"Warning: {warning}" for warning in summary["test"]["warnings"])
    yield f"Leaderboard: {summary['page']}"


def format_predict(summary: Summary) -> Iterator[str]:
    yield (
        f"{summary['images']:,} images: {summary['graded']:,} graded ({summary['referable']:,} "
        f"referable), {summary['ungradable']:,} ungradable, {summary['unreadable']:,} unreadable"
    )
    yield f"Wrote {summary['out']}"
