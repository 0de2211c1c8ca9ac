from itertools import count, islice

import numpy as np
import pytest
import torch
from upath import UPath

from drpipe.errors import InputError
from drpipe.finetuning import trainer
from drpipe.finetuning.detector_trainer import DetectorTrainer
from drpipe.finetuning.sampling import undersample_rows
from drpipe.networks.detectors import DetectorBank, OrdinalHead
from drpipe.networks.encoder import Encoder
from drpipe.networks.spec import Detectors

IMAGE_COUNT, CELL_COUNT, CHANNEL_COUNT, FOLD_COUNT = 400, 100, 16, 2
ROWS, ROW_FOLDS = np.arange(IMAGE_COUNT), np.arange(IMAGE_COUNT) % FOLD_COUNT


def make_cells():
    """An image of grade g has 2g outlier cells, along a direction that is not axis-aligned."""
    rng = np.random.default_rng(0)
    y, cells = (
        rng.integers(0, 3, IMAGE_COUNT),
        rng.normal(size=(IMAGE_COUNT, CELL_COUNT, CHANNEL_COUNT + 1)),
    )
    for image, grade in zip(cells, y, strict=True):
        image[: 2 * grade] += 1.3 * (-1) ** np.arange(CHANNEL_COUNT + 1)
    cells[..., :-1] += rng.normal(size=(IMAGE_COUNT, 1, 1))  # a per-image offset, like a camera's
    cells[..., -1] = 1
    return cells.astype(np.float32), y


def make_trainer(path, **settings):
    torch.manual_seed(0)
    settings = {"learning_rate": 0.02, "dropout": 0.1, "teams": 1, "folds": FOLD_COUNT} | settings
    spec = Detectors(backbone="unused", **settings)
    network = Encoder(torch.nn.Module(), spec.pooling)
    network.trunk.scan, network.head = DetectorBank(spec, CHANNEL_COUNT), OrdinalHead(spec, 3)
    return DetectorTrainer(network, spec, IMAGE_COUNT, 0, UPath(path))


def iterate_training(run, cells, y):
    return run.train(cells.__getitem__, y, np.ones(IMAGE_COUNT), ROW_FOLDS)


def predict_scores(run, cells):
    """For each image and fold."""
    run.network.eval().head.raw = False
    outputs = run.network(torch.from_numpy(cells).to(run.device)).detach().cpu()
    return outputs.numpy().reshape(IMAGE_COUNT, FOLD_COUNT, -1)[..., 0]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("in_memory", [IMAGE_COUNT, IMAGE_COUNT // 2])
def test_detectors_find_a_few_outlier_cells(tmp_path, monkeypatch, precision, in_memory):
    monkeypatch.setenv("DRPIPE_PRECISION", precision)
    run, (cells, y) = make_trainer(tmp_path / "c", in_memory=in_memory), make_cells()
    assert list(iterate_training(run, cells, y))[-1] == IMAGE_COUNT
    out_of_fold = predict_scores(run, cells)[ROWS, ROW_FOLDS]
    assert np.corrcoef(out_of_fold, y)[0, 1] > 0.85
    assert out_of_fold.mean() == pytest.approx(y.mean(), abs=0.1)


def test_labels_of_a_fold_do_not_affect_the_members_that_exclude_it(tmp_path):
    (cells, y), outputs = make_cells(), []
    for name, labels in {"true": y, "reversed": np.where(ROW_FOLDS == 0, 2 - y, y)}.items():
        list(iterate_training(run := make_trainer(tmp_path / name, epochs=3), cells, labels))
        outputs.append(predict_scores(run, cells))
    np.testing.assert_allclose(outputs[0][:, 0], outputs[1][:, 0], atol=1e-3)
    assert np.corrcoef(outputs[0][:, 1], outputs[1][:, 1])[0, 1] < 0


def test_cells_outside_the_retina_change_nothing(tmp_path):
    run, (cells, y) = make_trainer(tmp_path / "c", epochs=1), make_cells()
    cells[:, 50:, -1] = 0
    list(iterate_training(run, cells, y))
    before = predict_scores(run, cells)
    cells[:, 50:, :-1] *= -9
    np.testing.assert_allclose(predict_scores(run, cells), before, atol=1e-4)


def test_resuming_skips_finished_shards_and_gives_the_same_scores(tmp_path):
    (cells, y), settings = make_cells(), {"in_memory": 100, "epochs": 2}
    list(
        iterate_training(
            uninterrupted := make_trainer(tmp_path / "uninterrupted", **settings), cells, y
        )
    )
    list(islice(iterate_training(make_trainer(tmp_path / "interrupted", **settings), cells, y), 6))
    resumed = make_trainer(tmp_path / "interrupted", **settings)
    assert list(iterate_training(resumed, cells, y)) == [200, 264, 300, 364, 400]
    np.testing.assert_array_equal(
        predict_scores(resumed, cells), predict_scores(uninterrupted, cells)
    )


@pytest.mark.usefixtures("cpu_only")
@pytest.mark.parametrize("checkpoint_count", [1, 2, 4, 8, 9, 13])  # 2 chunks, then 6 batches
def test_a_run_killed_within_a_shard_reads_no_image_twice(tmp_path, monkeypatch, checkpoint_count):
    (cells, y), settings, rows_read = make_cells(), {"in_memory": 100, "epochs": 2}, []
    list(
        iterate_training(
            uninterrupted := make_trainer(tmp_path / "uninterrupted", **settings), cells, y
        )
    )
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)

    def read_cells(rows):
        rows_read.extend(rows)
        return cells[rows]

    killed, counter = make_trainer(tmp_path / "interrupted", **settings), count(1)
    checkpoint_if_due = killed._checkpoint_if_due

    def checkpoint_then_kill():
        checkpoint_if_due()
        if next(counter) == checkpoint_count:
            raise InterruptedError

    killed._checkpoint_if_due = checkpoint_then_kill
    with pytest.raises(InterruptedError):
        list(killed.train(read_cells, y, np.ones(IMAGE_COUNT), ROW_FOLDS))
    resumed = make_trainer(tmp_path / "interrupted", **settings)
    list(resumed.train(read_cells, y, np.ones(IMAGE_COUNT), ROW_FOLDS))
    assert sorted(rows_read) == list(ROWS)
    np.testing.assert_array_equal(
        predict_scores(resumed, cells), predict_scores(uninterrupted, cells)
    )
    assert {path.name for path in tmp_path.iterdir()} == {"uninterrupted", "interrupted"}


def test_validation_draws_a_curve_and_changes_no_weight(tmp_path):
    (cells, y), settings = make_cells(), {"in_memory": 200, "epochs": 4}
    list(iterate_training(plain := make_trainer(tmp_path / "plain", **settings), cells, y))
    validated = make_trainer(tmp_path / "validated", **settings)
    validation = [*torch.from_numpy(cells).split(64)], y
    list(validated.train(cells.__getitem__, y, np.ones(IMAGE_COUNT), ROW_FOLDS, validation))
    np.testing.assert_array_equal(predict_scores(validated, cells), predict_scores(plain, cells))
    first, *_, last = curve = validated.learning_curve
    assert [point["images"] for point in curve] == [*range(200, 1601, 200)]
    assert last["validation_qwk"] > max(0.8, first["validation_qwk"])


@pytest.mark.parametrize("seed", range(20))
def test_undersampling_limits_only_the_most_frequent_grades(seed):
    rng = np.random.default_rng(seed)
    grades, max_count = rng.choice(5, 500, p=rng.dirichlet(np.ones(5))), int(rng.integers(50, 600))
    rows = undersample_rows(grades, Detectors(backbone="vit", max_images=max_count), seed)
    assert len(set(rows)) == len(rows) == min(max_count, 500)
    available, kept = (np.bincount(values, minlength=5) for values in (grades, grades[rows]))
    assert ((kept == available) | (kept >= kept.max() - 1)).all()


@pytest.mark.parametrize(
    ("resample", "expected"), [(0, [160, 40, 10]), (0.5, [120, 60, 30]), (1, [70, 70, 70])]
)
def test_resample_sets_the_grade_shares_of_an_undersample(resample, expected):
    grades = np.repeat([0, 1, 2], [1600, 400, 100])
    rows = undersample_rows(grades, Detectors(backbone="vit", max_images=210, resample=resample), 0)
    assert np.bincount(grades[rows]).tolist() == expected


def test_divergence_is_an_error(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        list(
            iterate_training(
                make_trainer(tmp_path / "c", learning_rate=1e30, epochs=2), *make_cells()
            )
        )
