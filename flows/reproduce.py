"""Rebuild a registered version."""

from typing import Any

from prefect import flow

from drpipe.engines.session import Engines
from drpipe.tasks.clinic import reproduce_version


@flow(name="reproduce", flow_run_name="reproduce {model}", persist_result=False)
def reproduce(workspace: str, model: str, use_cache: bool = False) -> dict[str, Any]:
    """Rebuild a version from its lineage, and say whether the scores agree."""
    with Engines(workspace):
        return reproduce_version(model, use_cache)
