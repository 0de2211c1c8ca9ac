"""An epoch of the fine-tuning recipe beside a plain float32 loop over the whole timm model."""

import tempfile
from collections.abc import Callable

import numpy as np
import torch
from upath import UPath

from benchmarks import inputs
from benchmarks.embeddings import GPU, TimmBaseline
from benchmarks.harness import Bench, run_in_subprocess
from drpipe.engines.environment import KEEP_MEMORY
from drpipe.finetuning.data_loading import TrainingDataset
from drpipe.finetuning.network_trainer import Trainer
from drpipe.networks import architectures
from drpipe.networks.devices import get_device
from drpipe.networks.weights import load_pretrained
from drpipe.recipes.loading import load_recipe

RECIPE, GRADE_COUNT = "fine-tuned-gpu" if GPU else "fine-tuned", 5
SPEC = load_recipe(RECIPE).features["network"]
IMAGE_COUNT = 1024 if GPU else 64


def _generate_grades(images: np.ndarray) -> np.ndarray:
    return np.arange(len(images)) % GRADE_COUNT


def prepare_drpipe(file: str) -> Callable[[], float]:
    images, weights = np.load(file), load_pretrained(SPEC.backbone, None).read()
    network = architectures.build_network(SPEC, images.shape[1:], GRADE_COUNT, weights)
    trainer = Trainer(network, SPEC, 0, UPath(tempfile.gettempdir(), "never written"))
    dataset = TrainingDataset(
        lambda rows, _: images[rows], _generate_grades(images), np.ones(len(images), "f")
    )
    epochs = iter(range(SPEC.epochs))
    return lambda: trainer.train_epoch(dataset, next(epochs))


def prepare_timm(file: str) -> Callable[[], float]:
    images, loader = np.load(file), TimmBaseline(SPEC.backbone)
    loader.model.reset_classifier(1)
    # As drpipe's head does, it starts at the mean grade.
    torch.nn.init.zeros_((head := loader.model.get_classifier()).weight)
    torch.nn.init.constant_(head.bias, (GRADE_COUNT - 1) / 2)
    model = loader.model.to(get_device()).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    targets = torch.from_numpy(_generate_grades(images)).float().split(SPEC.batch_size)
    batches = list(zip(loader.pixels(images).split(SPEC.batch_size), targets, strict=True))

    def train_epoch() -> float:
        losses = []
        for pixels, grades in batches:
            optimiser.zero_grad()
            loss = torch.nn.functional.mse_loss(
                model(pixels.to(get_device()))[:, 0], grades.to(get_device())
            )
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return float(np.mean(losses))

    return train_epoch


def run(bench: Bench) -> None:
    crops, file = inputs.load_crops(bench, SPEC.size), bench.directory / "crops.npy"
    np.save(file, [crops[index % len(crops)] for index in range(IMAGE_COUNT)])
    with (
        run_in_subprocess("fine_tuning.prepare_drpipe", file, **KEEP_MEMORY) as our_work,
        run_in_subprocess("fine_tuning.prepare_timm", file) as peer_work,
    ):
        ours, peer = bench.time_alternately({"ours": our_work, "plain": peer_work}).values()
    # The heads differ, so the losses cannot be equal; both must be below that of guessing.
    learned = max(ours.result, peer.result) < np.var(range(GRADE_COUNT))
    check = f"losses {ours.result:.2f} and {peer.result:.2f}", learned
    bench.report(f"{RECIPE}, {IMAGE_COUNT} images at {SPEC.size} px", ours, peer, 2, check)
