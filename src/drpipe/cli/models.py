"""`drpipe models`"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from drpipe import models
from drpipe.cli import options as o
from drpipe.cli import summaries
from drpipe.cli.output import format_columns, format_value, print_note, print_result, show_progress
from drpipe.errors import DrpipeError
from drpipe.models import Result

app = Typer(help="Manage the registry of trained models.", no_args_is_help=True)
Reference = Annotated[str, Argument(metavar="MODEL[@ALIAS|:VERSION]")]
VersionReference = Annotated[str, Argument(metavar="MODEL:VERSION")]
Alias = Annotated[str, Option(help="The alias to move.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only report what would be removed.")]
MAX_LISTED_ITEMS = 20


def _print_with_warnings(
    result: Result, as_json: bool, format_lines: Callable[[Result], Iterable[str]]
) -> None:
    print_result(result, as_json, format_lines)
    for warning in result.get("warnings", ()):
        print_note(f"Warning: {warning}")


def format_items(items: list[str]) -> Iterator[str]:
    yield from (f"  {item}" for item in items[:MAX_LISTED_ITEMS])
    if len(items) > MAX_LISTED_ITEMS:
        yield f"  and {len(items) - MAX_LISTED_ITEMS:,} more, which --json lists"


def format_metric_pairs(columns: dict[str, Result]) -> Iterator[str]:
    """A table with a column of metrics and their 95% intervals for each title in `columns`."""
    rows = [
        (f"  {title}", *(summaries.format_estimate(metrics, key) for metrics in columns.values()))
        for key, title in (summaries.METRIC_TITLES | {"ece": "Calibration error"}).items()
    ]
    return format_columns([("", *columns), *rows])


@app.command("list")
def list_versions(
    model: Annotated[str | None, Argument()] = None,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Every version, with its score and aliases."""
    rows = (result := models.list_versions(model, workspace=workspace))["models"]
    table = [[*list(row.values())[:-1], ", ".join(row["aliases"])] for row in rows]
    _print_with_warnings(
        result,
        json,
        lambda _: format_columns([list(rows[0]), *table] if rows else [["No models."]]),
    )


def _format_details(details: Result) -> Iterator[str]:
    lineage, aliases = details["lineage"], (f"@{alias}" for alias in details["aliases"])
    yield " ".join([f"{details['model']}:{details['version']}", *aliases])
    yield f"Recipe {details['recipe']}, task {details['task']}, created {details['created']}"
    yield f"Trained on {lineage['training_images']:,} images"
    if source := lineage.get("calibrated_from"):
        yield f"Calibrated from {source} on {lineage['data']['images']['used']:,} images"
    yield from summaries.format_metrics(details["metrics"], details["basis"])
    if details["decision"]:
        yield f"When registered: {details['decision']['reason']}."
    for move in details["champions"]:
        yield f"Champion from {move['time']}: version {move['version']}, {move['reason']}"
    if details["report"]:
        yield f"Report: {details['report']}"


@app.command("show")
def show_version(
    model: Annotated[str, Argument(metavar="MODEL[@ALIAS|:VERSION]|FILE.drpipe")],
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """The metrics, lineage and promotions of a version or an exported file."""
    _print_with_warnings(models.show_version(model, workspace=workspace), json, _format_details)


def _format_alias_move(result: Result) -> list[str]:
    return ["{model}@{alias} is now version {version}.".format_map(result)]


@app.command()
def promote(
    model: VersionReference,
    alias: Alias = "champion",
    reason: Annotated[str | None, Option(help="Recorded in the alias's history.")] = None,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Make a version the champion."""
    result = models.promote_version(model, alias=alias, reason=reason, workspace=workspace)
    _print_with_warnings(result, json, _format_alias_move)


@app.command()
def rollback(
    model: str, alias: Alias = "champion", workspace: o.Workspace = None, json: o.Json = False
) -> None:
    """Go back to the champion before this one."""
    result = models.roll_back_alias(model, alias=alias, workspace=workspace)
    _print_with_warnings(result, json, _format_alias_move)


@app.command()
def verify(
    model: Annotated[
        str | None, Argument(help="A model or an exported file. Default: every model.")
    ] = None,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Check files, catalogs and aliases against their checksums. Exits 1 if any is damaged."""
    result = models.verify_versions(model, workspace=workspace)
    lines = [
        row["problem"] or template.format_map(row)
        for key, template in (
            ("versions", "{model}:{version} is intact."),
            ("aliases", "{model}@{alias} is intact."),
        )
        for row in result[key]
    ]
    _print_with_warnings(result, json, lambda _: lines or ["No models."])
    if not result["intact"]:
        raise Exit(DrpipeError.exit_code)


@app.command()
def export(
    model: Reference,
    out: Annotated[
        Path | None, Option(metavar="FILE.drpipe", help="Give it to --model on any machine.")
    ] = None,
    mlflow: Annotated[
        str | None, Option(metavar="URI", help="An MLflow server's URL, or sqlite:///FILE.db.")
    ] = None,
    skip_aliases: Annotated[
        list[str] | None, Option("--skip-alias", metavar="ALIAS", help="Do not set it in MLflow.")
    ] = None,
    force: o.Force = False,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Write a version as one portable file, or to an MLflow registry."""
    with redirect_stdout(sys.stderr):  # MLflow prints links
        result = models.export_version(
            model,
            out=out,
            mlflow=mlflow,
            skip_aliases=skip_aliases or (),
            force=force,
            workspace=workspace,
        )
    templates = {
        "out": "Wrote {model}:{version} to {out}",
        "mlflow": "{model}:{version} is {mlflow} in MLflow.",
    }
    lines = [template.format_map(result) for key, template in templates.items() if key in result]
    _print_with_warnings(result, json, lambda _: lines)


@app.command("import")
def import_version(
    file: Annotated[str, Argument(metavar="FILE.drpipe")],
    name: Annotated[str | None, Option(metavar="MODEL", help="Default: its exported name.")] = None,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Register an exported file as a version."""
    result = models.import_version(file, name=name, workspace=workspace)
    status = "the champion" if result["champion"] else "not the champion"
    line = f"Registered {file} as {result['model']}:{result['version']}, {status}."
    print_result(result, json, lambda _: [line])


@app.command("delete")
def delete_version(
    model: VersionReference,
    dry_run: DryRun = False,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Delete a version that has no alias, and its reports."""
    result = models.delete_version(model, dry_run=dry_run, workspace=workspace)
    title = f"{'Would delete' if dry_run else 'Deleted'} {model}:"
    print_result(result, json, lambda _: [title, *format_items(result["removed"])])


def _format_diff(result: Result) -> Iterator[str]:
    yield f"From {result['from']} to {result['to']}"
    if result["data"]:
        yield f"Images: {summaries.format_change_counts(result['data'])}"
    for section in ("recipe", "environment"):
        yield f"{section.title()}:{'' if result[section] else ' the same'}"
        for change in result[section]:
            yield f"  {change['key']}: {dumps(change['from'])} -> {dumps(change['to'])}"
    if metrics := result["metrics"]:
        yield f"Results on the {metrics['images']:,} test images that both graded:"
        yield from format_metric_pairs({result[key]: metrics[key] for key in ("from", "to")})
        test = metrics["qwk_difference"]
        yield (
            f"QWK differs by {format_value(test['difference'])} (p = {format_value(test['p'])}). "
            f"{metrics['changed_grades']:,} grades and {metrics['changed_referrals']:,} referrals "
            "differ."
        )


@app.command("diff")
def diff_versions(
    first: Reference, second: Reference, workspace: o.Workspace = None, json: o.Json = False
) -> None:
    """What changed between two versions, in data, recipe and results on the same test images."""
    _print_with_warnings(
        models.diff_versions(first, second, workspace=workspace), json, _format_diff
    )


def _format_reproduction(result: Result) -> Iterator[str]:
    title = f"{result['model']}:{result['version']}"
    if result["problems"]:
        yield f"Cannot rebuild {title}, as inputs are missing or changed:"
        yield from format_items(result["problems"])
        yield "Restore them. If the photographs were moved, run `drpipe ingest` on them first."
        return
    yield (
        f"Rebuilt {title}: the scores {'agree' if result['reproduced'] else 'do not agree'} on "
        f"{result['images']:,} images. The largest difference is "
        f"{result['max_score_difference']:.2g}; {result['changed_grades']:,} grades and "
        f"{result['changed_referrals']:,} referrals differ."
    )
    yield "QWK: " + ", ".join(f"{name} {format_value(qwk)}" for name, qwk in result["qwk"].items())
    if result["changes"]:
        yield "Possible causes of a difference:"
        yield from format_items(result["changes"])


@app.command("reproduce")
def reproduce_version(
    model: Reference,
    use_cache: Annotated[
        bool, Option("--use-cache", help="Reuse cached crops, features, networks and trials.")
    ] = False,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Rebuild a version from its lineage. Exits 1 unless the scores agree."""
    with show_progress():
        result = models.reproduce_version(model, use_cache=use_cache, workspace=workspace)
    print_result(result, json, _format_reproduction)
    if not result["reproduced"]:
        raise Exit(DrpipeError.exit_code)
