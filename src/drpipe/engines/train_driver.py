"""Runs one trial on several workers with Ray Train. Import it only after `connect_ray`."""

import os
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from upath import UPath

from drpipe.compute import Config, DataParallelism, Proposer, Trial
from drpipe.engines.ray_cluster import get_storage_options, list_worker_nodes
from drpipe.engines.train_plan import GroupPlan, plan_group
from drpipe.errors import DrpipeError
from drpipe.progress import announce
from drpipe.storage import remove_directory

MAX_GROUP_FAILURES = 3  # after which one worker continues the trial
MAX_SINGLE_WORKER_FAILURES = 2
POLL_SECONDS = 1.0
TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


def plan_cluster_group(parallelism: DataParallelism, requested_count: int | None) -> GroupPlan:
    nodes = [node["Resources"] for node in list_worker_nodes()]
    return plan_group(nodes, parallelism, requested_count)


def _run_worker(trial: Trial, config: Config, shared: Any, uses_gpu: bool, supervisor: Any) -> None:
    from drpipe.engines.process_group import join_process_group

    with join_process_group(uses_gpu) as rank:
        for result in trial(config, shared):
            if rank == 0:
                ray.get(supervisor.add_result.remote(result))


class _Supervisor:
    """An actor that calls Ray Train's blocking `fit`, and buffers rank 0's results for the driver.
    Ray Train's controller and workers end with it."""

    def __init__(self) -> None:
        self.results: list[dict[str, Any]] = []

    def add_result(self, result: dict[str, Any]) -> None:
        self.results.append(result)

    def pop_results(self) -> list[dict[str, Any]]:
        return [self.results.pop(0) for _ in range(len(self.results))]

    def run_workers(self, function: Any, plan: GroupPlan, directory: UPath) -> list[BaseException]:
        """Returns the errors of a failed run."""
        os.environ.update(TRAIN_ENVIRONMENT)
        from ray import train
        from ray.train.v2._internal.callbacks.placement_group_callback import (
            PlacementGroupCleanerCallback,
        )
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        class Trainer(DataParallelTrainer):
            def _create_default_callbacks(self) -> list[Any]:
                """The cleaner needs Ray's dashboard; without it, its detached actor never exits."""
                callbacks = super()._create_default_callbacks()
                return [c for c in callbacks if not isinstance(c, PlacementGroupCleanerCallback)]

        # The driver restarts a group, since it must be planned for the nodes that remain. A single
        # worker waits for resources without a limit, as a Tune trial does.
        failure_config = train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
        if plan.worker_count == 1:
            failure_config = train.FailureConfig(max_failures=MAX_SINGLE_WORKER_FAILURES)
        try:
            Trainer(
                lambda: function(),
                scaling_config=train.ScalingConfig(
                    num_workers=plan.worker_count,
                    use_gpu="GPU" in plan.resources,
                    resources_per_worker=plan.resources,
                ),
                run_config=train.RunConfig(
                    name=directory.name,
                    failure_config=failure_config,
                    worker_runtime_env={"env_vars": plan.environment},
                    **get_storage_options(directory.parent),
                ),
            ).fit()
        except train.TrainingFailedError as error:
            return list(getattr(error, "worker_failures", {}).values()) or [error]
        return []


def _run_group(
    function: Callable[..., None],
    plan: GroupPlan,
    directory: UPath,
    on_result: Callable[[dict[str, Any]], None],
) -> list[BaseException]:
    """Returns the errors of a failed run."""
    affinity = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor_type = ray.remote(num_cpus=0, max_concurrency=2)(_Supervisor)
    supervisor = actor_type.options(scheduling_strategy=affinity).remote()
    try:
        function = partial(function, "GPU" in plan.resources, supervisor)
        errors, is_finished = supervisor.run_workers.remote(function, plan, directory), False
        while not is_finished:
            is_finished = bool(ray.wait([errors], timeout=POLL_SECONDS)[0])
            for result in ray.get(supervisor.pop_results.remote()):
                on_result(result)
        return ray.get(errors)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, OSError):
            raise cause from None
        raise DrpipeError(
            f"Ray Train failed: {cause!r}. Run the command again to resume."
        ) from None
    finally:
        ray.kill(supervisor)


def run_data_parallel_trial(
    trial: Trial,
    shared: Any,
    proposer: Proposer,
    parallelism: DataParallelism,
    requested_count: int | None,
    directory: UPath,
) -> None:
    """Runs `proposer`'s only configuration. After a failure it resumes from its checkpoint."""
    if (config := proposer.ask()) is None:
        return
    function, last_result = partial(_run_worker, trial, config, shared), {}

    def record_result(result: dict[str, Any]) -> None:
        nonlocal last_result
        proposer.step(config, last_result := result)

    for attempt in range(1, MAX_GROUP_FAILURES + 2):
        plan = plan_cluster_group(parallelism, requested_count)
        announce(f"Ray Train workers: {plan.worker_count}")
        run_directory = directory / uuid.uuid4().hex
        errors = _run_group(function, plan, run_directory, record_result)
        remove_directory(run_directory)
        if not errors:
            proposer.tell(config, last_result)
            return
        for error in errors:
            if isinstance(error, DrpipeError) or (
                isinstance(error, OSError) and plan.worker_count == 1
            ):
                raise error
        if plan.worker_count == 1:
            raise DrpipeError(f"Training failed, so nothing is registered: {errors[0]!r}")
        announce(f"Training resumes from its checkpoint after an error: {errors[0]!r:.300}")
        # Only a single worker can split a batch into microbatches.
        is_out_of_memory = any(type(error).__name__ == "OutOfMemoryError" for error in errors)
        if is_out_of_memory or attempt == MAX_GROUP_FAILURES:
            requested_count = 1
