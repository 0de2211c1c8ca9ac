"""The Python API of `drpipe models`. Each function returns what its command prints with `--json`.
Imports are late, as in `drpipe.api`."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drpipe.errors import DrpipeError, InputError
from drpipe.launch import PathLike, run_flow

if TYPE_CHECKING:
    from upath import UPath

    from drpipe.registry.versions import ModelRegistry, Version
    from drpipe.workspace import Location

Result = dict[str, Any]
DEFAULT_REASON = "promoted by hand"


def _resolve_root(workspace: Location | None) -> UPath:
    from drpipe.workspace import resolve_workspace

    return resolve_workspace(workspace)


def _resolve_reference(root: UPath, reference: str) -> tuple[ModelRegistry, Version]:
    from drpipe.registry.versions import ModelRegistry, resolve_version

    version = resolve_version(root, reference)
    return ModelRegistry(root, version.name), version


def _select_versions(
    root: UPath, reference: str | None
) -> Iterator[tuple[ModelRegistry, list[int]]]:
    """The version numbers of every model, of one model, or the one that `reference` names."""
    from drpipe.registry.versions import list_model_names, open_registry

    if reference and "@" in reference:
        registry, version = _resolve_reference(root, reference)
        yield registry, [version.number]
    elif reference and (match := reference.partition(":"))[2].isdecimal():
        yield open_registry(root, match[0]), [int(match[2])]
    else:
        for name in [reference] if reference else list_model_names(root):
            registry = open_registry(root, name)
            yield registry, registry.list_numbers()


def list_versions(model: str | None = None, *, workspace: Location | None = None) -> Result:
    """Every version, with its score and aliases."""
    rows: list[Result] = []
    warnings: list[str] = []
    for registry, numbers in _select_versions(_resolve_root(workspace), model):
        aliases = registry.group_aliases(warnings)
        for number, version in registry.read_versions(numbers).items():
            manifest: Result = {"recipe": "(damaged)"}
            if isinstance(version, DrpipeError):
                warnings.append(str(version))
            else:
                manifest = version.manifest
            rows.append(
                {"model": registry.name, "version": number}
                | {key: manifest.get(key) for key in ("created", "recipe", "task")}
                | {key: manifest.get("metrics", {}).get(key) for key in ("qwk", "coverage")}
                | {"aliases": aliases[number]}
            )
    return {"models": rows, "warnings": warnings}


def show_version(model: PathLike, *, workspace: Location | None = None) -> Result:
    """The metrics, lineage and promotions of a registered version or an exported file."""
    from drpipe.bundle import LINEAGE, METRICS, REPORT
    from drpipe.registry.archive import SUFFIX, open_model

    root, reference = _resolve_root(workspace), os.fspath(model)
    details: Result = {
        "aliases": [],
        "champions": [],
        "folder": None,
        "report": None,
        "warnings": [],
    }
    if reference.endswith(SUFFIX):
        manifest, files = open_model(root, reference)
    else:
        from drpipe.registry.withdrawn import list_withdrawal_warnings

        registry, version = _resolve_reference(root, reference)
        manifest, files = version.manifest, version.read_files()
        warnings = list_withdrawal_warnings(root, registry, version)
        details = {
            "aliases": registry.group_aliases(warnings)[version.number],
            "champions": registry.list_moves(),
            "folder": str(version.directory),
            "report": str(version.directory / REPORT) if REPORT in files else None,
            "warnings": warnings,
        }
    keys = ("version", "created", "task", "recipe", "basis", "decision")
    return {
        "model": manifest["name"],
        **{key: manifest.get(key) for key in keys},
        "metrics": json.loads(files[METRICS]),
        "lineage": json.loads(files[LINEAGE]),
        **details,
    }


def _describe_alias(root: UPath, registry: ModelRegistry, alias: str, number: int) -> Result:
    from drpipe.registry.withdrawn import list_withdrawal_warnings

    warnings = list_withdrawal_warnings(root, registry, registry.get_version(number))
    return {"model": registry.name, "alias": alias, "version": number, "warnings": warnings}


def promote_version(
    model: str,
    *,
    alias: str = "champion",
    reason: str | None = None,
    workspace: Location | None = None,
) -> Result:
    """Move `alias` to a version, and record `reason` in the alias's history."""
    from drpipe.permissions import apply_umask

    registry, version = _resolve_reference(root := _resolve_root(workspace), model)
    with apply_umask(root):
        registry.promote(version.number, (reason or "").strip() or DEFAULT_REASON, alias)
    return _describe_alias(root, registry, alias, version.number)


def roll_back_alias(
    model: str, *, alias: str = "champion", workspace: Location | None = None
) -> Result:
    """Move `alias` back to its previous version that has not been deleted."""
    from drpipe.permissions import apply_umask
    from drpipe.registry.versions import open_registry

    registry = open_registry(root := _resolve_root(workspace), model)
    with apply_umask(root):
        return _describe_alias(root, registry, alias, registry.rollback(alias))


def verify_versions(model: PathLike | None = None, *, workspace: Location | None = None) -> Result:
    """Check files, catalogs and aliases, or an exported file, against their checksums."""
    from drpipe.registry import verification
    from drpipe.registry.archive import SUFFIX

    root, reference = _resolve_root(workspace), os.fspath(model or "")
    versions: list[Result] = []
    aliases: list[Result] = []
    warnings = []
    if reference.endswith(SUFFIX):
        versions.append(verification.verify_archive(root, reference))
    else:
        for registry, numbers in _select_versions(root, reference):
            versions += verification.verify_versions(root, registry, numbers)
            if ":" not in reference:
                aliases += verification.verify_aliases(registry)
            try:
                registry.write_missing_receipts()
            except OSError as error:  # a read-only workspace can still be verified
                cause = error.strerror or error
                warnings.append(f"cannot add checksums to {registry.directory}: {cause}.")
    intact = not any(row["problem"] for row in versions + aliases)
    return {"intact": intact, "versions": versions, "aliases": aliases, "warnings": warnings}


def export_version(
    model: str,
    *,
    out: PathLike | None = None,
    mlflow: str | None = None,
    skip_aliases: Collection[str] = (),
    force: bool = False,
    workspace: Location | None = None,
) -> Result:
    """Write a version to the file `out`, or to the MLflow registry at the URI `mlflow` with its
    aliases except `skip_aliases`."""
    if not (out or mlflow):
        raise InputError("Say where to: --out FILE.drpipe, or --mlflow URI.")
    from drpipe.registry import archive
    from drpipe.registry.withdrawn import list_withdrawal_warnings

    registry, version = _resolve_reference(root := _resolve_root(workspace), model)
    warnings = list_withdrawal_warnings(root, registry, version)
    result: Result = {"model": version.name, "version": version.number, "warnings": warnings}
    if out:
        archive.export_archive(version, Path(out), force=force)
        result["out"] = os.fspath(out)
    if mlflow:
        from drpipe.registry.mlflow_model import export_to_mlflow

        aliases = registry.group_aliases(warnings)[version.number]
        number = export_to_mlflow(version, [a for a in aliases if a not in skip_aliases], mlflow)
        result["mlflow"] = f"models:/{version.name}/{number}"
    return result


def import_version(
    file: PathLike, *, name: str | None = None, workspace: Location | None = None
) -> Result:
    """Register an exported file under `name`, or under the name that it was exported from."""
    from drpipe.registry.importing import import_archive

    return import_archive(_resolve_root(workspace), os.fspath(file), name)


def delete_version(
    model: str, *, dry_run: bool = False, workspace: Location | None = None
) -> Result:
    """Delete MODEL:VERSION, which must have no alias, and its reports."""
    from drpipe.registry import deletion

    return deletion.delete_version(_resolve_root(workspace), model, dry_run)


def diff_versions(first: str, second: str, *, workspace: Location | None = None) -> Result:
    """What changed from `first` to `second` in data, recipe, environment and test results."""
    from drpipe.maintenance import version_diff
    from drpipe.registry.versions import resolve_version

    root = _resolve_root(workspace)
    return version_diff.diff_versions(
        root, resolve_version(root, first), resolve_version(root, second)
    )


def reproduce_version(
    model: str, *, use_cache: bool = False, workspace: Location | None = None
) -> Result:
    """Rebuild a version from its lineage. `reproduced` says whether the scores agree, and
    `problems` lists the inputs that are missing or changed."""
    from drpipe.registry.reproduction import read_reproducible_lineage

    _, version = _resolve_reference(_resolve_root(workspace), model)
    read_reproducible_lineage(version)
    return run_flow("reproduce", workspace, model=str(version), use_cache=use_cache)
