"""Start a private Ray node, or join the user's cluster. Ray is only ever imported after this."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from upath import UPath

from drpipe.engines import peers
from drpipe.engines.environment import KEEP_MEMORY, get_cuda_device_ids, override_environment
from drpipe.engines.scratch import create_scratch_directory
from drpipe.engines.settings import Settings
from drpipe.errors import DrpipeError
from drpipe.storage import is_local, write_atomic

BASE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # would upload the working directory, with any images
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with it, Ctrl-C looks like a finished search
}
EMBEDDED_ENVIRONMENT = KEEP_MEMORY | {
    "THP_MEM_ALLOC_ENABLE": "1",  # torch's huge pages, for tensors too large for malloc to keep
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only
    "RAY_enable_worker_prestart": "0",  # Tune cannot use those workers
    "RAY_prestart_worker_first_driver": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once in a process
}
LOGGING_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": False}
FORWARDED_VARIABLES = (peers.NO_METADATA, "DRPIPE_PRECISION")  # to trials; never credentials
CONNECT_TIMEOUT, INSPECTION_TIMEOUT, NODE_TIMEOUT = 15, 120, 120  # seconds


def create_private_home(state_directory: Path) -> Path:
    """A head node queries cloud metadata addresses, regardless of settings, unless this file
    is in its home. It is never removed, because Ray reads it some time after starting."""
    home = state_directory / "ray-home"
    write_atomic(UPath(home / "ray_bootstrap_config.yaml"), b"{}\n")
    return home


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the handler by which Prefect cancels a run."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _import_ray(environment: dict[str, str]) -> Any:
    if "ray" in sys.modules and not BASE_ENVIRONMENT.items() <= os.environ.items():
        raise DrpipeError(
            "Ray was imported before drpipe could keep it off the network. "
            "Call drpipe.train(), which runs the flow in a process of its own."
        )
    os.environ.update(environment)
    import ray

    return ray


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    ray = _import_ray(BASE_ENVIRONMENT)
    host, port = address.rsplit(":", 1)
    forwarded = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
    try:
        # Ray itself would retry for minutes.
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT).close()
        with _preserve_sigterm_handler():
            ray.init(address=address, runtime_env={"env_vars": forwarded}, **LOGGING_OPTIONS)
    except ray.exceptions.AuthenticationError as error:
        raise DrpipeError(
            f"The Ray cluster at {address} needs its token. "
            "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the one that its head uses."
        ) from error
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise DrpipeError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Check "
            "DRPIPE_RAY_ADDRESS, and that this machine is one of its nodes: "
            f"`ray start --address={address} --num-cpus=0` makes it one."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def list_worker_nodes(timeout: float = NODE_TIMEOUT) -> list[dict[str, Any]]:
    """Waits up to `timeout` seconds for the first one, since all may be restarting."""
    import ray

    deadline = time.monotonic() + timeout
    while not (nodes := [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]):
        if time.monotonic() >= deadline:
            raise DrpipeError(
                "No node of the Ray cluster offers a CPU. Start one with `ray start`."
            )
        time.sleep(1)
    return nodes


def plan_network_trial(nodes: list[dict[str, float]]) -> tuple[dict[str, float], int]:
    """The resources of a worker that trains a network, and how many such workers fit on `nodes`."""
    if gpu_nodes := [node for node in nodes if node.get("GPU")]:
        core_count = max(1, min(node["CPU"] // node["GPU"] for node in gpu_nodes))
        return {"CPU": core_count, "GPU": 1}, int(sum(node["GPU"] for node in gpu_nodes))
    return {"CPU": min(node["CPU"] for node in nodes)}, len(nodes)


def get_storage_options(directory: UPath) -> dict[str, Any]:
    from pyarrow.fs import LocalFileSystem, PyFileSystem

    from drpipe.engines.ray_storage import ObjectStoreHandler

    if is_local(directory):  # with a file system, Ray does not parse the path as a URI
        return {"storage_path": directory.path, "storage_filesystem": LocalFileSystem()}
    # Through fsspec: pyarrow's own S3 client would query the metadata address for credentials.
    return {
        "storage_path": directory.path,
        "storage_filesystem": PyFileSystem(ObjectStoreHandler(directory.fs)),
    }


def inspect_nodes(probe: peers.Probe) -> list[peers.Peer]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    describe, requests = ray.remote(num_cpus=0)(peers.describe_host), []
    for node in list_worker_nodes():
        affinity = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        # A task that holds no GPU need not be shown any, so devices are not counted here.
        response = describe.options(scheduling_strategy=affinity).remote(probe, 0)
        requests.append((node, response))
    inspected = []
    for node, response in requests:
        try:
            response = ray.get(response, timeout=INSPECTION_TIMEOUT)
        except ray.exceptions.RayError as error:
            response = getattr(error, "cause", None) or error
        name = f"Ray node {node['NodeName']}"
        inspected.append(peers.Peer(name, int(node["Resources"].get("GPU", 0)), response))
    return inspected


def _build_gpu_environment() -> dict[str, str]:
    """Ray counts every visible GPU, including those that torch cannot use."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    if not NvidiaGPUAcceleratorManager.get_current_node_num_accelerators():
        return {}  # avoids importing torch
    from drpipe.networks.devices import list_usable_gpus

    return {"CUDA_VISIBLE_DEVICES": ",".join(get_cuda_device_ids(list_usable_gpus()))}


@contextmanager
def connect_ray(settings: Settings, state_directory: Path) -> Iterator[Path | None]:
    """Yields an embedded node's scratch directory, which is removed when the node stops."""
    if settings.ray_address:
        with join_cluster(settings.ray_address):
            yield None
        return
    ray = _import_ray(BASE_ENVIRONMENT | EMBEDDED_ENVIRONMENT)
    with ExitStack() as stack:
        scratch = stack.enter_context(create_scratch_directory())
        stack.callback(ray.shutdown)
        environment = {"HOME": str(create_private_home(state_directory))} | _build_gpu_environment()
        with override_environment(environment), _preserve_sigterm_handler():
            ray.init(
                address="local",
                num_cpus=settings.workers,
                include_dashboard=False,
                _temp_dir=str(scratch),
                **LOGGING_OPTIONS,
            )
        yield scratch
