"""Validates a schedule when it is created, so that errors do not first appear in a run."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from upath import UPath

from drpipe.datasets.options import DataOptions
from drpipe.engines.prefect_server import is_external
from drpipe.errors import InputError
from drpipe.jobs import preflight
from drpipe.recipes.loading import list_builtin_names, load_recipe
from drpipe.registry import checks
from drpipe.registry.versions import ModelRegistry
from drpipe.sources.filesystems import get_filesystem, is_url, make_absolute
from drpipe.sweeps.settings import expand_settings


def _make_absolute(path: str) -> str:
    """A scheduled run has another working directory. Symlinks stay, as they may be changed."""
    return make_absolute(path) if is_url(path) else str(Path(path).expanduser().absolute())


def _resolve_recipe(name: str) -> str:
    return name if name in list_builtin_names() else _make_absolute(name)


def _check_cron(cron: str | None) -> None:
    try:
        if cron is not None:
            if len(cron.split()) != 5:
                raise CronSimError("It needs five fields")
            CronSim(cron, datetime.now(UTC))
    except CronSimError as error:
        raise InputError(
            f"{cron!r} is no cron schedule. {error}. Write minute, hour, day, month and weekday, "
            "in quotes: '0 2 * * *' is every night at two."
        ) from error


@dataclass(frozen=True)
class SchedulePlan:
    data: list[str]
    name: str
    recipe: str
    overrides: list[str]
    test_fraction: float | None
    options: DataOptions
    cron: str | None
    sweep: list[str]
    sweep_cron: str | None
    images: list[str]
    predict_cron: str | None
    timezone: str
    work_pool: str | None

    def check(self, workspace: UPath) -> None:
        for cron in self.cron, self.sweep_cron, self.predict_cron:
            _check_cron(cron)
        if self.timezone not in available_timezones():
            raise InputError(f"{self.timezone!r} is no time zone. Name one like Europe/Paris.")
        if self.sweep_cron and not self.sweep:
            raise InputError("--sweep-cron needs the recipes to compare: --sweep fast,default.")
        if self.predict_cron and not self.images:
            raise InputError("--predict-cron needs the photographs to grade: --predict FOLDER.")
        if self.work_pool and not is_external():
            raise InputError("--work-pool needs the server that has it. Set PREFECT_API_URL.")
        registry = ModelRegistry(workspace, self.name)
        recipe = load_recipe(self.recipe, self.overrides)
        if self.sweep:
            expand_settings(self.sweep)
        self.build_request()  # refuses a URL with credentials, which Prefect would store
        if self.work_pool:  # the data and the weights need only be where the worker is
            return
        for path in self.images:
            if not get_filesystem(path).has_entry(make_absolute(path)):
                raise InputError(f"{path} does not exist. Correct --predict, or create it.")
        listing = preflight.check_data(self.data, self.options, recipe.task)
        checks.check_task(registry, listing.scale)
        preflight.check_recipe(recipe, workspace)

    def build_request(self) -> dict[str, Any]:
        """The arguments of `create_deployments`."""
        options = self.options.model_dump(exclude_defaults=True)
        if self.options.labels:
            options["labels"] = _make_absolute(self.options.labels)
        data = {"data": [_make_absolute(path) for path in self.data], "options": options or None}
        retrain = {
            "name": self.name,
            "recipe": _resolve_recipe(self.recipe),
            "overrides": self.overrides or None,
            "test_fraction": self.test_fraction,
        }
        sweep = {
            "recipes": [_resolve_recipe(name) for name in self.sweep or [self.recipe]],
            "test_fraction": self.test_fraction,
        }
        predict = {
            "images": [_make_absolute(path) for path in self.images] or None,
            "model": self.name,
        }
        flows: dict[str, tuple[str | None, dict[str, Any]]] = {
            "retrain": (self.cron, data | retrain),
            "sweep": (self.sweep_cron, data | sweep),
            "predict": (self.predict_cron, predict),
        }
        return {
            "name": self.name,
            "plans": {
                f"drpipe.flows.scheduled:{flow}": {
                    "cron": cron,
                    "parameters": {k: v for k, v in parameters.items() if v is not None},
                }
                for flow, (cron, parameters) in flows.items()
            },
            "timezone": self.timezone,
            "work_pool": self.work_pool,
            "shared": is_external(),
        }
