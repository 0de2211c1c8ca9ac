"""The Python API for a clinic's own data: calibrate, review and forget. Imports are late, as in
`drpipe.api`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drpipe.errors import InputError
from drpipe.launch import (
    Data,
    PathLike,
    normalize_paths,
    parse_data_options,
    prestart_server,
    run_flow,
)

if TYPE_CHECKING:
    from drpipe.workspace import Location


def _check_inputs(
    data: Data, model: PathLike, workspace: Location | None, options: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    """The flow's common parameters, and the model's task."""
    from drpipe.datasets.discovery import discover_images
    from drpipe.grading.model import read_target
    from drpipe.registry.archive import SUFFIX, open_model
    from drpipe.workspace import resolve_workspace

    paths, data_options = normalize_paths(data), parse_data_options(options)
    manifest, files = open_model(resolve_workspace(workspace), reference := os.fspath(model))
    discover_images(paths, data_options.bind_target(read_target(files)))
    if reference.endswith(SUFFIX):
        reference = str(Path(reference).expanduser().resolve())
    else:  # an alias may move during the run
        reference = f"{manifest['name']}:{manifest['version']}"
    return {"data": paths, "model": reference, "options": data_options}, manifest["task"]


@prestart_server
def calibrate(
    data: Data,
    *,
    model: PathLike,
    name: str,
    sensitivity: float | None = None,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Refit the probabilities, cut points and referral threshold of `model` on labelled images,
    and register the result under `name`. `sensitivity` defaults to the model's own target."""
    from drpipe.registry.checks import check_task
    from drpipe.registry.versions import ModelRegistry
    from drpipe.workspace import resolve_workspace

    if sensitivity is not None and not 0 < sensitivity < 1:
        raise InputError(f"--sensitivity is {sensitivity}. It must lie between 0 and 1, as 0.9.")
    registry = ModelRegistry(resolve_workspace(workspace), name)
    parameters, task = _check_inputs(data, model, workspace, options)
    check_task(registry, task)
    return run_flow("calibrate", workspace, name=name, sensitivity=sensitivity, **parameters)


@prestart_server
def review(
    data: Data,
    *,
    model: PathLike,
    out: PathLike,
    force: bool = False,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write to `out` a label table with the most doubtful labels first. Once its `label` column
    is corrected, `train` takes it as `labels`."""
    from drpipe.outputs import check_outputs, resolve_output_path

    if (path := resolve_output_path(out)).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out must name a .csv or .parquet file, not {out}.")
    check_outputs(path, force=force, content_name="review")
    parameters, _ = _check_inputs(data, model, workspace, options)
    return run_flow("review", workspace, out=os.fspath(out), force=force, **parameters)


def forget(
    patient: str, *, dry_run: bool = False, workspace: Location | None = None
) -> dict[str, Any]:
    """Withdraw `patient` (ID, SOURCE/ID or an image's file name): erase their derived data, keep
    them out of later runs, and list the versions that learned from them."""
    from drpipe.maintenance.erasure import forget_patient
    from drpipe.workspace import resolve_workspace

    return forget_patient(resolve_workspace(workspace), str(patient), dry_run)
