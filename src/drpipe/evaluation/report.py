"""The HTML report stored with a model, and the private page of its worst errors."""

import base64
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup

from drpipe.evaluation import curves, summary
from drpipe.evaluation.slices import select_group_slices
from drpipe.percent import format_percent
from drpipe.targets import GRADABILITY, Target

MISSING_TEXT = "\N{EN DASH}"
IMAGE_NAME = re.compile(r"[^\s*'\"(]\.(jpe?g|png|tiff?|bmp|webp|gif|ppm|jp2|dcm|dicom)\b", re.I)


def render_report(facts: dict[str, Any], outcomes: pd.DataFrame, target: Target) -> str:
    """One self-contained page. It shows aggregates of `outcomes`, never an individual row."""
    metrics = facts["metrics"]
    graded = outcomes[outcomes["status"] == "graded"]
    is_referable = graded["label"].to_numpy(int) >= target.referable_from
    probabilities = graded["p_referable"].to_numpy(float)
    trials = sorted(
        facts.get("trials") or (),
        key=lambda t: (not t["chosen"], np.inf if _is_missing(t["score"]) else -t["score"]),
    )
    return render_page(
        "evaluation/report.html",
        finalize=_redact_file_names,
        title=facts["title"],
        facts=facts,
        metrics=metrics,
        target=target,
        is_gradability=target.name == GRADABILITY,
        group_tables=select_group_slices(metrics),
        summary=summary,
        findings=list(summary.list_findings(metrics, graded, target)),
        trials=trials,
        referable_count=int(is_referable.sum()),
        unidentified_count=int((outcomes["patient"].fillna("") == "").sum()),
        roc=curves.compute_roc_points(is_referable, probabilities),
        calibration=curves.compute_calibration_bins(is_referable, probabilities),
    )


def select_worst_errors(outcomes: pd.DataFrame, count: int = 8) -> pd.DataFrame:
    """The graded rows furthest from their label; among equals, missed disease comes first."""
    graded = outcomes[outcomes["status"] == "graded"]
    labels = graded["label"].to_numpy(int)
    errors = labels - graded["grade"].to_numpy(int)
    distance = np.abs(labels - graded["score"].to_numpy(float))
    order = np.lexsort((-distance, -errors, -np.abs(errors)))
    return graded.iloc[order[errors[order] != 0][:count]]


def render_errors(title: str, cases: list[dict[str, Any]], target: Target) -> str:
    """A page of rows from `select_worst_errors`, each with a JPEG `photograph` and `heat_map`."""
    cases = [{key: None if _is_missing(v) else v for key, v in case.items()} for case in cases]
    return render_page("evaluation/errors.html", title=title, cases=cases, target=target)


def replace_title(page: bytes, old: str, new: str) -> bytes:
    for tag in ("<title>", "<h1>"):
        page = page.replace(f"{tag}{old}".encode(), f"{tag}{new}".encode(), 1)
    return page


def render_page(template: str, finalize: Callable[[Any], Any] | None = None, **values: Any) -> str:
    page = _get_environment(finalize).get_template(template).render(**values)
    # A file name in another encoding arrives with surrogates, which could not be saved.
    return page.encode(errors="replace").decode()


@cache
def _get_environment(finalize: Callable[[Any], Any] | None) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files("drpipe") / name).read_text("utf-8")),
        autoescape=True,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "decimal": lambda value, digits=2: _format_value(value, f"z.{digits}f"),
        "percent": lambda value: MISSING_TEXT if _is_missing(value) else format_percent(value),
        "total": lambda value: _format_value(value, ","),
        "setting": _format_setting,
        "in_100": summary.round_to_percent,
        "plural": summary.format_count,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment


def _redact_file_names(value: Any) -> Any:
    """File names often hold a patient id, and can reach a warning or a rejection's reason.

    The start of a name with spaces is ambiguous, so the whole text is replaced.
    """
    if not isinstance(value, Markup) and IMAGE_NAME.search(str(value)):
        return "(withheld, because it names a photograph)"
    return value


def _is_missing(value: Any) -> bool:
    return isinstance(value, jinja2.Undefined) or pd.isna(value) is True


def _format_value(value: Any, format_spec: str) -> str:
    return MISSING_TEXT if _is_missing(value) else format(value, format_spec)


def _format_setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_format_setting(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_setting, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else _format_value(value, "")
