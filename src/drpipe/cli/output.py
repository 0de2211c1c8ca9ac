"""What commands print: results on standard output, progress and errors on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from drpipe.progress import Listener, ProgressMeter, ProgressUpdate, listen_for_progress

LOG_INTERVAL_SECONDS = 15  # between progress lines, if standard error is not a terminal


def _escape_control_characters(text: str) -> str:
    """File names must not inject terminal escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_result(result: Any, as_json: bool, format_lines: Callable[[Any], Iterable[str]]) -> None:
    print(
        json.dumps(result, indent=1)
        if as_json
        else _escape_control_characters("\n".join(format_lines(result)))
    )


def print_note(text: str) -> None:
    print(_escape_control_characters(text), file=sys.stderr)


def print_error(message: str, as_json: bool) -> None:
    print_note(f"Error: {message}")
    if as_json:
        print(json.dumps({"error": message}))


def format_columns(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    cells = [[format_value(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_value(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _create_log_listener() -> Listener:
    meter, log_time = ProgressMeter(), monotonic()

    def log_update(update: ProgressUpdate) -> None:
        nonlocal log_time
        if not update.unit:
            return print_note(update.stage)
        text = meter.describe(update)
        if not update.done:
            log_time = monotonic()
        elif update.done >= update.total or monotonic() > log_time + LOG_INTERVAL_SECONDS:
            log_time = monotonic()
            print_note(f"{update.stage}: {text}")

    return log_update


@contextmanager
def show_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        with listen_for_progress(_create_log_listener()):
            yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    meter = ProgressMeter()
    stage, detail = (
        TextColumn(f"{{task.fields[{key}]}}", markup=False) for key in ("stage", "detail")
    )
    with Progress(
        SpinnerColumn(), stage, BarColumn(), detail, console=Console(stderr=True), transient=True
    ) as bars:
        idle = {"stage": "Working", "detail": ""}
        bar = bars.add_task("", total=None, **idle)  # type: ignore[arg-type]

        def draw_update(update: ProgressUpdate) -> None:
            nonlocal bar
            if not update.unit:
                return bars.console.print(update.stage, markup=False, highlight=False)
            text = meter.describe(update)
            bars.update(
                bar, total=update.total, completed=update.done, stage=update.stage, detail=text
            )
            if update.done >= update.total:
                if update.total:
                    bars.console.print(f"{update.stage}: {text}", markup=False, highlight=False)
                bars.remove_task(bar)
                bar = bars.add_task("", total=None, **idle)  # type: ignore[arg-type]

        with listen_for_progress(draw_update):
            yield
