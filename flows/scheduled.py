"""The flows that deployments run. Their signatures and docstrings make the UI's forms."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from functools import wraps
from typing import Annotated, Any

from prefect import flow
from prefect.context import FlowRunContext
from prefect.states import Completed, State
from pydantic import Field
from upath import UPath

from drpipe.cache import leases
from drpipe.datasets.options import DataOptions
from drpipe.engines.prefect_runs import restore_deployment_parameters, skip_backlog
from drpipe.engines.session import Engines
from drpipe.flows import sweep as sweep_flow
from drpipe.flows.ingest import ingest_images
from drpipe.flows.train import get_run_metadata, train_version
from drpipe.permissions import apply_umask
from drpipe.recipes.loading import load_recipe
from drpipe.registry import changes, checks
from drpipe.registry.reuse import plan_network_reuse
from drpipe.registry.versions import ModelRegistry
from drpipe.tasks.changes import find_changes
from drpipe.tasks.models import plan_job
from drpipe.tasks.planning import resolve_recipe
from drpipe.tasks.prediction import grade_images
from drpipe.tasks.stage import log_info, log_warning
from drpipe.workspace import create_workspace, resolve_workspace

NonEmptyList = Annotated[list[str], Field(min_length=1)]


def _use_deployment_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run_function(*args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(function).bind(*args, **kwargs).arguments
        context = FlowRunContext.get()
        if context and context.flow and context.flow_run:
            restored = restore_deployment_parameters(context.flow_run)
            if restored:
                parameters = context.flow.validate_parameters(parameters | restored)
        return function(**parameters)

    return run_function


@contextmanager
def _open_deployment_workspace(
    workspace: str, external_output: str | None = None
) -> Iterator[UPath]:
    context = FlowRunContext.get()
    if context and context.flow_run and (count := skip_backlog(context.flow_run)):
        log_info(f"Skipped {count:,} other overdue runs of this schedule.")
    create_workspace(root := resolve_workspace(workspace))
    # A file that the user requests outside the workspace gets the user's own umask.
    with nullcontext() if external_output else apply_umask(root), leases.hold_run_lease(root):
        yield root


@flow(name="retrain", flow_run_name="retrain {name}", persist_result=False)
@_use_deployment_parameters
def retrain(
    data: NonEmptyList,
    workspace: str,
    name: str = "dr",
    recipe: str = "default",
    overrides: list[str] | None = None,
    test_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None,
    options: DataOptions | None = None,
    force: bool = False,
    network_growth: Annotated[float, Field(ge=0)] = 0.1,
) -> Any:
    """Train a new version if the data or the recipe changed, and promote it if it passes the rule.

    Args:
        data: Directories or zip files of labelled photographs.
        workspace: The directory or URL that holds the cache and the registry.
        name: The name to register the model under.
        recipe: A built-in recipe's name, or a YAML file.
        overrides: Changes to the recipe, such as search.folds=3.
        test_fraction: The share of patients held out (0.2).
        options: How to read the labels, if they are not recognised.
        force: Train everything again, even if nothing changed.
        network_growth: Reuse the champion's networks until the data has grown by this share.
    """
    outcome: State
    settings = load_recipe(recipe, overrides or ())
    with _open_deployment_workspace(workspace) as root, Engines(workspace):
        catalog, _ = ingest_images(data, options, test_fraction, [settings])
        settings = resolve_recipe(settings, catalog)
        registry, job = ModelRegistry(root, name), plan_job(settings, catalog)
        checks.check_task(registry, job.catalog.scale)
        previous = registry.get_latest()
        if changes.is_up_to_date(job, previous) and not force:
            outcome = Completed(name="Unchanged", message=f"Nothing changed since {previous}.")
        else:
            report = find_changes(previous, settings, catalog) if previous else None
            run, reusing_recipe = get_run_metadata(recipe) | {"changes": report}, None
            if not force and (reuse := plan_network_reuse(job, settings, registry, network_growth)):
                reusing_recipe, run["network_training_images"] = reuse
                log_info("Reusing the champion's networks.")
            summary, _ = train_version(settings, catalog, name, run, reusing_recipe)
            status = "the champion" if summary["champion"] else "not the champion"
            message = f"{name}:{summary['version']} is {status}: {summary['decision']}."
            outcome = Completed(message=message)
        if warning := changes.warn_about_removed_images(job, registry):
            log_warning(warning)
    return outcome


@flow(name="sweep", flow_run_name="sweep", persist_result=False)
@_use_deployment_parameters
def sweep(
    data: NonEmptyList,
    workspace: str,
    recipes: NonEmptyList,
    folds: Annotated[int, Field(ge=1, le=20)] = 5,
    overrides: list[str] | None = None,
    options: DataOptions | None = None,
    over: list[str] | None = None,
    samples: Annotated[int, Field(ge=1)] | None = None,
    register_as: str | None = None,
    test_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None,
) -> dict[str, Any]:
    """Rank recipes and their settings on the training patients, and score the best once.

    Args:
        data: Directories or zip files of labelled photographs.
        workspace: The directory or URL that holds the cache and the results.
        recipes: Built-in recipes' names, or YAML files.
        folds: Of the training patients. With 1, a fifth of them validate.
        overrides: Changes to every recipe, such as search.folds=3.
        options: How to read the labels, if they are not recognised.
        over: Recipe keys with the values to try, such as features.mobilenet.size=[224,448].
        samples: Try only this many combinations.
        register_as: The name to register the best setting under.
        test_fraction: The share of patients held out: 0.2, or that of the registered models.
    """
    with _open_deployment_workspace(workspace):
        return sweep_flow.sweep.fn(
            data,
            workspace,
            [*recipes],
            folds,
            overrides,
            options,
            over,
            samples,
            register_as,
            test_fraction,
        )


@flow(name="predict", flow_run_name="predict {model}", persist_result=False)
@_use_deployment_parameters
def predict(
    images: NonEmptyList,
    workspace: str,
    model: str = "dr",
    out: str | None = None,
    explain: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Grade photographs with a registered model.

    Args:
        images: Photographs, directories or zip files.
        workspace: The directory or URL that holds the registry.
        model: MODEL (its champion), MODEL@ALIAS or MODEL:VERSION.
        out: A .csv or .parquet file. By default, a new one in the workspace's predictions/.
        explain: Write heat maps beside it.
        force: Replace output files that drpipe did not write, or that were modified.
    """
    with _open_deployment_workspace(workspace, out) as root:
        default_path = root / "predictions" / f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}.csv"
        return grade_images(root, model, images, out or str(default_path), explain, force)
