"""Integrity checks of versions, their catalogs and aliases."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from upath import UPath

from drpipe.bundle import LINEAGE, DamagedModelError
from drpipe.datasets.catalog import Catalog
from drpipe.errors import DrpipeError
from drpipe.registry.archive import open_model
from drpipe.registry.versions import ModelRegistry


def verify_versions(
    workspace: UPath, registry: ModelRegistry, numbers: Iterable[int]
) -> Iterator[dict[str, Any]]:
    @cache  # many versions share one catalog
    def find_catalog_problem(relative_path: str) -> str | None:
        try:
            Catalog.load(workspace / relative_path)
        except DrpipeError as error:
            return str(error)
        return None

    for number, version in registry.read_versions(numbers).items():
        problem: str | None
        try:
            if isinstance(version, DamagedModelError):
                raise version
            catalog = json.loads(version.read_files()[LINEAGE]).get("catalog")  # none if imported
            catalog_problem = catalog and find_catalog_problem(catalog)
            problem = catalog_problem and f"The catalog of {version}: {catalog_problem}"
        except DamagedModelError as error:
            problem = str(error)
        yield {"model": registry.name, "version": number, "problem": problem}


def verify_archive(workspace: UPath, path: str) -> dict[str, Any]:
    try:
        manifest, _ = open_model(workspace, path)
    except DamagedModelError as error:
        return {"model": None, "version": None, "problem": str(error)}
    return {"model": manifest["name"], "version": manifest["version"], "problem": None}


def verify_aliases(registry: ModelRegistry) -> Iterator[dict[str, Any]]:
    for name in registry.list_aliases():
        problem = None
        try:
            if moves := registry.list_moves(name):
                registry.get_version(moves[-1]["version"])
        except DamagedModelError as error:
            problem = str(error)
        yield {"model": registry.name, "alias": name, "problem": problem}
