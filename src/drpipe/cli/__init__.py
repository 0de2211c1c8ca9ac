"""The `drpipe` command. Commands import what they need late, so that help is instant."""

import sys
from typing import Annotated

import typer

from drpipe.cli import cache, clinic, doctor, inference, models, operations, pipeline, recipes
from drpipe.cli.output import print_error
from drpipe.errors import DrpipeError, format_error
from drpipe.garbage import raise_gc_thresholds

app = typer.Typer(
    help="Grade diabetic retinopathy from retinal photographs. "
    "Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"drpipe {version('drpipe')}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.add_typer(pipeline.app)
app.add_typer(inference.app)
app.add_typer(clinic.app)
app.add_typer(doctor.app)
app.add_typer(recipes.app, name="recipes")
app.add_typer(models.app, name="models")
app.add_typer(operations.app)
app.add_typer(cache.app, name="cache")


def main() -> None:
    raise_gc_thresholds()
    try:
        app(prog_name="drpipe")
    except (DrpipeError, OSError) as error:
        print_error(format_error(error), as_json="--json" in sys.argv)
        sys.exit(getattr(error, "exit_code", 1))
