"""`drpipe recipes`"""

import os
from typing import Annotated

from typer import Argument, Typer

from drpipe.cli import options as o
from drpipe.cli.output import format_columns, print_result

app = Typer(help="List and show recipes, and fetch their weights.", no_args_is_help=True)
Name = Annotated[str, Argument(metavar="NAME|FILE")]


@app.command("list")
def list_recipes(workspace: o.Workspace = None, json: o.Json = False) -> None:
    """The built-in recipes."""
    from drpipe.recipes.loading import list_builtin_names, load_recipe

    rows = [
        {"name": name, "description": load_recipe(name).description}
        for name in list_builtin_names()
    ]
    print_result(
        {"recipes": rows}, json, lambda _: format_columns([list(row.values()) for row in rows])
    )


@app.command("show")
def show_recipe(
    name: Name, overrides: o.Overrides = None, workspace: o.Workspace = None, json: o.Json = False
) -> None:
    """A recipe with every key, as YAML that can be saved and edited."""
    import yaml

    from drpipe.recipes.loading import load_recipe

    document = load_recipe(name, overrides or ()).model_dump(mode="json")
    print_result(
        document,
        json,
        lambda _: [yaml.safe_dump(document, sort_keys=False, default_flow_style=None).rstrip()],
    )


@app.command()
def fetch(
    name: Name, overrides: o.Overrides = None, workspace: o.Workspace = None, json: o.Json = False
) -> None:
    """Download a recipe's weights, for use offline. A named workspace gets a copy."""
    from drpipe.networks import weights
    from drpipe.networks.embedding import BackboneSpec
    from drpipe.permissions import apply_umask
    from drpipe.recipes.loading import list_variants, load_recipe
    from drpipe.workspace import create_workspace, resolve_workspace

    variants = list_variants(load_recipe(name, overrides or ()))
    specs = [spec for recipe in variants for spec in recipe.features.values()]
    backbones = [
        spec.backbone for spec in specs if isinstance(spec, BackboneSpec) and not spec.weights
    ]
    paths = {backbone: str(weights.download_weights(backbone)) for backbone in backbones}
    if workspace or os.environ.get("DRPIPE_WORKSPACE"):
        create_workspace(root := resolve_workspace(workspace))
        with apply_umask(root):
            for backbone in paths:
                weights.share_pretrained(backbone, None, root)
    print_result(
        {"weights": paths},
        json,
        lambda _: format_columns(list(paths.items()) or [["Nothing to fetch."]]),
    )
