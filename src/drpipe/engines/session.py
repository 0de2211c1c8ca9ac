"""Dask and Ray for one flow run. Each starts when it is first needed, and both stop at the end."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from upath import UPath

from drpipe.compute import Batch, DataParallelism, Proposer, Result, Trial
from drpipe.engines import peers, ray_cluster
from drpipe.engines.s3_retries import extend_s3_retries
from drpipe.engines.settings import Settings, get_state_directory
from drpipe.progress import announce
from drpipe.storage import remove_directory
from drpipe.workspace import create_workspace, resolve_workspace

if TYPE_CHECKING:
    from drpipe.jobs.job import Job

TAIL_BATCHES_PER_WORKER = 12  # of a few seconds each; an idle Ray node costs memory and polling
_current_engines: ContextVar["Engines"] = ContextVar("engines")


def get_engines() -> "Engines":
    """The enclosing flow run's engines. Not a task argument, as they cannot be serialised."""
    return _current_engines.get()


def _inspect_device(_: None = None) -> tuple[str, str]:
    from drpipe.networks.devices import describe_device, get_precision

    return get_precision(), describe_device()


class Engines(ExitStack):
    def __init__(self, workspace: str) -> None:
        super().__init__()
        self.workspace, self.settings = resolve_workspace(workspace), Settings.from_environment()
        create_workspace(self.workspace)
        if self.workspace.protocol in ("s3", "s3a"):
            extend_s3_retries()
        self.jobs: dict[str, Job] = {}  # of this run; resolving one hashes its weights
        self.expects_search = False  # whether Ray will be needed after the next `map`
        self._data: Sequence[str] = ()
        self._dask_lifetime = self.enter_context(ExitStack())
        self.callback(_current_engines.reset, _current_engines.set(self))

    def create_output_directory(self) -> UPath:
        """For what one stage passes to the next. It is removed when the run ends."""
        directory = self.workspace / "candidates" / uuid.uuid4().hex
        self.callback(remove_directory, directory)
        return directory

    def check_cluster(self, data: Sequence[str], needs_ray: bool) -> None:
        """Joins external clusters now, so that an incompatible worker is named before any work."""
        self._data = data
        if self.settings.dask_address:
            _ = self.dask
        if self.settings.ray_address and needs_ray:
            _ = self._tune_directory

    @cached_property
    def dask(self) -> Any:
        from drpipe.engines import dask_cluster

        client = self._dask_lifetime.enter_context(dask_cluster.connect_dask(self.settings))
        if self.settings.dask_address:
            inspect_workers = partial(dask_cluster.inspect_workers, client)
            peers.require_compatible(inspect_workers, self.workspace, self._data)
        return client

    def release_dask(self) -> None:
        """Frees the workers' memory; they start again if more work comes."""
        self._dask_lifetime.close()
        self.__dict__.pop("dask", None)

    @cached_property
    def _tune_directory(self) -> UPath:
        scratch = self.enter_context(
            ray_cluster.connect_ray(self.settings, get_state_directory(self.workspace))
        )
        if scratch:
            return UPath(scratch)
        peers.require_compatible(ray_cluster.inspect_nodes, self.workspace, self._data)
        return self.workspace / "searches" / "tune"

    @cached_property
    def precision(self) -> str:
        """Also reports the device, since only a run that has networks asks for this."""
        if not self.settings.dask_address:
            precision, description = _inspect_device()
        elif precision_override := os.environ.get("DRPIPE_PRECISION"):
            return precision_override
        else:
            precision, description = next(self.map(_inspect_device, [None], gpu=True))
        announce(f"Device: {description}")
        return precision

    @cached_property
    def has_gpu(self) -> bool:
        if not self.settings.dask_address:
            from drpipe.networks.devices import count_gpus

            return count_gpus() > 0
        from drpipe.engines.dask_cluster import list_gpu_workers

        return bool(list_gpu_workers(self.dask))

    def count_workers(self, *, gpu: bool = False) -> int:
        from drpipe.engines.dask_cluster import list_gpu_workers

        count = (gpu and len(list_gpu_workers(self.dask))) or sum(self.dask.nthreads().values())
        return max(1, count)  # every worker may be restarting

    def map(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch], *, gpu: bool = False
    ) -> Iterator[Result]:
        from drpipe.engines.dask_cluster import run_batches

        function = peers.wrap_task(function)
        tail_count = self.expects_search and TAIL_BATCHES_PER_WORKER * self.count_workers()
        for done_count, result in enumerate(run_batches(self.dask, function, batches, gpu), 1):
            yield result
            if tail_count and len(batches) - done_count <= tail_count:
                _ = self._tune_directory  # Ray starts while the workers finish

    def tune(
        self,
        trial: Trial,
        shared: Any,
        proposer: Proposer,
        *,
        network: bool = False,
        memory_bytes: int = 0,
        parallelism: DataParallelism | None = None,
    ) -> None:
        if network and "dask" in self.__dict__:
            from drpipe.engines.dask_cluster import release_gpu_memory

            release_gpu_memory(self.dask)
        directory, trial = self._tune_directory, peers.wrap_task(trial)
        if parallelism:
            from drpipe.engines.train_driver import plan_cluster_group, run_data_parallel_trial

            count = self.settings.train_worker_count
            if plan_cluster_group(parallelism, count).worker_count > 1:
                run_data_parallel_trial(trial, shared, proposer, parallelism, count, directory)
                return
        from drpipe.engines.tune_driver import run_trials

        run_trials(trial, shared, proposer, network, memory_bytes, directory)
