"""The Python functions that use a trained model. They start no engine, and import late."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from drpipe.launch import PathLike, normalize_paths

if TYPE_CHECKING:
    from drpipe.workspace import Location

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


def predict(
    images: PathLike | Iterable[PathLike],
    *,
    model: PathLike | Iterable[PathLike],
    out: PathLike,
    patients: PathLike | None = None,
    explain: bool = False,
    force: bool = False,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write one row for every image to `out`, and the work list to `patients`. `model` is one
    model or a list. Returns what `drpipe predict --json` prints."""
    paths = normalize_paths(images)
    from drpipe.grading.batch import predict_to_file
    from drpipe.registry.loading import load_predictor
    from drpipe.workspace import resolve_workspace

    return predict_to_file(
        load_predictor(resolve_workspace(workspace), model),
        paths,
        os.fspath(out),
        explain,
        patients=None if patients is None else os.fspath(patients),
        force=force,
        **options,
    )


def _print_address(address: dict[str, Any]) -> None:
    print(f"Serving {address['model']} at {address['page']}", flush=True)


def serve(
    model: PathLike | Iterable[PathLike],
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    token: str | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    on_ready: Callable[[dict[str, Any]], None] = _print_address,
    workspace: Location | None = None,
    **limits: int | None,
) -> None:
    """Grade photographs over HTTP until SIGINT or SIGTERM. `token` defaults to DRPIPE_SERVE_TOKEN,
    or else a random one. `limits` are `max_files`, `max_file_mb`, `max_request_mb` and
    `max_queue`. `on_ready` receives what `drpipe serve --json` prints."""
    from drpipe.serving.server import run_server
    from drpipe.serving.uploads import Limits
    from drpipe.spec import parse_options
    from drpipe.workspace import resolve_workspace

    run_server(
        resolve_workspace(workspace),
        model,
        (host, port),
        token or os.environ.get("DRPIPE_SERVE_TOKEN"),
        (tls_cert, tls_key),
        parse_options(Limits, limits),
        on_ready,
    )
