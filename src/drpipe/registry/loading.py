"""Predictors from model references: MODEL, MODEL@ALIAS, MODEL:VERSION or an exported file."""

import os
from collections.abc import Iterable

from upath import UPath

from drpipe.errors import InputError
from drpipe.grading.model import Model
from drpipe.grading.predictor import BasePredictor, PathLike, Predictor, PredictorGroup
from drpipe.registry.archive import open_model

References = PathLike | Iterable[PathLike]


def list_references(models: References) -> list[str]:
    references = [models] if isinstance(models, str | os.PathLike) else list(models)
    if not references:
        raise InputError("`model` is empty. Name at least one model.")
    return [os.fspath(reference) for reference in references]


def load_predictor(workspace: UPath, models: References) -> BasePredictor:
    predictors, names = [], []
    for reference in list_references(models):
        manifest, files = open_model(workspace, reference)
        title = f"{manifest['name']}:{manifest['version']}"
        predictors.append(Predictor(Model.from_files(files), title))
        names.append(manifest["name"])
    if len(predictors) == 1:
        return predictors[0]
    labels = [
        name if names.count(name) == 1 else predictor.title
        for name, predictor in zip(names, predictors, strict=True)
    ]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"Two of the models are {repeated[0]}. Name each version once.")
    return PredictorGroup(predictors, labels)
