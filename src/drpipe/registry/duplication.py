"""A run that would reproduce the latest version copies it instead."""

import json
from contextlib import suppress
from typing import Any

from drpipe.bundle import LINEAGE, METRICS, REPORT, DamagedModelError
from drpipe.evaluation.assessment import PRIVATE_FILES
from drpipe.evaluation.report import replace_title
from drpipe.grading.model import Files
from drpipe.jobs.job import Job
from drpipe.registry import release
from drpipe.registry.promotion import Decision, get_deficits
from drpipe.registry.versions import ModelRegistry, Version
from drpipe.registry.withdrawn import count_champion_withdrawn_images
from drpipe.storage import write_atomic


def _read_private_files(job: Job, version: Version) -> Files:
    directory = release.get_report_directory(job.workspace, version)
    return {key: (directory / name).read_bytes() for key, name in PRIVATE_FILES.items()}


def find_original(job: Job, registry: ModelRegistry, run: dict[str, Any]) -> Version | None:
    """The latest version, if this run would reproduce it and all its files are intact."""
    if count_champion_withdrawn_images(job.workspace, registry):
        return None  # a copy would not challenge the champion, which must be replaced
    with suppress(DamagedModelError, FileNotFoundError):
        version = registry.get_latest()
        if version and version.manifest.get("conditions") == release.compute_conditions_digest(
            job, run
        ):
            version.read_files()
            _read_private_files(job, version)
            return version
    return None


def register_copy(
    job: Job, registry: ModelRegistry, original: Version, run: dict[str, Any]
) -> dict[str, Any]:
    files, private_files = original.read_files(), _read_private_files(job, original)
    champion = registry.get_target()
    is_champion = champion == original.number
    decision = Decision(is_champion, f"a copy of {original}", champion, get_deficits(original))
    lineage = json.loads(files[LINEAGE])
    lineage = {key: lineage[key] for key in lineage if key not in ("changes", "setting")}
    lineage |= run | {"copy_of": str(original)}

    def build_files(number: int) -> Files:
        report = replace_title(files[REPORT], str(original), f"{registry.name}:{number}")
        return files | {LINEAGE: json.dumps(lineage, indent=1).encode(), REPORT: report}

    facts = original.manifest | {"metrics": json.loads(files[METRICS])}
    version, summary = release.publish_version(registry, build_files, facts, decision, lineage)
    errors = replace_title(private_files["errors"], str(original), str(version))
    for key, data in (private_files | {"errors": errors}).items():
        write_atomic(
            path := release.get_report_directory(job.workspace, version) / PRIVATE_FILES[key], data
        )
        summary[key] = str(path)
    return summary
