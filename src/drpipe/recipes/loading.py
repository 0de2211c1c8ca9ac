"""Recipes by name or from a file, with `extends` and `--set` applied."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic.json_schema import models_json_schema

from drpipe.errors import InputError
from drpipe.features.extractor import Extractor
from drpipe.imaging.augment import Augmentation
from drpipe.kinds import get_kind, list_kinds
from drpipe.networks.spec import OnImages, Registered
from drpipe.recipes.schema import METHOD_KEYS, Plan, Recipe

MAX_BYTES = 100_000
MAX_VALUES = 20_000  # after YAML's aliases are expanded


class _Loader(yaml.SafeLoader):
    """Also reads 1e-5 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def list_builtin_names() -> list[str]:
    entries = files("drpipe.recipes").iterdir()
    return sorted(e.name.removesuffix(".yaml") for e in entries if e.name.endswith(".yaml"))


def find_recipe(name: str, directory: Path = Path()) -> Path:
    if name in list_builtin_names():
        return Path(str(files("drpipe.recipes") / f"{name}.yaml"))
    if not (path := directory / Path(name).expanduser()).is_file():
        raise InputError(
            f"No recipe or file is named {name!r}. Give a YAML file, or one of: "
            f"{', '.join(list_builtin_names())}."
        )
    return path.resolve()


def _check_size(document: Any, source: str) -> Any:
    pending = [document]
    for _ in range(MAX_VALUES):
        if not pending:
            return document
        if isinstance(value := pending.pop(), dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)
    raise InputError(f"{source} holds over {MAX_VALUES:,} values, the limit for a recipe.")


def parse_yaml(text: bytes | str, source: str) -> Any:
    try:
        return _check_size(yaml.load(text, _Loader), source)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def _merge_documents(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge, null removes a key, and another `kind` starts afresh."""
    merged = {} if base.get("kind") != changes.get("kind", base.get("kind")) else dict(base)
    for key, value in changes.items():
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge_documents(merged[key], value)
        else:
            merged[key] = value
    return merged


def _change_recipe(document: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to the method removes the inherited `plans`, which would discard that change."""
    if changes.keys() & METHOD_KEYS:
        document = {key: value for key, value in document.items() if key != "plans"}
    return _merge_documents(document, changes)


def _read_document(path: Path, descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path in descendants:
        raise InputError(f"The recipe {path} extends itself. Remove an `extends` line.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a recipe.")
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a recipe. See `drpipe recipes show fast` for the form.")
    return _resolve_extends(document, path.parent, (*descendants, path))


def _resolve_extends(
    document: dict[str, Any], directory: Path, descendants: tuple[Path, ...]
) -> dict[str, Any]:
    if (parent := document.pop("extends", None)) is None:
        return document
    return _change_recipe(
        _read_document(find_recipe(str(parent), directory), descendants), document
    )


def _parse_overrides(overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    for entry in overrides:
        key, equals, text = entry.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as search.folds=3, not {entry!r}.")
        value = parse_yaml(text, f"--set {entry}")
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        yield value


def _list_known_keys() -> set[str]:
    schemas: list[Any] = [Recipe, *(get_kind(Extractor, kind) for kind in list_kinds(Extractor))]
    definitions = models_json_schema([(schema, "validation") for schema in schemas])[1]["$defs"]
    return {key for definition in definitions.values() for key in definition.get("properties", ())}


def _format_error(problem: Mapping[str, Any]) -> str:
    location = [str(part) for part in problem["loc"]]
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{'.'.join(location)}: {message}" if location else message
    close = difflib.get_close_matches(location[-1], _list_known_keys() - {location[-1]}, n=1)
    return f"unknown key {'.'.join(location)}" + (f" (did you mean {close[0]}?)" if close else "")


def format_errors(error: ValidationError) -> str:
    return "; ".join(map(_format_error, error.errors()))


def load_recipe(name: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a built-in recipe, the path of a YAML file, or a mapping with a file's keys."""
    if isinstance(name, Mapping):
        document = _resolve_extends(_check_size(dict(name), "The recipe"), Path(), ())
        name = get_short_name(name)
    else:
        document = _read_document(find_recipe(name))
    for change in _parse_overrides(overrides):
        document = _change_recipe(document, change)
    try:
        recipe = Recipe.model_validate(document)
    except ValidationError as error:
        raise InputError(
            f"Recipe {name}: {format_errors(error)}. `drpipe recipes show NAME` prints every key."
        ) from error
    if unknown := {plan.recipe for plan in recipe.plans} - {*list_builtin_names()}:
        raise InputError(f"Recipe {name}: plans name {min(unknown)!r}, which is not built in.")
    learns_from_images = any(
        isinstance(spec, OnImages | Registered) for spec in recipe.features.values()
    )
    # Detectors apply `downscale` alone.
    applied = Augmentation(downscale=recipe.augment.downscale if recipe.detectors else None)
    if recipe.augment != applied and not (recipe.copies or learns_from_images):
        raise InputError(
            f"Recipe {name}: `augment` has no effect on frozen features without `copies`. "
            "Set copies=1 or more, or remove `augment`."
        )
    return recipe


def apply_plan(recipe: Recipe, plan: Plan) -> Recipe:
    planned = load_recipe(plan.recipe, plan.overrides)
    changes = {key: getattr(planned, key) for key in METHOD_KEYS}
    return Recipe(**dict(recipe) | changes | {"plans": ()})


def list_variants(recipe: Recipe) -> list[Recipe]:
    """All that `recipe` may resolve to."""
    own = recipe.model_copy(update={"plans": ()})
    return [own, *(apply_plan(recipe, plan) for plan in recipe.plans)]


def get_short_name(recipe: str | Mapping[str, Any]) -> str:
    return "custom" if isinstance(recipe, Mapping) else Path(recipe).stem
