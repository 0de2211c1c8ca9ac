"""Runs a search's trials on Ray Tune. Import it only after `ray_cluster.connect_ray`."""

import uuid
from functools import partial
from typing import Any

from ray import tune
from ray.tune.search import Searcher
from upath import UPath

from drpipe.compute import Config, Proposer, Trial
from drpipe.engines.ray_cluster import get_storage_options, list_worker_nodes, plan_network_trial
from drpipe.errors import DrpipeError


class _ProposerSearcher(Searcher):
    def __init__(self, proposer: Proposer) -> None:
        super().__init__(metric="score", mode="max")
        self.proposer = proposer
        self.running: dict[str, Config] = {}

    def suggest(self, trial_id: str) -> Any:
        if (config := self.proposer.ask()) is None:
            return Searcher.FINISHED if self.proposer.is_exhausted else None
        self.running[trial_id] = config
        return {"trial": config}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.proposer.step(self.running[trial_id], result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if result and not error:
            self.proposer.tell(self.running.pop(trial_id), result)

    def save(self, checkpoint_path: str) -> None:
        """The proposer keeps finished trials itself, without pickle."""


def _run_trial(trial: Trial, config: Config, shared: Any) -> None:
    for result in trial(config["trial"], shared):
        tune.report(result)


def _plan_resources(network: bool, memory_bytes: int) -> tuple[dict[str, float], int]:
    """The resources of one trial, and the maximum number of concurrent trials."""
    nodes = [node["Resources"] for node in list_worker_nodes()]
    if not network:
        memory = max(1, min(memory_bytes, int(max(node["memory"] for node in nodes))))
        slot_count = sum(min(node["CPU"], node["memory"] // memory) for node in nodes)
        return {"CPU": 1, "memory": memory}, int(slot_count)
    return plan_network_trial(nodes)


def run_trials(
    trial: Trial,
    shared: Any,
    proposer: Proposer,
    network: bool,
    memory_bytes: int,
    directory: UPath,
) -> None:
    resources, concurrency = _plan_resources(network, memory_bytes)
    searcher, name = _ProposerSearcher(proposer), uuid.uuid4().hex
    function = partial(_run_trial, trial)
    function.__name__ = "trial"  # type: ignore[attr-defined]
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(function, shared=shared), resources),
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=concurrency,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=name,
            failure_config=tune.FailureConfig(max_failures=2),
            verbose=0,
            **get_storage_options(directory),
        ),
    ).fit()
    directory.fs.rm((directory / name).path, recursive=True)
    for error in results.errors:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, DrpipeError | OSError):
            raise cause
        raise DrpipeError(f"A trial of the search failed, so nothing is registered: {cause!r}")
    if searcher.running or not proposer.is_exhausted:
        raise DrpipeError("The search was interrupted. Run the command again to resume it.")
