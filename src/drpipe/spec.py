"""The base of every validated setting, and stable digests of settings."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from drpipe.errors import InputError


@cache
def _list_tuple_fields(schema: type[BaseModel]) -> list[str]:
    return [
        key for key, field in schema.model_fields.items() if get_origin(field.annotation) is tuple
    ]


def optional_field(default: Any, **constraints: Any) -> Any:
    """A field that dumps omit at its default, so that it changes no other spec's cache key."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class Spec(BaseModel):
    """Immutable, and strict about unknown keys, so that a typo is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _wrap_scalars(cls, values: Any) -> Any:
        """`enhance: clahe` means `enhance: [clahe]`."""
        if not isinstance(values, dict):
            return values
        return values | {
            key: (values[key],)
            for key in _list_tuple_fields(cls)
            if isinstance(values.get(key), str | int | float)
        }


Parsed = TypeVar("Parsed", bound=Spec)


def parse_options(schema: type[Parsed], options: Mapping[str, Any]) -> Parsed:
    """Options as a user gave them; None means not given."""
    values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    try:
        return schema(**{key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"The option {problem['loc'][0]} is wrong. {problem['msg']}.") from error


def compute_digest(*parts: Any) -> str:
    """A short hash of JSON values and specs that changes whenever any of them does."""
    text = json.dumps(parts, sort_keys=True, default=lambda spec: spec.model_dump(mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]
