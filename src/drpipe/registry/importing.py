"""Registers an exported file as a version."""

import json
import re
from dataclasses import asdict
from typing import Any

from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.errors import InputError
from drpipe.grading.model import Model
from drpipe.permissions import apply_umask
from drpipe.registry.archive import SUFFIX, open_model
from drpipe.registry.checks import check_task
from drpipe.registry.promotion import Decision
from drpipe.registry.sanitization import sanitize_manifest
from drpipe.registry.versions import NAME_PATTERN, ModelRegistry
from drpipe.spec import compute_digest
from drpipe.workspace import create_workspace

IDENTITY_KEYS = ("name", "version", "created")


def import_archive(workspace: UPath, path: str, name: str | None = None) -> dict[str, Any]:
    """Importing one file twice adds one version. It is promoted if the model has no champion."""
    if not path.endswith(SUFFIX):
        raise InputError(f"An exported model's file name ends in {SUFFIX}, unlike {path!r}.")
    manifest, files = open_model(workspace, path)
    if invalid := [file for file in files if not re.fullmatch(NAME_PATTERN, file)]:
        raise InputError(f"{path} has a member with the invalid name {invalid[0]!r}.")
    Model.from_files(files)  # raises if a plugin is missing
    registry = ModelRegistry(workspace, name or manifest["name"])
    check_task(registry, manifest["task"])
    original = f"{manifest['name']}:{manifest['version']}"
    lineage = json.loads(files[LINEAGE]) | {"imported_from": original}
    lineage.pop("catalog", None)  # a format 1 export names one in the exporter's workspace
    decision = Decision(registry.get_target() is None, f"imported from {original}")
    key = compute_digest(manifest)
    facts = {k: v for k, v in sanitize_manifest(manifest).items() if k not in IDENTITY_KEYS}
    facts |= {"inputs": key, "warnings": [], "decision": asdict(decision)}
    files |= {LINEAGE: json.dumps(lineage, indent=1).encode()}
    create_workspace(workspace)
    with apply_umask(workspace):
        version = registry.register(lambda _: files, facts, key)
        if decision.promote:
            registry.replace_champion(None, version.number, decision.reason)
    return {
        "model": version.name,
        "version": version.number,
        "imported_from": original,
        "champion": registry.get_target() == version.number,
    }
