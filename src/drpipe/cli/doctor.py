"""`drpipe doctor`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Typer

from drpipe.cli import options as o
from drpipe.cli.output import format_columns, print_result

app = Typer()


@app.command()
def doctor(
    data: Annotated[
        list[str] | None, Argument(help="Photographs that every worker must see.")
    ] = None,
    recipe: o.Recipe = "default",
    workspace: o.Workspace = None,
    json: o.Json = False,
) -> None:
    """Check devices, disk, weights, and each configured service and worker."""
    from drpipe.maintenance.doctor import run_checks
    from drpipe.recipes.loading import load_recipe
    from drpipe.workspace import resolve_workspace

    checks = run_checks(resolve_workspace(workspace), load_recipe(recipe), data or ())
    ok = all(check.status != "failed" for check in checks)
    rows = [[check.status, check.name, check.detail] for check in checks]
    print_result(
        {"ok": ok, "checks": list(map(asdict, checks))}, json, lambda _: format_columns(rows)
    )
    raise Exit(0 if ok else 1)
