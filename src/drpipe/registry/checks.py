"""What a new run must have in common with the latest version of its model."""

from drpipe.errors import InputError
from drpipe.recipes.schema import Recipe
from drpipe.registry.versions import ModelRegistry
from drpipe.spec import compute_digest


def check_task(registry: ModelRegistry, target_name: str) -> None:
    """Also raises if an alias is damaged, which would otherwise stop the run at its promotion."""
    registry.get_aliases()
    registry.list_moves()
    if (task := registry.get_task()) and task != target_name:
        raise InputError(
            f"The model {registry.name} has the task {task}, and this run has {target_name}. "
            "Give this one another --name."
        )


def has_same_features(registry: ModelRegistry, recipe: Recipe) -> bool:
    """Whether `recipe` has the latest version's features, whose backbones are known to build."""
    latest, features = registry.get_latest(), recipe.model_dump(mode="json")["features"]
    return latest is not None and latest.manifest.get("features") == compute_digest(features)
