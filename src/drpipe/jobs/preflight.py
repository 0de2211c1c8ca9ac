"""Quick checks before training, for errors that would otherwise occur after hours."""

import math
from collections.abc import Sequence
from contextlib import suppress

from upath import UPath

from drpipe.classifiers.balance import Balance
from drpipe.classifiers.probe import fit_probe
from drpipe.datasets.discovery import Listing, discover_images
from drpipe.datasets.options import DataOptions
from drpipe.datasets.splits import require_every_grade
from drpipe.features.extractor import Descriptor
from drpipe.networks.embedding import BackboneSpec
from drpipe.networks.weights import load_pretrained
from drpipe.recipes.schema import Range, Recipe
from drpipe.targets import TargetName

CHANNELS_PER_STAGE = 512  # the true number is unknown until the backbone is built


def check_data(paths: Sequence[str], options: DataOptions, task: TargetName | None) -> Listing:
    listing = discover_images(paths, options, task)
    require_every_grade(listing.images, listing.target)
    return listing


def check_classifiers(recipe: Recipe) -> None:
    """Fits plugins on random rows, with each value of each parameter, to find an unsavable one."""
    for entry in recipe.classifiers.values():
        if (kind := entry.classifier_type).__module__.startswith("drpipe."):
            continue  # covered by the contract test; a fit would import scikit-learn
        space = {k: [v.low, v.high] if isinstance(v, Range) else v for k, v in entry.space.items()}
        defaults = {key: values[0] for key, values in space.items()}
        changes = [{key: value} for key, values in space.items() for value in values[1:]]
        balance: Balance = "weights" if "weights" in entry.balance else "none"
        for change in {}, *changes:
            with suppress(ValueError):  # a parameter may need more rows or columns than the probe's
                fit_probe(kind(**defaults | change), balance)


def check_recipe(recipe: Recipe, workspace: UPath | None = None) -> None:
    check_classifiers(recipe)
    for spec in recipe.features.values():
        if isinstance(spec, BackboneSpec):
            load_pretrained(spec.backbone, spec.weights, workspace)


def check_backbones(
    recipe: Recipe, workspace: UPath | None = None, builtin: Recipe | None = None
) -> None:
    """Builds each backbone to detect invalid `stages` or `size`. That imports torch, so the
    features that are the same in `builtin` are skipped."""
    for name, spec in recipe.features.items():
        if isinstance(spec, BackboneSpec) and not (builtin and builtin.features.get(name) == spec):
            from drpipe.networks.backbones import load_backbone

            load_backbone(spec, load_pretrained(spec.backbone, spec.weights, workspace).read())


def estimate_feature_bytes(recipe: Recipe) -> int:
    """The approximate size of one image's features, including its augmented copies."""
    widths = (
        math.prod(spec.shape)
        if isinstance(spec, Descriptor)
        else CHANNELS_PER_STAGE * max(1, len(spec.stages)) * len(spec.pooling)
        for spec in recipe.features.values()
        if isinstance(spec, Descriptor | BackboneSpec)
    )
    return 4 * sum(widths) * (1 + recipe.copies)
