"""The CUDA paths, against the CPU's results."""

import numpy as np
import pytest
import torch
from upath import UPath

from drpipe.engines import dask_cluster
from drpipe.engines.settings import Settings
from drpipe.extraction.pipeline import Extraction
from drpipe.finetuning import trainer
from drpipe.finetuning.data_loading import TrainingDataset
from drpipe.finetuning.network_trainer import Trainer
from drpipe.imaging.preprocess import preprocess_image
from drpipe.networks import architectures, weights
from drpipe.networks.devices import count_gpus
from drpipe.networks.embedding import Embedding
from drpipe.networks.runtime import release_networks
from drpipe.networks.spec import Dense

pytestmark = pytest.mark.skipif(not count_gpus(), reason="needs a GPU")
MOBILENET = "mobilenetv2_100.ra_in1k"


@pytest.fixture(scope="module")
def crops(synthetic):
    paths = sorted((synthetic / "images").iterdir())[:4]
    return [preprocess_image(path.read_bytes())[0] for path in paths]


def make_extraction(precision):
    return Extraction(
        Embedding(backbone=MOBILENET), weights.load_pretrained(MOBILENET, None), precision
    )


def make_dataset(row_count=130):
    """Batches of 33 and of 32 rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 5, row_count)
    x = (rng.normal(size=(row_count, 8)) + y[:, None] - 2).astype(np.float32)
    return TrainingDataset(lambda rows, _: x[rows], y, np.ones(row_count, np.float32))


def make_trainer(path):
    torch.manual_seed(0)
    spec = Dense(input="x", width=32, epochs=4, learning_rate=0.01)
    return Trainer(architectures.build_network(spec, (8,), 5, None), spec, 0, UPath(path))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_embeddings_agree_with_the_cpus(crops, monkeypatch, precision):
    actual = make_extraction(precision).run(crops)
    release_networks()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    expected = make_extraction("float32").run(crops)
    release_networks()
    assert torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected)).min() > 0.995


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_training_lowers_the_loss(tmp_path, monkeypatch, precision):
    monkeypatch.setenv("DRPIPE_PRECISION", precision)
    list((run := make_trainer(tmp_path / "c")).train_batches(make_dataset(), make_dataset()))
    assert run.losses[-1] < 0.7 * run.losses[0]


def test_resuming_within_an_epoch_gives_the_same_weights(tmp_path, monkeypatch):
    uninterrupted, dataset = make_trainer(tmp_path / "uninterrupted"), make_dataset()
    list(uninterrupted.train_batches(dataset, dataset))
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    killed = make_trainer(tmp_path / "interrupted")

    def load_until_killed(rows, epoch):
        if epoch == 1 and len(killed.training_losses) == 2:
            raise InterruptedError
        return dataset.inputs(rows, epoch)

    failing = TrainingDataset(load_until_killed, dataset.grades, dataset.weights)
    with pytest.raises(InterruptedError):
        list(killed.train_batches(failing, dataset))
    resumed = make_trainer(tmp_path / "interrupted")
    assert len(list(resumed.train_batches(dataset, dataset))) == 10
    torch.testing.assert_close(resumed.best_state, uninterrupted.best_state, check_device=False)


def test_dask_workers_release_their_gpu_memory(crops):
    with dask_cluster.connect_dask(Settings(None, None, 2)) as client:

        def get_reserved_bytes():
            return sum(client.run(lambda: torch.cuda.memory_reserved()).values())

        list(dask_cluster.run_batches(client, make_extraction("float32").run, [crops * 64], True))
        reserved_bytes = get_reserved_bytes()
        dask_cluster.release_gpu_memory(client)
        assert get_reserved_bytes() < reserved_bytes / 10
