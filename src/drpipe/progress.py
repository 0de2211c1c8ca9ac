"""Stages publish progress here, and displays (a terminal, the Prefect UI) subscribe to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic


@dataclass(frozen=True)
class ProgressUpdate:
    stage: str
    done: int
    total: int
    unit: str
    detail: str = ""


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


class ProgressMeter:
    """Describes updates with the rate and the remaining time of their stage."""

    def __init__(self) -> None:
        self.stage, self.start_time, self.first_time, self.first_done = "", 0.0, 0.0, 0

    def describe(self, update: ProgressUpdate) -> str:
        now = monotonic()
        if update.stage != self.stage or not update.done:
            self.stage, self.start_time, self.first_done = update.stage, now, 0
        if not self.first_done:  # which may include a start-up, or the work of an earlier run
            self.first_time, self.first_done = now, update.done
        parts = [f"{update.done:,}/{update.total:,} {update.unit}"]
        if update.done > self.first_done and now >= self.first_time + 0.1:
            rate = (update.done - self.first_done) / (now - self.first_time)
            parts.append(f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 2}f}/s")
            if update.done < update.total:
                parts.append(f"{format_duration((update.total - update.done) / rate)} left")
        if update.done >= update.total and now >= self.start_time + 0.1:
            parts.append(f"{format_duration(now - self.start_time)} in all")
        return ", ".join(filter(None, [*parts, update.detail]))


Listener = Callable[[ProgressUpdate], None]
_listeners: list[Listener] = []


@contextmanager
def listen_for_progress(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def publish_progress(update: ProgressUpdate) -> None:
    for listener in _listeners:
        listener(update)


def announce(message: str) -> None:
    """Shows `message` on its own, as an update without a unit."""
    publish_progress(ProgressUpdate(message, 0, 0, ""))


def track_progress(stage: str, total: int, unit: str = "images") -> Callable[[int], None]:
    """Announce a stage, and return the function that advances it."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        publish_progress(ProgressUpdate(stage, done, total, unit))

    advance(0)
    return advance
