"""A workspace's features, catalogs and predictions as arrays and DataFrames."""

import io
import json
from typing import Any

import numpy as np
import pandas as pd
from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.datasets.catalog import Catalog
from drpipe.datasets.rows import select_graded
from drpipe.errors import InputError
from drpipe.evaluation.assessment import PRIVATE_FILES
from drpipe.extraction.blocks import add_derived_blocks
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.networks.spec import OUTPUT_WIDTH
from drpipe.networks.weights import Weights
from drpipe.recipes.schema import Recipe
from drpipe.registry.release import get_report_directory
from drpipe.registry.versions import resolve_version

IMAGE_COLUMNS = ["image", "patient", "eye", "label", "split", "group", "source", "sha256", "flags"]
CATALOG_COLUMNS = [*IMAGE_COLUMNS, "status", "reason", "width", "height"]
TEXT_COLUMNS = ["image", "source", "patient", "eye", "status", "reason", "flags"]


def load_embeddings(
    workspace: UPath,
    catalog_uri: str,
    recipe: dict[str, Any],
    precision: str,
    weight_hashes: dict[str, str],
) -> tuple[np.ndarray, pd.DataFrame]:
    weights = {
        name: Weights.in_workspace(workspace, sha256) for name, sha256 in weight_hashes.items()
    }
    job = Job(workspace, catalog_uri, Recipe(**recipe), precision, weights)
    rows = select_graded(job.rows).reset_index(drop=True)
    blocks = add_derived_blocks(cached_features.load_blocks(job, rows), job.recipe, weights)
    parts = {
        name: blocks[name][:, OUTPUT_WIDTH * (name in job.recipe.learned) :]
        for name in job.recipe.features
    }
    ends = np.cumsum([part.shape[1] for part in parts.values()]).tolist()
    table = rows[IMAGE_COLUMNS].copy()
    table.attrs["columns"] = dict(zip(parts, zip([0, *ends], ends, strict=False), strict=True))
    return np.concatenate(list(parts.values()), axis=1), table


def read_catalog(workspace: UPath, reference: str) -> pd.DataFrame:
    """`reference` is a catalog's path, or a registered model."""
    if not reference.endswith(".parquet"):
        lineage = json.loads(resolve_version(workspace, reference).read_files()[LINEAGE])
        if "catalog" not in lineage:
            raise InputError(f"{reference} was imported, and so has no catalog.")
        reference = str(workspace / lineage["catalog"])
    images = Catalog.load(reference).images
    return images.assign(label=images["grade"].astype("Int64").where(images["grade"] >= 0))[
        CATALOG_COLUMNS
    ]


def read_predictions(workspace: UPath, reference: str) -> pd.DataFrame:
    version = resolve_version(workspace, reference)
    if not (
        path := get_report_directory(workspace, version) / PRIVATE_FILES["predictions"]
    ).exists():
        raise InputError(f"The predictions of {version} were deleted from {path}.")
    types = dict.fromkeys(["grade", "patient_grade"], "Int64")
    types |= dict.fromkeys(["referable", "patient_referable"], "boolean")
    table = pd.read_csv(
        io.BytesIO(path.read_bytes()),
        dtype=types | dict.fromkeys(TEXT_COLUMNS, "str"),
        keep_default_na=False,
        na_values=[""],
    )
    # Removes the apostrophe that protects spreadsheets from formulas.
    text = table[TEXT_COLUMNS].fillna("").replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    return table.assign(**text)
