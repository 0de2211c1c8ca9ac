"""`python data_parallel_worker.py DIRECTORY`: trains on process groups of several sizes.

Each run leaves its weights in a subdirectory. Workers are forked, which saves their imports."""

import multiprocessing
import os
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # each optimiser would import it after the fork
from torch import distributed
from upath import UPath

from drpipe.finetuning import data_loading, network_trainer, network_trial, trainer
from drpipe.finetuning.network_trial import DataSplit, NetworkProblem, run_network_trial
from drpipe.imaging.augment import Augmentation
from drpipe.networks.spec import FineTuned
from drpipe.selection.trials import TrialStore

# Training batches of 8 and 7 rows give unequal parts, and a validation batch of 3 too few parts.
SPEC = FineTuned(
    backbone="test_resnet.r160_in1k",
    size=64,
    mask=False,
    replicas=4,
    batch_size=7,
    epochs=2,
    optimiser="muon",
    hidden=(16,),
)
GRADES = np.arange(22) % 5
PROBLEM = NetworkProblem(
    SPEC,
    (64, 64, 3),
    5,
    DataSplit(list(range(22)), GRADES),
    DataSplit([22, 23, 24], GRADES[:3]),
    None,
    Augmentation(),
    "weights",
    0,
    None,
)


def run_worker(directory, rank, worker_count, max_saves, is_late):
    def prepare_image(row, view, resolution):
        with (directory / f"rows-{rank}-of-{worker_count}").open("a") as log:
            print(row, file=log)
        return np.random.default_rng(row).integers(256, size=(64, 64, 3), dtype=np.uint8)

    def save_until_killed(*arguments):
        save_checkpoint(*arguments)
        if next(save_counter) == max_saves:
            os._exit(1)

    save_checkpoint, save_counter = trainer.save_checkpoint, count(1)
    trainer.save_checkpoint, trainer.CHECKPOINT_SECONDS = save_until_killed, 0
    network_trial.prepare_image = prepare_image
    data_loading.choose_worker_count = lambda *_: 0
    if is_late:  # only rank 0's clock is past the deadline
        network_trainer.time = SimpleNamespace(monotonic=lambda: 0 if rank else np.inf)
    if worker_count > 1:
        store = distributed.FileStore(str(directory / f"store-{worker_count}"), worker_count)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=worker_count)
    problem = replace(PROBLEM, store=TrialStore(UPath(directory)), max_seconds=1e6)
    list(run_network_trial({}, problem))
    if worker_count > 1:
        distributed.barrier()


def run_group(name, worker_count, max_saves=None, is_late=False):
    (directory := Path(sys.argv[1], name)).mkdir(exist_ok=True)
    workers = [
        multiprocessing.get_context("fork").Process(
            target=run_worker, args=(directory, rank, worker_count, max_saves, is_late), daemon=True
        )
        for rank in range(worker_count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(100)
        assert worker.exitcode == (1 if max_saves else 0), name


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
run_group("one", 1)
run_group("three", 3)
run_group("resumed", 2, max_saves=2)
run_group("resumed", 3, max_saves=3)
run_group("resumed", 1)
run_group("late-one", 1, is_late=True)
run_group("late-two", 2, is_late=True)
