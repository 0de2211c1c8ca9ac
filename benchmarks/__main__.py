import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Bench, describe_hardware

DEFAULT_BENCHMARKS = [
    "crops",
    "embeddings",
    "prediction",
    "descriptors",
    "svm_grid",
    "whole_runs",
    "start_up",
    "overheads",
]
OTHER_BENCHMARKS = [
    "serving",
    "sweep",
    "nystroem",
    "rehearsal",
    "scaling",
    "fine_tuning",
    "kernels",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "names",
        nargs="*",
        default=DEFAULT_BENCHMARKS,
        help=", ".join(DEFAULT_BENCHMARKS + OTHER_BENCHMARKS),
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=os.environ.get("DRPIPE_TEST_DATA") or None)
    parser.add_argument("--keep", type=Path, help="A directory that keeps the generated inputs.")
    parser.add_argument("--requests", type=int, default=10_000, help="For `serving`.")
    parser.add_argument("--model", help="For `serving`. By default it trains one with `fast`.")
    options = parser.parse_args()
    if unknown := set(options.names) - {*DEFAULT_BENCHMARKS, *OTHER_BENCHMARKS}:
        parser.error(f"no benchmark is named {min(unknown)}")
    print(describe_hardware())
    if not options.data:
        print("No --data, so the photographs are synthetic.")
    with tempfile.TemporaryDirectory() as scratch:
        (directory := (options.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        data = options.data and options.data.resolve()
        bench = Bench(data, directory, options.repeats, options.requests, options.model)
        for name in options.names:
            print(f"\n{name}", flush=True)
            importlib.import_module(f"benchmarks.{name}").run(bench)
    sys.exit("Some results do not agree." if bench.mismatch_count else 0)


if __name__ == "__main__":  # Dask's workers import this module
    main()
