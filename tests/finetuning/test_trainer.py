import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from upath import UPath

from drpipe.finetuning import network_trainer, trainer
from drpipe.finetuning.checkpoints import save_checkpoint
from drpipe.finetuning.data_loading import TrainingDataset
from drpipe.finetuning.muon import Muon
from drpipe.finetuning.network_trainer import Trainer
from drpipe.finetuning.sampling import sample_epoch
from drpipe.networks import architectures
from drpipe.networks.spec import Dense, FineTuned

SAMPLED_MUON = {
    "schedule": "trapezoid",
    "optimiser": "muon",
    "resample": 0.5,
    "learning_rate": 0.03,
}


def make_dataset(seed, informative=True):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 5, 128)
    x = (rng.normal(size=(128, 8)) + informative * (y[:, None] - 2)).astype(np.float32)
    return TrainingDataset(lambda rows, _: x[rows], y, np.ones(128, np.float32))


def train_epochs(run, training, validation):
    """Returns the validation loss of each new epoch."""
    start = len(run.losses)
    list(run.train_batches(training, validation))
    return run.losses[start:]


def make_trainer(path, **settings):
    torch.manual_seed(0)
    spec = Dense(input="x", width=32, **{"epochs": 8, "learning_rate": 0.01} | settings)
    return Trainer(architectures.build_network(spec, (8,), 5, None), spec, 0, UPath(path))


@pytest.mark.parametrize("loss", ["cross-entropy", "regression"])
@pytest.mark.parametrize("settings", [{}, {"schedule": "plateau"}, SAMPLED_MUON])
def test_loss_decreases_and_the_saved_network_predicts(tmp_path, loss, settings):
    run, test_dataset = make_trainer(tmp_path / "c", loss=loss, **settings), make_dataset(2)
    losses = train_epochs(run, make_dataset(0), make_dataset(1))
    assert min(losses) < 0.7 * losses[0]
    assert [point["images"] for point in run.learning_curve[:2]] == [128, 256]
    assert run.learning_curve[-1]["validation_qwk"] > 0.85
    network = architectures.load_network(
        run.spec, architectures.serialize_network(run.best_state, (8,), 5)
    )
    rows = network(torch.from_numpy(test_dataset.inputs(np.arange(128), 0))).detach().numpy()
    assert rows.shape == (128, 2 + 2 * 32)
    assert np.corrcoef(rows[:, 0], test_dataset.grades)[0, 1] > 0.9


class Killed(Exception):
    pass


def count_batches(run, limit=math.inf):
    """Returns a list that grows with each forward pass. The pass after `limit` is killed."""
    calls = []

    def record_call(*_):
        if len(calls) >= limit:
            raise Killed
        calls.append(None)

    run.network.register_forward_pre_hook(record_call)
    return calls


# An epoch has 4 training batches, then 4 validation batches.
@pytest.mark.usefixtures("cpu_only")
@pytest.mark.parametrize(("precision", "settings"), [("float32", SAMPLED_MUON), ("float16", {})])
@pytest.mark.parametrize("batch_count", [1, 4, 6, 8, 19, 23])
def test_resuming_repeats_no_batch_and_gives_the_same_weights(
    tmp_path, monkeypatch, batch_count, precision, settings
):
    monkeypatch.setenv("DRPIPE_PRECISION", precision)
    uninterrupted, data = (
        make_trainer(tmp_path / "uninterrupted", epochs=3, **settings),
        (make_dataset(0), make_dataset(1)),
    )
    train_epochs(uninterrupted, *data)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    count_batches(
        killed := make_trainer(tmp_path / "interrupted", epochs=3, **settings), batch_count
    )
    with pytest.raises(Killed):
        train_epochs(killed, *data)
    calls = count_batches(resumed := make_trainer(tmp_path / "interrupted", epochs=3, **settings))
    train_epochs(resumed, *data)
    assert len(calls) == 24 - batch_count
    assert resumed.learning_curve == uninterrupted.learning_curve
    torch.testing.assert_close(resumed.best_state, uninterrupted.best_state, atol=0, rtol=0)


@pytest.mark.usefixtures("cpu_only")
def test_checkpoints_are_less_than_five_minutes_apart(tmp_path, monkeypatch):
    calls, save_times = [], [0]
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: 50 * len(calls)))
    monkeypatch.setattr(trainer, "save_checkpoint", lambda *_: save_times.append(50 * len(calls)))
    calls = count_batches(run := make_trainer(tmp_path / "c", epochs=2, batch_size=8))
    train_epochs(run, make_dataset(0), make_dataset(1))
    assert 100 < min(np.diff(save_times)) <= max(np.diff([*save_times, 50 * len(calls)])) < 300


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    list((run := make_trainer(tmp_path / "c")).train_batches(make_dataset(0), make_dataset(1), 1))
    state = {
        "network": run.network.state_dict(),
        "optimiser": run.optimisers["optimiser"].state_dict(),
    }
    save_checkpoint(run.checkpoint_path, state | {"losses": run.losses, "best": run.best_state})
    assert len(train_epochs(make_trainer(tmp_path / "c"), make_dataset(0), make_dataset(1))) == 7


def test_float16_loss_scaling_prevents_gradient_underflow(tmp_path, monkeypatch):
    monkeypatch.setenv("DRPIPE_PRECISION", "float16")
    run, data = make_trainer(tmp_path / "c"), make_dataset(0)
    torch.nn.init.normal_(run.network.head.output.weight)
    run.train_epoch(replace(data, weights=data.weights * 1e-8), 0)
    assert run.network.head.hidden[0].weight.grad.any()


def test_a_corrupt_checkpoint_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    train_epochs(make_trainer(tmp_path / "c", epochs=2), make_dataset(0), make_dataset(1))
    assert make_trainer(tmp_path / "c").losses
    data = bytearray((tmp_path / "c").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "c").write_bytes(data)
    assert make_trainer(tmp_path / "c").losses == []


def test_training_stops_early_when_validation_loss_stalls(tmp_path):
    run = make_trainer(tmp_path / "c", epochs=50, patience=2)
    losses = train_epochs(run, make_dataset(0, False), make_dataset(1, False))
    assert len(losses) == np.argmin(losses) + 3 < 50


def test_out_of_memory_splits_the_batch_into_microbatches(tmp_path):
    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 8:
            raise torch.OutOfMemoryError

    run = make_trainer(tmp_path / "c", epochs=1)
    run.network.register_forward_pre_hook(limit_batch_size)
    assert len(train_epochs(run, make_dataset(0), make_dataset(1))) == 1
    assert run.microbatch_count == 4


@pytest.mark.parametrize(
    ("backbone", "stages", "expected_blocks"),
    [
        ("resnet18.a1_in1k", (), {"layer4.0", "layer4.1"}),
        ("resnet18.a1_in1k", (2, 3), {"layer3.0", "layer3.1"}),
        ("test_vit.r160_in1k", (3,), {"blocks.2", "blocks.3"}),
    ],
)
def test_partial_fine_tuning_trains_the_last_blocks_in_use(backbone, stages, expected_blocks):
    spec = FineTuned(backbone=backbone, stages=stages, depth=2, size=64)
    model = architectures.build_network(spec, (64, 64, 3), 5, None).trunk.model
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert {".".join(name.split(".")[:2]) for name in names} == expected_blocks


@pytest.mark.parametrize("loss", ["regression", "cross-entropy"])
def test_an_initialized_head_predicts_the_mean_grade(loss):
    network = architectures.build_network(Dense(input="x", loss=loss, width=999), (4,), 5, None)
    network.head.initialize_bias(torch.tensor([730.0, 70, 150, 30, 20]))
    assert network.eval()(torch.randn(3, 4))[:, 0].tolist() == pytest.approx([0.54] * 3, abs=0.01)


def test_without_early_stopping_the_last_weights_are_kept(tmp_path):
    run = make_trainer(tmp_path / "c", epochs=12, patience=1, early_stopping=False)
    losses = train_epochs(run, make_dataset(0, False), make_dataset(1, False))
    assert np.argmin(losses) < 10 < len(losses) == 12
    torch.testing.assert_close(run.best_state, run.network.state_dict())


def test_max_steps_reproduces_a_training_that_its_deadline_stopped(tmp_path, monkeypatch):
    data = make_dataset(0), make_dataset(1)
    calls = count_batches(stopped := make_trainer(tmp_path / "stopped", **SAMPLED_MUON))
    monkeypatch.setattr(network_trainer, "time", SimpleNamespace(monotonic=lambda: len(calls)))
    stopped.deadline = 10  # 4 training and 4 validation batches, then 2 more
    train_epochs(stopped, *data)
    assert (stopped.stopped_step, stopped.learning_curve[-1]["images"]) == (6, 6 * 32)
    train_epochs(repeated := make_trainer(tmp_path / "c", max_steps=6, **SAMPLED_MUON), *data)
    torch.testing.assert_close(repeated.best_state, stopped.best_state, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_epochs_draw_each_grade_by_its_share_and_its_images_evenly(seed):
    rng = np.random.default_rng(seed)
    grades = rng.choice(5, 500, p=[0.7, 0.1, 0.14, 0.03, 0.03])
    spec = Dense(input="x", epoch_size=int(rng.integers(50, 700)), resample=rng.random())
    epochs = [sample_epoch(grades, spec, epoch, seed) for epoch in range(7)]
    shares = np.bincount(grades) ** (1 - spec.resample)
    expected = min(500, spec.epoch_size) * shares / shares.sum()
    assert all(np.abs(np.bincount(grades[rows]) - expected).max() <= 1 for rows in epochs)
    draw_counts = np.bincount(np.concatenate(epochs), minlength=500)
    assert all(np.ptp(draw_counts[grades == grade]) <= 1 for grade in range(5))


def test_muon_agrees_with_torchs():
    torch.manual_seed(0)
    start = torch.randn(24, 40)
    actual, expected = (start.clone().requires_grad_() for _ in range(2))
    ours = Muon([actual], 0.1)
    ours.param_groups[0]["lr"] = 0.01
    reference = torch.optim.Muon([expected], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        actual.grad = expected.grad = torch.randn(24, 40)
        ours.step()
        reference.step()
    assert actual.dist(expected) < 0.05 * expected.dist(start)  # torch's works in bfloat16
