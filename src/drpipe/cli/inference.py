"""`drpipe predict` and `drpipe serve`"""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option, Typer

from drpipe import inference
from drpipe.cli import options as o
from drpipe.cli import summaries
from drpipe.cli.output import print_result, show_progress

app = Typer()
Models = Annotated[
    list[str],
    Option(
        metavar="MODEL[@ALIAS|:VERSION]",
        help="A bare name means its champion. Repeat the option for several models.",
    ),
]
Limit = int | None


def _format_predict(summary: dict[str, Any]) -> Iterator[str]:
    yield from summaries.format_predict(summary)
    if actions := summary.get("actions"):
        counts = ", ".join(f"{count:,} {action}" for action, count in actions.items())
        yield f"{sum(actions.values()):,} patients: {counts}"
        yield f"Wrote {summary['work_list']}"


@app.command()
@o.with_data_options("labels", "image_column", "patient_column", "eye_column")
def predict(
    images: Annotated[list[str], Argument(help="Photographs, directories or zip files.")],
    model: Models,
    out: Annotated[str, Option(metavar="FILE.csv|.parquet", help="One row for every image.")],
    patients: Annotated[
        str | None,
        Option(metavar="FILE.csv|.parquet|.html", help="A work list, most urgent patient first."),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Write heat maps beside --out.")] = False,
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Grade photographs with one or more registered models."""
    with show_progress():
        summary = inference.predict(
            images, model=model, out=out, patients=patients, explain=explain, force=force, **options
        )
    print_result(summary, json, _format_predict)


def _format_address(address: dict[str, Any]) -> Iterator[str]:
    yield f"Serving {address['model']}. Stop with Ctrl-C."
    yield f"Page:     {address['page']}"
    yield f"API docs: {address['url']}/docs"
    yield f"Token:    {address['token'] or 'the value of DRPIPE_SERVE_TOKEN'}"


@app.command()
def serve(
    model: Models,
    host: Annotated[str, Option(help="The address to listen on.")] = inference.DEFAULT_HOST,
    port: Annotated[int, Option(help="0 selects a free port.")] = inference.DEFAULT_PORT,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="A PEM certificate.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="Its private key.")] = None,
    max_files: Annotated[Limit, Option(help="Files in one request (64).")] = None,
    max_file_mb: Annotated[Limit, Option(help="Size of one file, in MiB (50).")] = None,
    max_request_mb: Annotated[Limit, Option(help="Size of one request, in MiB (128).")] = None,
    max_queue: Annotated[Limit, Option(help="Requests in progress or waiting (32).")] = None,
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Grade photographs over HTTP, and on a page. The token is DRPIPE_SERVE_TOKEN, or random."""

    def print_address(address: dict[str, Any]) -> None:
        print_result(address, json, _format_address)
        sys.stdout.flush()
        gc.set_threshold(700, 10, 10)  # CPython's defaults: a reference cycle can hold an upload

    # Not the root logger: pydicom's records can quote a patient's tags.
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("drpipe").addHandler(handler)
    logging.getLogger("drpipe").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt):
        inference.serve(
            model,
            host=host,
            port=port,
            tls_cert=tls_cert,
            tls_key=tls_key,
            on_ready=print_address,
            workspace=workspace,
            max_files=max_files,
            max_file_mb=max_file_mb,
            max_request_mb=max_request_mb,
            max_queue=max_queue,
        )
