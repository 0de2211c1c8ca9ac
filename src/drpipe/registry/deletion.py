"""Deletes a version, with its reports."""

import re
from typing import Any

from upath import UPath

from drpipe.cache import leases
from drpipe.errors import InputError
from drpipe.permissions import apply_umask
from drpipe.registry.versions import NAME_PATTERN, ModelRegistry
from drpipe.storage import list_children, remove_directory


def _list_directories(workspace: UPath, registry: ModelRegistry, number: int) -> list[UPath]:
    """By name, so that a version with a damaged manifest can be deleted too."""
    patterns = {
        registry.directory: rf"{number}-[0-9a-f-]+",
        workspace / "reports": rf"{re.escape(registry.name)}-{number}(-on-\d+T\d+-[0-9a-f]+)?",
    }
    return [
        path
        for parent, pattern in patterns.items()
        for path in list_children(parent)
        if re.fullmatch(pattern, path.name)
    ]


def _check_deletable(registry: ModelRegistry, number: int) -> None:
    if not 1 <= number <= registry.get_last_number():
        raise InputError(f"There is no version {registry.name}:{number}. See `drpipe models list`.")
    if aliases := [name for name, target in registry.get_aliases().items() if target == number]:
        raise InputError(
            f"{registry.name}:{number} has the alias {aliases[0]}. Move it first, with "
            f"`drpipe models promote {registry.name}:VERSION --alias {aliases[0]}`."
        )


def delete_version(workspace: UPath, reference: str, dry_run: bool = False) -> dict[str, Any]:
    """Idempotent: a repeated call removes what an interrupted one left."""
    if not (match := re.fullmatch(rf"({NAME_PATTERN}):([0-9]{{1,9}})", reference)):
        raise InputError(f"Name the version to delete as MODEL:VERSION, not {reference!r}.")
    registry, number = ModelRegistry(workspace, match[1]), int(match[2])
    _check_deletable(registry, number)
    directories = _list_directories(workspace, registry, number)
    if not dry_run:
        with apply_umask(workspace), leases.hold_prune_lease(workspace):
            _check_deletable(registry, number)  # a run may have promoted it before the lease
            registry.mark_deleted(number)
            for directory in directories:
                remove_directory(directory)
    removed = [*map(str, directories)]
    return {"model": registry.name, "version": number, "dry_run": dry_run, "removed": removed}
