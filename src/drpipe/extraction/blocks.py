"""A recipe's features by name, and the columns of them that a classifier reads."""

from collections.abc import Mapping

import numpy as np

from drpipe.classifiers.classifier import ClassifierConfig
from drpipe.extraction.pipeline import Extraction
from drpipe.features.extractor import View
from drpipe.networks.runtime import get_runner
from drpipe.networks.spec import OUTPUT_WIDTH, OnFeatures
from drpipe.networks.weights import Weights
from drpipe.recipes.schema import Recipe

Blocks = dict[str, np.ndarray]


def build_extractions(
    recipe: Recipe, weights: Mapping[str, Weights], precision: str, resolution: int | None
) -> dict[str, Extraction]:
    """For the features computed directly from a crop. A learned one needs an entry in `weights`."""
    return {
        name: Extraction(spec, weights.get(name), precision, resolution=resolution)
        for name, spec in recipe.features.items()
        if isinstance(spec, View) and (name in weights or name not in recipe.learned)
    }


def add_derived_blocks(
    blocks: Blocks, recipe: Recipe, weights: Mapping[str, Weights], folds: Blocks | None = None
) -> Blocks:
    """Adds the outputs of networks that read other features, which are too cheap to cache, and
    averages the detectors' outputs over folds. For training images, pass `folds` to select each
    image's out-of-fold output instead, where its fold is not -1."""
    blocks = dict(blocks)
    for name, detectors in recipe.detectors.items():
        by_fold = np.stack(np.split(blocks[name], detectors.folds, axis=1))
        blocks[name] = by_fold.mean(0)
        if folds:
            rows = np.flatnonzero(folds[name] >= 0)
            blocks[name][rows] = by_fold[folds[name][rows], rows]
        blocks[name][:, 1] = np.rint(blocks[name][:, 0])
    for name, spec in recipe.features.items():
        if isinstance(spec, OnFeatures):
            blocks[name] = get_runner(spec, weights[name], "float32").transform(blocks[spec.input])
    return blocks


def select_inputs(blocks: Blocks, config: ClassifierConfig, recipe: Recipe) -> list[np.ndarray]:
    columns = (
        slice(OUTPUT_WIDTH)
        if config.build_classifier().reads_network_output
        else slice(OUTPUT_WIDTH, None)
    )
    return [
        blocks[name][:, columns] if name in recipe.learned else blocks[name]
        for name in config.inputs
    ]
