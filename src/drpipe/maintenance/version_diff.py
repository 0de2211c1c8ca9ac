"""What differs between two registered versions: data, recipe, environment and results."""

import json
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.bundle import LINEAGE
from drpipe.datasets.catalog import Catalog
from drpipe.datasets.rows import select_graded
from drpipe.errors import DrpipeError, InputError
from drpipe.evaluation.comparison import run_paired_test
from drpipe.evaluation.metrics import compute_headline_metrics
from drpipe.notebook import read_predictions
from drpipe.registry.changes import count_differences, load_version_catalog
from drpipe.registry.versions import Version

ENVIRONMENT_KEYS = ("python", "precision", "packages")


def _diff_documents(first: Any, second: Any, path: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """The differing leaves, with keys as `--set` takes them. A missing value is None."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if first == second else [{"key": ".".join(path), "from": first, "to": second}]
    return [
        change
        for key in first | second
        for change in _diff_documents(first.get(key), second.get(key), (*path, key))
    ]


def _read_outcomes(workspace: UPath, version: Version, catalog: Catalog) -> pd.DataFrame:
    """The stored out-of-sample results, indexed by content hash so that files may move."""
    images = catalog.images[["source", "image", "sha256", "group"]]
    outcomes = read_predictions(workspace, str(version)).merge(images, on=["source", "image"])
    return outcomes.drop_duplicates("sha256").set_index("sha256", drop=False).rename_axis(None)


def _compare_results(
    workspace: UPath, versions: tuple[Version, Version], catalogs: list[Catalog]
) -> dict[str, Any]:
    if catalogs[0].target != (target := catalogs[1].target):
        raise InputError("The versions have different tasks.")
    first, second = map(_read_outcomes, (workspace, workspace), versions, catalogs)
    shared = select_graded(first).index.intersection(select_graded(second).index)
    if shared.empty:
        raise InputError("The versions share no test image. Run `drpipe evaluate` on each.")
    second = second.loc[shared]
    # The second version's labels and patients apply to both, so that only the models differ.
    first = first.loc[shared].assign(**second[["source", "image", "label", "group"]])
    return {
        "images": len(shared),
        "from": compute_headline_metrics(first, target),
        "to": compute_headline_metrics(second, target),
        "qwk_difference": run_paired_test(second, first, target),
        "changed_grades": int((first["grade"] != second["grade"]).sum()),
        "changed_referrals": int((first["referable"] != second["referable"]).sum()),
    }


def diff_versions(workspace: UPath, first: Version, second: Version) -> dict[str, Any]:
    """`data` and `metrics` are None if their inputs are unavailable; `warnings` says why."""
    lineages = [json.loads(version.read_files()[LINEAGE]) for version in (first, second)]
    environments = [{key: lineage.get(key) for key in ENVIRONMENT_KEYS} for lineage in lineages]
    result: dict[str, Any] = {
        "from": str(first),
        "to": str(second),
        "recipe": _diff_documents(lineages[0]["recipe"], lineages[1]["recipe"]),
        "environment": _diff_documents(environments[0], environments[1]),
        "data": None,
        "metrics": None,
        "warnings": [],
    }
    try:
        catalogs = [load_version_catalog(workspace, version) for version in (first, second)]
        result["data"], _ = count_differences(
            catalogs[0].used, catalogs[1].used.rename(columns={"grade": "label"})
        )
        result["metrics"] = _compare_results(workspace, (first, second), catalogs)
    except DrpipeError as error:
        result["warnings"].append(f"Cannot compare the results. {error}")
    return result
