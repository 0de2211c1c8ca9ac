"""Times two implementations alternately, and prints the result."""

import json
import os
import pickle
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".venv-peers" / "bin" / "python"
CORES = len(os.sched_getaffinity(0))
Work = Callable[[], Any]


def describe_hardware() -> str:
    from drpipe.networks.devices import describe_device

    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = match[1] if match else platform.machine()
    return f"{cpu}, {CORES} cores; device: {describe_device()}; torch {version('torch')}"


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    result: Any

    @property
    def median(self) -> float:
        return median(self.seconds)


@dataclass
class Bench:
    data: Path | None
    directory: Path
    repeats: int
    request_count: int
    model: str | None
    mismatch_count: int = 0

    def time_alternately(self, sides: Mapping[str, Work]) -> dict[str, Timing]:
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        results = {}
        for _ in range(self.repeats):
            for name, work in sides.items():
                start_time = time.perf_counter()
                results[name] = work()
                seconds[name].append(time.perf_counter() - start_time)
        return {name: Timing(seconds[name], results[name]) for name in sides}

    def report(
        self, title: str, ours: Timing, peer: Timing, target: float, check: tuple[str, bool]
    ) -> None:
        ratio = median(b / a for a, b in zip(ours.seconds, peer.seconds, strict=True))
        agreement, agrees = check
        self.mismatch_count += not agrees
        print(
            f"  {title}: {ours.median:.3g} s against {peer.median:.3g} s, {ratio:.2f}x "
            f"({'meets' if ratio >= target else 'SHORT OF'} {target:.2f}x); "
            f"{agreement}{'' if agrees else ' DISAGREES'}",
            flush=True,
        )


def check_minimum(name: str, value: float, limit: float) -> tuple[str, bool]:
    return f"{name} {value:.4f}", bool(value >= limit)


def compute_min_cosine(first: np.ndarray, second: np.ndarray) -> float:
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(((first * second).sum(1) / norms).min())


@contextmanager
def run_in_subprocess(
    prepare: str, *arguments: Any, python: Path | str = sys.executable, **environment: str
) -> Iterator[Work]:
    """The work that `module.function(*arguments)` returns, warmed up in a process of its own."""
    with subprocess.Popen(
        [python, "-m", "benchmarks.side", prepare, json.dumps(arguments, default=str)],
        env=os.environ | environment,
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:

        def work() -> Any:
            os.write(process.stdin.fileno(), b"\n")
            return pickle.load(process.stdout)

        work()
        yield work


def run_drpipe(*arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "drpipe", *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout)
