"""The stage that grades a batch of photographs."""

from collections.abc import Sequence
from typing import Any

from upath import UPath

from drpipe.grading.batch import STATUSES, predict_to_file
from drpipe.registry.loading import load_predictor
from drpipe.tasks import artifacts
from drpipe.tasks.stage import log_info, log_warning, stage


@stage("grade")
def grade_images(
    workspace: UPath,
    model: str,
    images: Sequence[str],
    out: str,
    explain: bool,
    force: bool = False,
) -> dict[str, Any]:
    """Write one row for every image."""
    predictor = load_predictor(workspace, model)
    summary, title = predict_to_file(predictor, images, out, explain, force=force), predictor.title
    log_info(f"{title} graded {summary['graded']:,} of {summary['images']:,} images into {out}")
    counts = {key: summary[key] for key in ("images", *STATUSES, "referable")}
    artifacts.create_facts_table("predictions", f"Graded by {title}", counts)
    for warning in summary["warnings"]:
        log_warning(warning)
    return summary
