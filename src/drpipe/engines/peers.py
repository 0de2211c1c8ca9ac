"""Compatibility of another host with this one: the same versions, workspace and data."""

import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upath import UPath

from drpipe import workspace as workspaces
from drpipe.engines.s3_retries import extend_s3_retries, is_s3_in_use
from drpipe.errors import DrpipeError, StorageError
from drpipe.sources.filesystems import is_url, make_absolute
from drpipe.sources.s3 import has_objects

if TYPE_CHECKING:
    from distributed import Client

NO_METADATA = "AWS_EC2_METADATA_DISABLED"
SCHEDULER_NAME = "Dask scheduler"
# The packages that affect results, or whose objects are pickled between hosts.
PACKAGES = (
    "drpipe distributed ray numpy scipy scikit-learn pydantic torch timm opencv-python-headless "
    "simplejpeg pillow zarr universal-pathlib python-gdcm pyjpegls pylibjpeg-libjpeg "
    "pylibjpeg-openjpeg openvino"
)


def _get_version(package: str) -> str:
    try:
        return version(package).partition("+")[0]  # CPU and CUDA builds may be mixed
    except PackageNotFoundError:
        return "absent"


def get_package_versions() -> dict[str, str]:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"python": python} | {package: _get_version(package) for package in PACKAGES.split()}


_get_initial_versions = cache(get_package_versions)


def _describe_mismatch(versions: dict[str, str], driver_versions: dict[str, str]) -> str | None:
    if mismatches := [
        f"{name} {versions.get(name)} (here: {driver_version})"
        for name, driver_version in driver_versions.items()
        if versions.get(name) != driver_version
    ]:
        return f"has {', '.join(mismatches)}. Install the same versions on every machine."
    return None


def _run_task(
    driver_versions: dict[str, str], uses_s3: bool, function: Callable[..., Any], *arguments: Any
) -> Any:
    if mismatch := _describe_mismatch(_get_initial_versions(), driver_versions):
        raise DrpipeError(f"A worker on {socket.gethostname()} {mismatch}")
    if uses_s3:
        extend_s3_retries()
    return function(*arguments)


def wrap_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """The task checks the versions itself, as a worker may join after `require_compatible`."""
    return partial(_run_task, _get_initial_versions(), is_s3_in_use(), function)


def has_data(path: str) -> bool:
    """An empty directory is a volume that is not mounted."""
    try:
        if is_url(path):
            return has_objects(make_absolute(path))
        return Path(path).is_file() or any(Path(path).iterdir())
    except (OSError, StorageError):
        return False


@dataclass(frozen=True)
class Probe:
    """What every worker must see."""

    marker: UPath  # a new file in the workspace
    data: Sequence[str] = ()


@contextmanager
def create_probe(workspace: UPath, data: Sequence[str]) -> Iterator[Probe]:
    """Leaves out the paths that this host lacks too: discovery reports those."""
    paths = [path if "://" in path else str(Path(path).expanduser().resolve()) for path in data]
    with workspaces.write_marker(workspace) as marker:
        yield Probe(marker, list(filter(has_data, paths)))


def describe_host(probe: Probe | None, gpu_count: int) -> dict[str, Any]:
    """Runs on the other machine. A scheduler gets no `probe`, as it reads no files."""
    description = {
        "host": socket.gethostname(),
        "versions": get_package_versions(),
        "shares_workspace": not probe or probe.marker.exists(),
        "missing_data": list(filterfalse(has_data, probe.data if probe else ())),
    }
    if gpu_count:  # avoids importing torch
        from drpipe.networks.devices import count_gpus

        description["devices"] = count_gpus()
    return description


@dataclass(frozen=True)
class Peer:
    name: str
    gpu_count: int  # as declared
    response: dict[str, Any] | BaseException  # of `describe_host`

    @property
    def problem(self) -> str | None:
        if isinstance(self.response, BaseException):
            return (
                f"failed a check ({self.response!r}). "
                "Give it the same version of drpipe, and the workspace's keys."
            )
        location = f"on {self.response['host']}"
        if mismatch := _describe_mismatch(self.response["versions"], _get_initial_versions()):
            return f"{location} {mismatch}"
        missing = [] if self.response["shares_workspace"] else ["the workspace"]
        if missing := missing + self.response["missing_data"]:
            return (
                f"{location} does not see {', '.join(missing)}. "
                "Mount it at the same path there, or use S3 with keys that can read it."
            )
        return None

    @property
    def lacks_device(self) -> bool:
        return isinstance(self.response, dict) and self.response.get("devices") == 0


def inspect_scheduler(client: "Client") -> Peer:
    """A Dask scheduler unpickles the tasks, so it needs the same packages as a worker."""
    try:
        response = client.run_on_scheduler(describe_host, None, 0)
    except Exception as error:  # whatever the other host raised
        response = error
    return Peer(SCHEDULER_NAME, 0, response)


def require_compatible(
    inspect_peers: Callable[[Probe], list[Peer]], workspace: UPath, data: Sequence[str] = ()
) -> None:
    """An incompatible worker would cache different values, or write to its local disk."""
    with create_probe(workspace, data) as probe:
        inspected = inspect_peers(probe)
        if any(isinstance(peer.response, BaseException) for peer in inspected):
            inspected = inspect_peers(probe)  # a host that has just crashed is no longer listed
    if problems := [f"{peer.name} {peer.problem}" for peer in inspected if peer.problem]:
        raise DrpipeError("\n".join(problems))
