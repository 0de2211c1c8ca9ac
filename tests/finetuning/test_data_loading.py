import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from drpipe.finetuning import data_loading
from drpipe.finetuning.data_loading import TrainingDataset, choose_worker_count
from drpipe.finetuning.network_trial import DataSplit, NetworkProblem
from drpipe.imaging.augment import Augmentation
from drpipe.imaging.preprocess import preprocess_image
from drpipe.networks.devices import get_device
from drpipe.networks.spec import FineTuned

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
STRONG = Augmentation(rotate=180, flip="both", zoom=0.2, crop=0.1, shear=0.2, colour=0.3)


def test_workers_load_batches_in_order_and_preserve_the_rng_state():
    def load_inputs(rows, epoch):
        return np.array([[row, epoch, os.getpid()] for row in rows])

    dataset = TrainingDataset(load_inputs, np.arange(6), np.ones(6), 2)
    rng_state = torch.get_rng_state()
    for epoch in range(2):
        order = np.random.default_rng(epoch).permutation(6)
        batches = dataset.load_batches([(rows, epoch) for rows in np.split(order, 3)], CPU)
        inputs, grades, _ = map(torch.cat, zip(*batches, strict=True))
        assert inputs[:, :2].tolist() == [[row, epoch] for row in order]
        assert grades.tolist() == order.tolist()
        assert len({*inputs[:, 2].tolist()} - {os.getpid()}) == 2
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("device", "free_megabytes", "expected"),
    [(CUDA, 8000, 15), (CPU, 8000, 4), (CUDA, 400, 4), (CUDA, 64, 0)],
)
def test_the_worker_count_fits_the_cores_and_shared_memory(
    monkeypatch, tmp_path, device, free_megabytes, expected
):
    usage = SimpleNamespace(free=free_megabytes * 10**6)
    monkeypatch.setattr(data_loading, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert choose_worker_count(25 * 10**6, device) == expected


@pytest.mark.parametrize("enhance", [(), ("clahe",)])
@pytest.mark.parametrize(
    "augmentation", [Augmentation(), Augmentation(flip="both", downscale=64), STRONG]
)
def test_batch_augmentation_matches_opencv(synthetic, augmentation, enhance):
    paths = sorted((synthetic / "images").iterdir())[:6]
    crops = [preprocess_image(path.read_bytes())[0] for path in paths]
    split = DataSplit(crops, np.zeros(6, np.int64))
    spec = FineTuned(backbone="unused", size=128, enhance=enhance)
    problem = NetworkProblem(
        spec, (128, 128, 3), 5, split, None, None, augmentation, "none", 0, None
    )
    datasets = (problem.build_dataset(split, 6, device) for device in (CPU, CUDA))
    expected, actual = (
        next(d.load_batches([(np.arange(6), 3)], get_device()))[0] for d in datasets
    )
    assert actual.dtype == torch.uint8
    difference = (actual.float() - expected).abs()
    assert difference[..., :3].mean() < 0.1
    assert difference[..., :3].max() <= 6  # OpenCV 4 interpolates at 1/32 of a pixel
    assert difference[..., 3].mean() < 0.02  # the mask, along the retina's edge
