"""The commands for a clinic's own data."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option, Typer

from drpipe import clinic
from drpipe.cli import options as o
from drpipe.cli import summaries
from drpipe.cli.models import DryRun, format_items, format_metric_pairs
from drpipe.cli.output import print_result, show_progress
from drpipe.cli.summaries import Summary

app = Typer()


def format_calibration(summary: Summary) -> Iterator[str]:
    yield from summaries.format_data(summary)
    if summary["excluded"]:
        yield f"Left out, as the model trained on them or their patient: {summary['excluded']:,}"
    yield f"Results on {summary['metrics']['graded']:,} images, with 95% intervals:"
    yield from format_metric_pairs(
        {"before": summary["before"], "after (cross-validated)": summary["after"]}
    )
    low, high = summary["expected_sensitivity"]
    yield (
        f"The threshold aims at sensitivity {summary['sensitivity']:.2f}. From "
        f"{summary['referable_patients']:,} referable patients, expect {low:.2f} to {high:.2f} on "
        "new ones."
    )
    yield from summaries.format_report(summary)
    yield summaries.format_decision(summary)


@app.command()
@o.with_data_options()
def calibrate(
    data: o.Data,
    model: o.Model,
    name: o.Name,
    sensitivity: Annotated[
        float | None, Option(help="Of the referral threshold. Default: the model's target.")
    ] = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Refit a model's probabilities, cut points and referral threshold on local photographs."""
    with show_progress():
        summary = clinic.calibrate(data, model=model, name=name, sensitivity=sensitivity, **options)
    print_result(summary, json, format_calibration)


def format_review(summary: Summary) -> Iterator[str]:
    yield from summaries.format_data(summary)
    yield (
        f"{summary['conflicting_copies']:,} copies with conflicting labels; "
        f"{summary['disagreements']:,} labels differ from the out-of-fold grade, "
        f"{summary['large_disagreements']:,} by two grades or more."
    )
    yield f"Wrote {summary['out']}, with the most doubtful labels first."
    yield f"Correct its `label` column, then run `drpipe train DATA --labels {summary['out']}`."


@app.command()
@o.with_data_options()
def review(
    data: o.Data,
    model: o.Model,
    out: Annotated[str, Option(metavar="FILE.csv|.parquet", help="One row for every image.")],
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Rank the labels that a person should look at again."""
    with show_progress():
        summary = clinic.review(data, model=model, out=out, force=force, **options)
    print_result(summary, json, format_review)


def format_withdrawal(summary: Summary) -> Iterator[str]:
    withdrew, erased = (
        ("Would withdraw", "Would erase") if summary["dry_run"] else ("Withdrew", "Erased")
    )
    patients = ", ".join(summary["patients"]) or summary["patient"]
    yield f"{withdrew} {patients}, with {len(summary['images']):,} photographs, whose files stay:"
    yield from format_items(summary["images"])
    yield (
        f"{erased} the crops and features of {summary['cached_images']:,} images, and their rows "
        f"and pictures in {summary['catalogs']:,} catalogs and {len(summary['reports']):,} reports."
    )
    if summary["networks"]:
        yield f"{erased} the cached networks that learned from them:"
        yield from format_items(summary["networks"])
    if summary["versions"]:
        yield "These versions learned from them. Train again, then `drpipe models delete` each:"
        for row in summary["versions"]:
            yield " ".join(
                [f"  {row['model']}:{row['version']}", *(f"@{a}" for a in row["aliases"])]
            )
    else:
        yield "No registered version has them in its training record."
    if summary["unchecked_versions"]:
        yield f"Without a training record to check: {', '.join(summary['unchecked_versions'])}"


@app.command()
def forget(
    patient: Annotated[str, Argument(help="ID, SOURCE/ID, or an image's file name.")],
    dry_run: DryRun = False,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Withdraw a patient from the workspace and from later runs. Their photographs stay."""
    print_result(
        clinic.forget(patient, dry_run=dry_run, workspace=workspace), json, format_withdrawal
    )
