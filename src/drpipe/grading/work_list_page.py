"""The work list as one self-contained HTML page."""

from collections.abc import Sequence
from datetime import datetime

import jinja2
import pandas as pd

from drpipe.grading.pictures import render_pictures
from drpipe.grading.predictor import BasePredictor, Reader
from drpipe.grading.tables import list_rows
from drpipe.grading.work_list import ACTIONS, describe_grade, list_entries
from drpipe.percent import format_percent
from drpipe.progress import track_progress

THUMBNAIL_SIZE = 384  # pixels: about 300 dpi in print


def render_work_list(
    predictor: BasePredictor, table: pd.DataFrame, locations: Sequence[str], read: Reader
) -> bytes:
    """`locations` has the location of each row of `table`, which is from `predictor`."""
    images = list_rows(table)
    advance = track_progress("Work list", len(images))
    for image, location in zip(images, locations, strict=True):
        image |= render_pictures(predictor, image, read, location, THUMBNAIL_SIZE)
        advance(1)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("drpipe.grading", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("work_list.html").render(
        title=predictor.title,
        created=datetime.now().astimezone(),
        actions=ACTIONS,
        entries=list_entries(images, predictor.targets, predictor.title),
        images=images,
        targets=predictor.targets,
        warnings=table.attrs["warnings"],
        describe_grade=describe_grade,
        format_percent=format_percent,
    )
    return page.encode()
