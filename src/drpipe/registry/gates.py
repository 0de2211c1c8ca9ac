"""Embeds the model that a recipe names as its quality gate."""

from upath import UPath

from drpipe.datasets.filter_kinds import DESCRIPTIONS
from drpipe.datasets.rows import load_catalog
from drpipe.errors import InputError
from drpipe.grading.model import Model
from drpipe.recipes.schema import Recipe
from drpipe.registry.archive import SUFFIX, open_model
from drpipe.registry.sanitization import sanitize_files
from drpipe.registry.versions import resolve_version
from drpipe.targets import GRADABILITY, TARGETS


def load_gate(workspace: UPath, reference: str) -> Model:
    """Sanitized as for export, because it is exported with every model that embeds it."""
    if reference.endswith(SUFFIX):
        gate = Model.from_files(open_model(workspace, reference)[1])
    else:
        gate = Model.from_files(sanitize_files(resolve_version(workspace, reference)))
    if (task := gate.grader.target.name) in TARGETS and task != GRADABILITY:
        raise InputError(
            f"quality_gate is {reference}, whose task is {task}: it would refuse diseased eyes. "
            f"Name a model trained with --target {GRADABILITY}."
        )
    if gate.gate:
        raise InputError(f"quality_gate is {reference}, which has a quality gate of its own.")
    return gate


def pin_gate(workspace: UPath, catalog_uri: str, recipe: Recipe) -> Recipe:
    """`recipe` with a validated gate, named by version: an alias may move during the run, and
    another gate makes another model."""
    if not (reference := recipe.quality_gate):
        return recipe
    if not reference.endswith(SUFFIX):
        reference = str(resolve_version(workspace, reference))
    kind = load_gate(workspace, reference).contrast_filter
    if kind and kind != (data_kind := load_catalog(catalog_uri).contrast_filter or kind):
        raise InputError(
            f"quality_gate is {reference}, which grades {DESCRIPTIONS[kind]} images, and these "
            f"are {DESCRIPTIONS[data_kind]}."
        )
    return recipe.model_copy(update={"quality_gate": reference})
