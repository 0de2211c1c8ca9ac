"""What the API's functions share. Imports are late, so that a mistyped path is reported at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from drpipe.errors import InputError, build_missing_path_error

if TYPE_CHECKING:
    from drpipe.datasets.options import DataOptions
    from drpipe.workspace import Location

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[PathLike]
Function = TypeVar("Function", bound=Callable[..., Any])


def normalize_paths(data: Data) -> list[str]:
    """Raises InputError for a local path that does not exist."""
    is_single = isinstance(data, str | os.PathLike) or not isinstance(data, Iterable)
    items: list[Any] = [data] if is_single else list(data)  # type: ignore[arg-type]
    if invalid := [item for item in items if not isinstance(item, str | os.PathLike)]:
        raise InputError(
            f"Images are given by their path, not as {type(invalid[0]).__name__}. Save them, with "
            "a label table if they are labelled. `drpipe.load(MODEL).predict` does take arrays."
        )
    for path in (paths := [os.fspath(item) for item in items]):
        if "://" not in path and not os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111
            raise build_missing_path_error(path)
    return paths


def parse_data_options(options: Mapping[str, Any]) -> DataOptions:
    from drpipe.datasets.options import DataOptions
    from drpipe.spec import parse_options

    return parse_options(DataOptions, options)


def prestart_server(function: Function) -> Function:
    """The Prefect server takes longer to start than `function` takes to check its input, so both
    run at once. A workspace that has no server yet is not created for input that may be invalid."""

    @wraps(function)
    def call_with_server(data: Data, **options: Any) -> Any:
        paths = normalize_paths(data)
        from drpipe.engines.settings import locate_state_directory
        from drpipe.engines.supervisor import join_server
        from drpipe.workspace import resolve_workspace

        workspace = resolve_workspace(options.get("workspace"))
        has_server = locate_state_directory(workspace).exists()
        with join_server(workspace) if has_server else nullcontext():
            return function(paths, **options)

    return cast(Function, call_with_server)


def run_flow(flow: str, workspace: Location | None, **parameters: Any) -> dict[str, Any]:
    from drpipe.engines import supervisor
    from drpipe.workspace import resolve_workspace

    entry_point = f"drpipe.flows.{flow}:{flow}"
    return supervisor.run_flow(entry_point, resolve_workspace(workspace), **parameters)
