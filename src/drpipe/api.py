"""The Python API, which the command line calls too. Each function checks its input in this
process, then runs its flow in another. Imports are late so that `import drpipe` is instant."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from drpipe.errors import InputError
from drpipe.launch import (
    Data,
    PathLike,
    normalize_paths,
    parse_data_options,
    prestart_server,
    run_flow,
)

if TYPE_CHECKING:
    from datetime import timedelta

    import numpy as np
    import pandas as pd

    from drpipe.grading.predictor import BasePredictor, Predictor
    from drpipe.workspace import Location

RecipeLike = PathLike | Mapping[str, Any]
Overrides = Mapping[str, Any] | Sequence[str]


def _to_json(value: Any) -> str:
    """NumPy values and paths are usual in a notebook."""
    try:
        return json.dumps(
            value, default=lambda v: v.tolist() if hasattr(v, "tolist") else os.fspath(v)
        )
    except TypeError as error:
        raise InputError(f"A recipe holds only text, numbers, lists and dicts: {error}.") from error


def _normalize_recipe(recipe: RecipeLike) -> str | dict[str, Any]:
    if isinstance(recipe, Mapping):
        return dict(json.loads(_to_json(dict(recipe))))
    if not isinstance(recipe, str | os.PathLike):
        raise InputError(f"`recipe` is a name, a path or a dict, not {type(recipe).__name__}.")
    return os.fspath(recipe)


def _format_overrides(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_to_json(value)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


@prestart_server
def ingest(
    data: Data,
    *,
    test_fraction: float | None = None,
    contact_sheet: PathLike | None = None,
    force: bool = False,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Catalog labelled photographs. `options` are `labels`, `scale`, `target` and the other
    data options. `force` lets `contact_sheet` replace any file. Returns what
    `drpipe ingest --json` prints."""
    from drpipe.datasets.discovery import discover_images
    from drpipe.datasets.snapshot import Snapshot
    from drpipe.datasets.splits import check_fraction
    from drpipe.outputs import check_outputs, resolve_output_path
    from drpipe.workspace import resolve_workspace

    paths, data_options = normalize_paths(data), parse_data_options(options)
    check_fraction(test_fraction)
    sheet = os.fspath(contact_sheet) if contact_sheet else None
    if sheet and not sheet.lower().endswith((".jpg", ".jpeg")):
        raise InputError(f"The contact sheet is a JPEG. End its name in .jpg, not {sheet!r}.")
    if sheet:
        check_outputs(resolve_output_path(sheet), force=force)
    if not Snapshot.from_paths(resolve_workspace(workspace), paths, data_options, None).is_known:
        discover_images(paths, data_options)
    return run_flow(
        "ingest",
        workspace,
        data=paths,
        test_fraction=test_fraction,
        options=data_options,
        contact_sheet=sheet,
        force=force,
    )


@prestart_server
def train(
    data: Data,
    *,
    recipe: RecipeLike | None = None,
    from_model: PathLike | None = None,
    name: str = "dr",
    overrides: Overrides = (),
    test_fraction: float | None = None,
    workspace: Location | None = None,
    synthetic: bool = False,
    time_budget: str | float | timedelta | None = None,
    dry_run: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train and register a model. `overrides` change recipe keys, as in `{"search.folds": 3}`.
    `from_model` keeps that model's networks; `recipe` is then the model's own, and otherwise
    `default`. `synthetic` marks the report as saying nothing of real eyes. `time_budget`, as
    "2h" or in seconds, bounds the training. With `dry_run`, only the plan is returned."""
    from drpipe.datasets.snapshot import Snapshot
    from drpipe.datasets.splits import check_fraction
    from drpipe.jobs import preflight
    from drpipe.recipes.loading import get_short_name, list_builtin_names, load_recipe
    from drpipe.registry import checks
    from drpipe.registry.versions import ModelRegistry
    from drpipe.workspace import resolve_workspace

    paths = normalize_paths(data)
    data_options = parse_data_options(options)
    changes = _format_overrides(overrides)
    check_fraction(test_fraction)
    if time_budget is not None:
        from drpipe.planning.budget import parse_duration

        time_budget = parse_duration(time_budget)
    root = resolve_workspace(workspace)
    source = _normalize_recipe("default" if recipe is None else recipe)
    recipe_name = get_short_name(source)
    if from_model is not None:
        from drpipe.registry.reuse import derive_recipe

        source = derive_recipe(
            root, os.fspath(from_model), None if recipe is None else load_recipe(source)
        )
        recipe_name = "refit" if recipe is None else recipe_name
    settings, registry = load_recipe(source, changes), ModelRegistry(root, name)
    if not Snapshot.from_paths(root, paths, data_options, settings.task).is_known:
        checks.check_task(registry, preflight.check_data(paths, data_options, settings.task).scale)
    preflight.check_recipe(settings, root)
    if not checks.has_same_features(registry, settings):
        builtin = load_recipe(source) if source in list_builtin_names() else None
        preflight.check_backbones(settings, root, builtin)
    return run_flow(
        "train",
        workspace,
        data=paths,
        name=name,
        recipe=source,
        recipe_name=recipe_name,
        overrides=changes,
        test_fraction=test_fraction,
        options=data_options,
        synthetic=synthetic,
        time_budget=time_budget,
        dry_run=dry_run,
    )


@prestart_server
def evaluate(
    data: Data, *, model: PathLike, workspace: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Report on a model with labelled images, leaving out those that it trained on."""
    from drpipe.datasets.discovery import discover_images
    from drpipe.grading.model import read_target
    from drpipe.registry.archive import open_model
    from drpipe.workspace import resolve_workspace

    paths, data_options = normalize_paths(data), parse_data_options(options)
    _, files = open_model(resolve_workspace(workspace), os.fspath(model))
    discover_images(paths, data_options.bind_target(read_target(files)))
    return run_flow("evaluate", workspace, data=paths, model=os.fspath(model), options=data_options)


def _run_sweep(
    data: Data,
    recipes: Sequence[RecipeLike],
    workspace: Location | None,
    options: Mapping[str, Any],
    **parameters: Any,
) -> dict[str, Any]:
    from drpipe.datasets.splits import check_fraction
    from drpipe.jobs import preflight
    from drpipe.registry.versions import check_name
    from drpipe.sweeps.settings import check_fold_count, expand_settings

    paths = normalize_paths(data)
    data_options = parse_data_options(options)
    sources = [*map(_normalize_recipe, recipes)]
    check_fold_count(parameters["folds"])
    check_fraction(parameters["test_fraction"])
    if (name := parameters.get("register_as")) is not None:
        check_name(name)
    over, samples = parameters.get("over", ()), parameters.get("samples")
    settings, _ = expand_settings(sources, parameters["overrides"], over, samples)
    preflight.check_data(paths, data_options, settings[0].recipe.task)
    return run_flow(
        "sweep", workspace, data=paths, recipes=sources, options=data_options, **parameters
    )


@prestart_server
def compare(
    data: Data,
    *,
    recipes: RecipeLike | Iterable[RecipeLike],
    folds: int = 5,
    overrides: Overrides = (),
    test_fraction: float | None = None,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Rank recipes on the same folds of the training patients, and score the best once."""
    sources: Any = [recipes] if isinstance(recipes, str | os.PathLike | Mapping) else list(recipes)
    changes = _format_overrides(overrides)
    return _run_sweep(
        data,
        sources,
        workspace,
        options,
        folds=folds,
        overrides=changes,
        test_fraction=test_fraction,
    )


@prestart_server
def sweep(
    data: Data,
    *,
    over: Overrides,
    recipe: RecipeLike = "default",
    samples: int | None = None,
    folds: int = 5,
    register: str | None = None,
    overrides: Overrides = (),
    test_fraction: float | None = None,
    workspace: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Rank the combinations of values in `over`, such as `{"pca": [64, 256]}`, on the training
    patients. The best is scored once, and registered under the name `register` if that is given."""
    if not over:
        raise InputError("Say what to vary, such as --over 'features.mobilenet.size=[224,448]'.")
    return _run_sweep(
        data,
        [recipe],
        workspace,
        options,
        over=_format_overrides(over),
        samples=samples,
        folds=folds,
        register_as=register,
        overrides=_format_overrides(overrides),
        test_fraction=test_fraction,
    )


@prestart_server
def embed(
    data: Data,
    *,
    recipe: RecipeLike = "default",
    overrides: Overrides = (),
    test_fraction: float | None = None,
    workspace: Location | None = None,
    **options: Any,
) -> tuple[np.ndarray, pd.DataFrame]:
    """The recipe's features of every usable image, through the cache, and a table of those rows."""
    from drpipe.datasets.discovery import discover_images
    from drpipe.datasets.splits import check_fraction
    from drpipe.notebook import load_embeddings
    from drpipe.recipes.loading import load_recipe
    from drpipe.workspace import resolve_workspace

    paths = normalize_paths(data)
    data_options = parse_data_options(options)
    changes = _format_overrides(overrides)
    check_fraction(test_fraction)
    discover_images(
        paths, data_options, load_recipe(recipe := _normalize_recipe(recipe), changes).task
    )
    reference = run_flow(
        "embed",
        workspace,
        data=paths,
        recipe=recipe,
        overrides=changes,
        test_fraction=test_fraction,
        options=data_options,
    )
    return load_embeddings(resolve_workspace(workspace), **reference)


def read_catalog(source: PathLike, *, workspace: Location | None = None) -> pd.DataFrame:
    """One row for every image that was found. `source` is a model, or a result's `catalog`."""
    from drpipe import notebook
    from drpipe.workspace import resolve_workspace

    return notebook.read_catalog(resolve_workspace(workspace), os.fspath(source))


def read_predictions(model: str, *, workspace: Location | None = None) -> pd.DataFrame:
    """One row for every test image of a registered version, with its label and its result."""
    from drpipe import notebook
    from drpipe.workspace import resolve_workspace

    return notebook.read_predictions(resolve_workspace(workspace), model)


@overload
def load(model: PathLike, *, workspace: Location | None = None) -> Predictor: ...
@overload
def load(model: Iterable[PathLike], *, workspace: Location | None = None) -> BasePredictor: ...
def load(
    model: PathLike | Iterable[PathLike], *, workspace: Location | None = None
) -> BasePredictor:
    """Open MODEL, MODEL@ALIAS, MODEL:VERSION or an exported file, or a list of them. No engine
    starts."""
    from drpipe.registry.loading import load_predictor
    from drpipe.workspace import resolve_workspace

    return load_predictor(resolve_workspace(workspace), model)
