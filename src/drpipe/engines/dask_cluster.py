"""Start a private Dask cluster, or join the user's."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import dask
from distributed import Client, KilledWorker, LocalCluster, Security, as_completed

from drpipe.engines import peers
from drpipe.engines.environment import KEEP_MEMORY, get_cuda_device_ids, override_environment
from drpipe.engines.scratch import create_scratch_directory
from drpipe.engines.settings import TLS_FILES, Settings
from drpipe.errors import DrpipeError
from drpipe.garbage import raise_gc_thresholds

GPU = "GPU"
CONNECT_TIMEOUT, WORKER_TIMEOUT = 15, 120  # seconds
WORKER_ENVIRONMENT = KEEP_MEMORY | {"OPENCV_FOR_THREADS_NUM": "1"}
# The embedded cluster has no dashboard, and its polling takes processor time from the workers.
REDUCED_MONITORING = {
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.profile.enabled": False,
}


class _ExternalClient(Client):
    def start(self, **options: Any) -> None:
        """A client that was refused would wait half a minute to close when Python exits."""
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            super().start(**options)
            cleanup.pop_all()


def _configure_worker() -> None:
    raise_gc_thresholds()
    atexit.register(os._exit, 0)  # unloading torch takes seconds, and there is nothing to save


def _add_workers(cluster: LocalCluster, worker_count: int, gpu_indices: Sequence[int]) -> None:
    """Each device gets one worker, and so one copy of the model."""
    devices, gpu_count = get_cuda_device_ids(gpu_indices), len(gpu_indices)
    for index in range(max(worker_count, gpu_count)):
        resources = {"resources": {GPU: 1}} if index < gpu_count else {}
        env = {"CUDA_VISIBLE_DEVICES": devices[index] if index < gpu_count else ""}
        options = cluster.new_spec["options"] | resources | {"env": env}
        cluster.worker_spec[index] = cluster.new_spec | {"options": options}
    cluster.scale(len(cluster.worker_spec))
    cluster.wait_for_workers(len(cluster.worker_spec), timeout=WORKER_TIMEOUT)


@contextmanager
def _start_embedded_cluster(worker_count: int, gpu_indices: Sequence[int]) -> Iterator[Client]:
    key = "distributed.nanny.pre-spawn-environ"
    config = REDUCED_MONITORING | {
        key: dask.config.get(key) | WORKER_ENVIRONMENT,
        "distributed.scheduler.http.routes": [],  # these have no authentication
        "distributed.worker.http.routes": [],
    }
    with ExitStack() as stack:
        scratch = str(stack.enter_context(create_scratch_directory()))
        stack.enter_context(dask.config.set(config | {"temporary-directory": scratch}))
        with override_environment({}):  # Dask's thread limits must not leak into Ray
            cluster = LocalCluster(
                n_workers=0,
                threads_per_worker=1,
                processes=True,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                security=True,
                memory_limit=0,
                silence_logs=logging.ERROR,
            )
            _add_workers(stack.enter_context(cluster), worker_count, gpu_indices)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        client.run(_configure_worker)
        yield client


def _build_security(settings: Settings) -> Security | None:
    """None defers to Dask's own configuration."""
    if not settings.dask_tls:
        return None
    ca, certificate, key = (str(settings.dask_tls / name) for name in TLS_FILES)
    return Security(
        require_encryption=True, tls_ca_file=ca, tls_client_cert=certificate, tls_client_key=key
    )


@contextmanager
def connect_dask(settings: Settings, worker_timeout: float = WORKER_TIMEOUT) -> Iterator[Client]:
    """Waits up to `worker_timeout` seconds for an external scheduler's first worker."""
    if not (address := settings.dask_address):
        from drpipe.networks.devices import list_usable_gpus

        with _start_embedded_cluster(settings.workers, list_usable_gpus()) as client:
            yield client
        return
    try:
        client = _ExternalClient(
            address,
            security=_build_security(settings),
            timeout=CONNECT_TIMEOUT,
            set_as_default=False,
        )
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise DrpipeError(
            f"Cannot join the Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Check DRPIPE_DASK_ADDRESS and DRPIPE_DASK_TLS."
        ) from error
    with client:
        with suppress(TimeoutError):
            client.wait_for_workers(1, timeout=worker_timeout)
        if not get_workers(client):
            raise DrpipeError(f"The Dask scheduler at {address} has no workers. Start one.")
        yield client


def get_workers(client: Client) -> dict[str, Any]:
    return dict(client.scheduler_info(n_workers=-1)["workers"])


def list_gpu_workers(client: Client) -> list[str]:
    return [address for address, info in get_workers(client).items() if GPU in info["resources"]]


def _call_on_worker(
    function: Callable[..., Any], metadata_disabled: str | None, *arguments: Any
) -> Any:
    if metadata_disabled:
        os.environ.setdefault(peers.NO_METADATA, metadata_disabled)
    return function(*arguments)


def _wrap_for_worker(function: Callable[..., Any]) -> Callable[..., Any]:
    """Disables the S3 client's metadata lookup on the worker, if it is disabled here."""
    return partial(_call_on_worker, function, os.environ.get(peers.NO_METADATA))


def inspect_workers(client: Client, probe: peers.Probe) -> list[peers.Peer]:
    inspected = [peers.inspect_scheduler(client)]
    for gpu_count in (0, 1):
        workers = {
            address: worker["name"]
            for address, worker in get_workers(client).items()
            if (GPU in worker["resources"]) == gpu_count
        }
        if workers:  # an empty list would select all workers
            responses = client.run(
                _wrap_for_worker(peers.describe_host),
                probe,
                gpu_count,
                workers=list(workers),
                on_error="return",
            )
            inspected += [
                peers.Peer(f"Dask worker {workers[address]}", gpu_count, response)
                for address, response in responses.items()
            ]
    return inspected


def release_gpu_memory(client: Client) -> None:
    """A Ray trial may get the same GPU as a worker, whose allocator keeps all that it has used."""
    from drpipe.networks.runtime import release_networks

    if workers := list_gpu_workers(client):  # an empty list would select all workers
        client.run(release_networks, workers=workers, on_error="ignore")


def run_batches(
    client: Client, function: Callable[[Any], Any], batches: Sequence[Any], gpu: bool
) -> Iterator[Any]:
    resources = {GPU: 1} if gpu and list_gpu_workers(client) else None
    # Copy matching sends its keypoints with the tasks, and a user cannot act on Dask's warning.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        futures = client.map(_wrap_for_worker(function), batches, pure=False, resources=resources)
    try:
        for finished in as_completed(futures, loop=client.loop).batches():
            yield from client.gather(finished)  # one round trip for all that are ready
    except KilledWorker as error:
        raise DrpipeError(
            "Dask workers keep dying on one batch, most likely out of memory. "
            "Use fewer workers (DRPIPE_WORKERS) or give each more memory, and run the command "
            "again; finished batches are kept."
        ) from error
    finally:
        client.cancel([future for future in futures if not future.done()])
