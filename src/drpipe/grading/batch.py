"""Grades a batch of photographs into a table file, and optionally a work list."""

from collections.abc import Iterable
from typing import Any

from upath import UPath

from drpipe.datasets.export import encode_table
from drpipe.datasets.options import DataOptions
from drpipe.errors import InputError
from drpipe.grading.predictor import BasePredictor, PathLike, list_inputs
from drpipe.grading.work_list import ACTIONS
from drpipe.outputs import check_outputs, resolve_output_path, write_output
from drpipe.spec import parse_options

STATUSES = ("graded", "ungradable", "unreadable")
TABLE_SUFFIXES, PAGE_SUFFIXES = (".csv", ".parquet"), (".html", ".htm")


def _check_paths(out: str, patients: str | None, force: bool) -> tuple[UPath, UPath | None]:
    if (path := resolve_output_path(out)).suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"--out must name a .csv or .parquet file, not {out}.")
    check_outputs(path, force=force, content_name="predictions")
    if patients is None:
        return path, None
    work_list_path = resolve_output_path(patients)
    if work_list_path.suffix.lower() not in (*TABLE_SUFFIXES, *PAGE_SUFFIXES):
        raise InputError(f"--patients must name a .csv, .parquet or .html file, not {patients}.")
    if str(work_list_path.resolve()).casefold() == str(path.resolve()).casefold():
        raise InputError(f"--out and --patients both name {out}. Give each its own file.")
    check_outputs(work_list_path, force=force, content_name="work list")
    return path, work_list_path


def predict_to_file(
    predictor: BasePredictor,
    images: PathLike | Iterable[PathLike],
    out: str,
    explain: bool,
    *,
    patients: str | None = None,
    force: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`patients` is the path of the work list."""
    path, work_list_path = _check_paths(out, patients, force)
    heat_map_directory = str(path.with_name(f"{path.stem}-heat-maps")) if explain else None
    listing, read = list_inputs(images, None, None, parse_options(DataOptions, options))
    table = predictor.predict_listing(listing, read, heat_map_directory, force)
    write_output(path, encode_table(table, path), force=force)
    summary = {
        "model": predictor.title,
        "images": len(table),
        **{status: int((table["status"] == status).sum()) for status in STATUSES},
        "referable": int(table["referable"].sum()),
        "warnings": table.attrs["warnings"],
        "out": out,
        "heat_maps": heat_map_directory,
    }
    if work_list_path is None:
        return summary
    work_list = predictor.build_work_list(table)
    if work_list_path.suffix.lower() in PAGE_SUFFIXES:
        from drpipe.grading.work_list_page import render_work_list

        content = render_work_list(predictor, table, listing["location"], read)
    else:
        content = encode_table(work_list, work_list_path)
    write_output(work_list_path, content, force=force)
    counts = {action: int((work_list["action"] == action).sum()) for action in ACTIONS}
    return summary | {"work_list": patients, "actions": counts}
