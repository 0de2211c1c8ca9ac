"""`python ray_train_driver.py WORKSPACE CATALOG OVERRIDE...`: trains on 2 workers, then on 1."""

import shutil
import sys
from dataclasses import replace

import psutil

from drpipe.compute import InlineCompute
from drpipe.engines.session import Engines
from drpipe.finetuning import training
from drpipe.progress import listen_for_progress
from drpipe.recipes.loading import load_recipe
from drpipe.registry.reuse import resolve_job

workspace, catalog, *overrides = sys.argv[1:]
updates, addresses = [], set()


def run_observed_trial(config, problem):
    """Saves after every batch. Rank 1 of the first group kills itself in the second epoch."""
    from drpipe.finetuning import collectives, network_trial, trainer

    trainer.CHECKPOINT_SECONDS = network_trial.REPORT_SECONDS = 0
    marker = problem.store.directory / "killed"
    for result in network_trial.run_network_trial(config, problem):
        if collectives.get_rank() == 1 and result["epochs"] > 1.2 and not marker.exists():
            marker.touch()
            psutil.Process().kill()
        yield result


def record_update(update):
    updates.append(update)
    if update.unit and update.done:
        for process in psutil.Process().children(recursive=True):
            try:
                connections = process.net_connections()
            except psutil.NoSuchProcess:
                continue
            addresses.update(end.ip for c in connections for end in (c.laddr, c.raddr) if end)


training.run_network_trial = run_observed_trial
with Engines(workspace) as engines:
    recipe, inline = load_recipe("fine-tuned", overrides), InlineCompute("float32")
    job = resolve_job(engines.workspace, catalog, recipe, inline, engines.create_output_directory)
    engines.map, engines.count_workers = inline.map, inline.count_workers
    engines.settings = replace(engines.settings, train_worker_count=2)
    with listen_for_progress(record_update):
        actual = training.train_networks(job, engines)
    shutil.rmtree(engines.workspace / "networks")
    engines.settings = replace(engines.settings, train_worker_count=None)
    expected = training.train_networks(job, engines)

assert actual.weights["network"].sha256 == expected.weights["network"].sha256
assert actual.learning_curves == expected.learning_curves
messages = [update.stage for update in updates if not update.unit]
assert messages[::2] == ["Ray Train workers: 2"] * 2, messages
counts = [update.done for update in updates if update.unit]
assert counts == sorted(counts) and len(set(counts)) > 5, counts  # it did not start again
assert "127.0.0.1" in addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, addresses
