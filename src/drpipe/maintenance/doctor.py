"""Checks of this machine, the workspace and each configured service. Nothing is downloaded."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import httpx
from upath import UPath

from drpipe import workspace as workspaces
from drpipe.engines import peers, ray_cluster
from drpipe.engines.prefect_server import NO_TELEMETRY
from drpipe.engines.settings import WORKER_BYTES, Settings
from drpipe.errors import DrpipeError, format_error
from drpipe.networks.embedding import BackboneSpec
from drpipe.networks.weights import find_in_hub_cache, find_in_workspace
from drpipe.recipes.schema import Recipe
from drpipe.storage import is_local

LOW_DISK_BYTES = 5e9
LEASE_STORAGE = "prefect.server.concurrency.lease_storage"
EMBEDDED_DETAIL = "embedded: starts with each run"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def _check_devices(settings: Settings) -> Iterator[Check]:
    from drpipe.networks.devices import describe_device, explain_unusable_gpus

    detail = f"{describe_device()}; {settings.workers} embedded workers"
    yield Check("devices", "warning" if explain_unusable_gpus() else "ok", detail)


def _find_existing_directory(workspace: UPath) -> UPath:
    """A check does not create the workspace."""
    if not is_local(workspace):
        return workspace
    return next(directory for directory in (workspace, *workspace.parents) if directory.exists())


def _check_workspace(workspace: UPath) -> Iterator[Check]:
    workspaces.require_exclusive_writes(directory := _find_existing_directory(workspace))
    yield Check("workspace", "ok", f"{workspace} can be written")
    if is_local(directory):
        free_bytes = shutil.disk_usage(directory.path).free
        yield Check(
            "disk",
            "warning" if free_bytes < LOW_DISK_BYTES else "ok",
            f"{free_bytes / 1e9:.1f} GB free",
        )


def _check_data(data: Sequence[str]) -> Iterator[Check]:
    for path in data:
        if peers.has_data(path):
            yield Check("data", "ok", f"{path} can be read")
        else:
            yield Check("data", "failed", f"{path} is missing, empty or unreadable.")


def _check_weights(recipe: Recipe, workspace: UPath) -> Iterator[Check]:
    specs = [spec for spec in recipe.features.values() if isinstance(spec, BackboneSpec)]
    if not specs:
        yield Check("weights", "ok", "the recipe needs none")
    for spec in specs:
        file = spec.weights or find_in_hub_cache(spec.backbone)
        if file and Path(file).expanduser().is_file():
            yield Check("weights", "ok", f"{spec.backbone} is on this machine")
        elif spec.weights:
            yield Check("weights", "failed", f"{file} does not exist. Correct the `weights` key.")
        elif find_in_workspace(workspace, spec.backbone):
            yield Check("weights", "ok", f"{spec.backbone} is in the workspace")
        else:
            fix = "The first run downloads it, and so does `drpipe recipes fetch`."
            yield Check("weights", "warning", f"{spec.backbone} is not on this machine. {fix}")


def _check_prefect() -> Iterator[Check]:
    if not (url := os.environ.get("PREFECT_API_URL")):
        yield Check("Prefect", "ok", EMBEDDED_DETAIL)
        return
    os.environ.update(NO_TELEMETRY, PREFECT_CLIENT_MAX_RETRIES="0")
    from prefect.client.orchestration import get_client

    try:
        with get_client(sync_client=True) as client:
            server_version, client_version = client.api_version(), version("prefect")
            server_settings = ""
            with suppress(httpx.HTTPStatusError):  # Prefect Cloud does not publish its settings
                server_settings = client.request("GET", "/admin/settings").text
    except Exception as error:  # Prefect's and its HTTP client's errors share no base class
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DrpipeError(
            f"Cannot use {url}: {cause}. Check PREFECT_API_URL and PREFECT_API_AUTH_STRING."
        ) from error
    if server_version == client_version:
        yield Check("Prefect", "ok", f"{url}, version {server_version}")
    else:
        yield Check(
            "Prefect", "warning", f"{url} has version {server_version} (here: {client_version})"
        )
    if f"{LEASE_STORAGE}.memory" in server_settings:
        yield Check(
            "Prefect leases",
            "warning",
            "they are in memory, so a restart during a run blocks its schedule. Give the server "
            f"PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE={LEASE_STORAGE}.filesystem.",
        )


def _check_peers(
    inspect_peers: Callable[[peers.Probe], list[peers.Peer]], workspace: UPath, data: Sequence[str]
) -> Iterator[Check]:
    with peers.create_probe(_find_existing_directory(workspace), data) as probe:
        results = inspect_peers(probe)
    for peer in sorted(results, key=lambda peer: peer.name):
        if peer.problem:
            yield Check(peer.name, "failed", peer.problem)
        elif peer.lacks_device:
            yield Check(peer.name, "warning", "declares a GPU, but torch finds none there")
        elif peer.name == peers.SCHEDULER_NAME:
            yield Check(peer.name, "ok", "same versions")
        else:
            visible = "the workspace and the data" if probe.data else "the workspace"
            gpus = f"; declares {peer.gpu_count} GPU" if peer.gpu_count else ""
            yield Check(peer.name, "ok", f"same versions; sees {visible}{gpus}")


def _check_memory_limits(workers: dict[str, Any]) -> Iterator[Check]:
    for worker in workers.values():
        if 0 < (limit := worker["memory_limit"] or 0) < WORKER_BYTES:
            yield Check(
                f"Dask worker {worker['name']}",
                "warning",
                f"has a memory limit of {limit / 2**30:.1f} GiB. It pauses at 80% of that, and "
                "the run then hangs. Start it with --memory-limit=0.",
            )


def _check_dask(settings: Settings, workspace: UPath, data: Sequence[str]) -> Iterator[Check]:
    if not (address := settings.dask_address):
        yield Check("Dask", "ok", EMBEDDED_DETAIL)
        return
    from drpipe.engines import dask_cluster

    with dask_cluster.connect_dask(settings, worker_timeout=1) as client:
        if address.startswith("tls://"):
            yield Check("Dask", "ok", address)
        else:
            yield Check("Dask", "warning", f"whoever reaches {address} can run code. Use TLS.")
        yield from _check_peers(partial(dask_cluster.inspect_workers, client), workspace, data)
        yield from _check_memory_limits(dask_cluster.get_workers(client))


def _check_ray(settings: Settings, workspace: UPath, data: Sequence[str]) -> Iterator[Check]:
    if not settings.ray_address:
        yield Check("Ray", "ok", EMBEDDED_DETAIL)
        return
    with ray_cluster.join_cluster(settings.ray_address):
        yield Check("Ray", "ok", settings.ray_address)
        ray_cluster.list_worker_nodes(timeout=0)
        yield from _check_peers(ray_cluster.inspect_nodes, workspace, data)


def run_checks(workspace: UPath, recipe: Recipe, data: Sequence[str] = ()) -> list[Check]:
    settings, checks = Settings.from_environment(), []
    for name, results in {
        "devices": _check_devices(settings),
        "workspace": _check_workspace(workspace),
        "data": _check_data(data),
        "weights": _check_weights(recipe, workspace),
        "Prefect": _check_prefect(),
        "Dask": _check_dask(settings, workspace, data),
        "Ray": _check_ray(settings, workspace, data),
    }.items():
        try:
            for check in results:
                checks.append(check)
        except Exception as error:  # one failure must not hide the others
            checks.append(Check(name, "failed", format_error(error)))
    return checks
