"""A version in an MLflow registry: its exported file, which this module loads without pickle."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.errors import DrpipeError, InputError
from drpipe.grading.model import Model
from drpipe.grading.predictor import Predictor
from drpipe.registry import archive, environment
from drpipe.registry.sanitization import sanitize_manifest
from drpipe.registry.versions import Version
from drpipe.spec import compute_digest

EXPERIMENT, IDENTITY_TAG, SQLITE_PREFIX = "drpipe", "drpipe.manifest", "sqlite:///"
# MLflow reserves `latest` and `v1`, `v2`, ..., and allows no dot.
ALIAS_PATTERN = re.compile(r"(?!latest$|v\d+$)[\w-]+", re.IGNORECASE)


@dataclass(frozen=True)
class _PyfuncModel:
    predictor: Predictor

    def predict(self, images: Any, params: Any = None) -> pd.DataFrame:
        """Takes paths, or a table that has them in its `image` column."""
        paths = images["image"] if isinstance(images, pd.DataFrame | dict) else images
        return self.predictor.predict(paths)


def _load_pyfunc(path: str) -> _PyfuncModel:
    """MLflow calls this by name."""
    return _PyfuncModel(Predictor(Model.from_files(archive.open_model(UPath(), path)[1])))


def _import_mlflow() -> Any:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # S3 clients that find no credentials would query the cloud's metadata address.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # not minutes, for a typo
    try:
        import mlflow.pyfunc
    except ImportError as error:
        raise InputError("MLflow is not installed. Install drpipe's `mlflow` extra.") from error
    return mlflow


def _ensure_experiment(client: Any, uri: str) -> str:
    if experiment := client.get_experiment_by_name(EXPERIMENT):
        return str(experiment.experiment_id)
    # A server sets the artifact location. With SQLite the default is the working directory.
    database = Path(uri.removeprefix(SQLITE_PREFIX)).resolve()
    artifact_uri = database.with_name(f"{database.stem}-artifacts").as_uri()
    return str(
        client.create_experiment(
            EXPERIMENT, artifact_uri if uri.startswith(SQLITE_PREFIX) else None
        )
    )


def _list_requirements(version: Version) -> list[str]:
    recipe = Model.from_files(version.read_files()).recipe
    kinds = [*map(type, recipe.features.values())]
    kinds += [entry.classifier_type for entry in recipe.classifiers.values()]
    names = {"drpipe", "mlflow-skinny", *environment.list_providing_distributions(kinds)}
    return environment.list_pinned_requirements(names)


def _create_model_version(mlflow: Any, client: Any, version: Version, uri: str, data: bytes) -> Any:
    manifest = sanitize_manifest(version.manifest)
    tags = {IDENTITY_TAG: compute_digest(manifest), "drpipe.version": str(version.number)}
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, f"model{archive.SUFFIX}")).write_bytes(data)
        wheel = environment.write_wheel(Path(scratch, "wheels"))
        mlflow.pyfunc.save_model(
            directory := str(Path(scratch, "model")),
            loader_module=__name__,
            data_path=str(file),
            # MLflow runs pip in the model's directory, so the relative path resolves.
            pip_requirements=[f"wheels/{wheel.name}", *_list_requirements(version)],
        )
        wheel.parent.rename(Path(directory, "wheels"))
        run = client.create_run(
            _ensure_experiment(client, uri), tags=tags, run_name=str(version)
        ).info
        client.log_artifacts(run.run_id, directory, "model")
    for key in ("recipe", "task", "basis"):
        client.log_param(run.run_id, key, manifest[key])
    for key, value in manifest["metrics"].items():
        if isinstance(value, int | float):
            client.log_metric(run.run_id, key, value)
    client.set_terminated(run.run_id)
    return client.create_model_version(version.name, f"{run.artifact_uri}/model", run.run_id, tags)


def export_to_mlflow(version: Version, aliases: list[str], uri: str) -> int:
    """Returns MLflow's number for the version. Exporting it again only moves its aliases."""
    if not uri.startswith((SQLITE_PREFIX, "http://", "https://")):
        raise InputError(f"--mlflow takes a server's URL or {SQLITE_PREFIX}FILE.db, not {uri!r}.")
    if invalid := [alias for alias in aliases if not ALIAS_PATTERN.fullmatch(alias)]:
        raise InputError(
            f"MLflow refuses the alias {invalid[0]!r} of {version}: it reserves `latest` and `v` "
            f"with a number, and allows no dot. Add --skip-alias {' --skip-alias '.join(invalid)}."
        )
    data = archive.build_archive(version)  # first: a refused version must leave nothing in MLflow
    mlflow, name = _import_mlflow(), version.name
    try:
        mlflow.set_tracking_uri(uri)  # saving a model must not open a default store here
        client = mlflow.MlflowClient(uri, uri)
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        identity = compute_digest(sanitize_manifest(version.manifest))
        matches = client.search_model_versions(
            f"name = '{name}' and tags.`{IDENTITY_TAG}` = '{identity}'"
        )
        exported = (
            matches[0] if matches else _create_model_version(mlflow, client, version, uri, data)
        )
        for alias in aliases:
            client.set_registered_model_alias(name, alias, exported.version)
    except mlflow.MlflowException as error:
        raise DrpipeError(f"MLflow did not take {version}: {error} Check --mlflow.") from error
    return int(exported.version)
