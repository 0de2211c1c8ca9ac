"""Every command on one labelled data set, through the CLI or through Python."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import chdir, suppress
from typing import Any

import psutil

FAST = {"recipe": "fast", "overrides": "plans=null"}  # the same method at every size
MODEL = {"model": "dr:1"}
CLI_FLAGS = {"from_model": "from", "overrides": "set"}
# In order: a title, the command's words, its Python function, its argument and its options.
COMMANDS: list[tuple[str, str, str, str | None, dict[str, Any]]] = [
    ("dry-run", "train", "train", "DATA", FAST | {"dry_run": True}),
    ("ingest", "ingest", "ingest", "DATA", {}),
    ("ingest-again", "ingest", "ingest", "DATA", {}),
    ("train", "train", "train", "DATA", FAST),
    ("train-again", "train", "train", "DATA", FAST),
    ("train-from", "train", "train", "DATA", {"from_model": "dr:1", "name": "refit"}),
    ("sweep", "sweep", "sweep", "DATA", FAST | {"over": "pca=[8,16]", "folds": 2}),
    ("evaluate", "evaluate", "evaluate", "DATA", MODEL),
    ("calibrate", "calibrate", "calibrate", "DATA", MODEL | {"name": "calibrated"}),
    ("review", "review", "review", "DATA", MODEL | {"out": "review.csv"}),
    ("predict", "predict", "predict", "DATA", MODEL | {"out": "grades.csv"}),
    ("verify", "models verify", "models.verify_versions", None, {}),
    ("export", "models export", "models.export_version", "dr:1", {"out": "dr.drpipe"}),
    ("import", "models import", "models.import_version", "dr.drpipe", {"name": "imported"}),
    ("reproduce", "models reproduce", "models.reproduce_version", "dr:1", {"use_cache": True}),
    ("forget", "forget", "forget", "PATIENT", {}),
]


def _build_cli_arguments(words: str, argument: str | None, options: dict[str, Any]) -> list[str]:
    arguments = ["-m", "drpipe", *words.split(), *filter(None, [argument])]
    for name, value in options.items():
        flag = "--" + CLI_FLAGS.get(name, name).replace("_", "-")
        arguments += [flag] if value is True else [flag, str(value)]
    return arguments


def _build_python_arguments(name: str, argument: str | None, options: dict[str, Any]) -> list[str]:
    return ["-c", f"import drpipe; drpipe.{name}({argument!r}, **{options!r})"]


def _measure_process(arguments: list[str]) -> str:
    """Its time, and the peak resident memory of its process tree, sampled twice a second."""
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        if process.returncode:
            log.seek(0)
            return f"failed: {log.read().splitlines()[-1]}"
    return f"{time.perf_counter() - start_time:.1f} s, {peak_bytes / 1e9:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.commands")
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("titles", nargs="*", help=", ".join(row[0] for row in COMMANDS))
    parser.add_argument("--interface", choices=["cli", "python"], default="cli")
    parser.add_argument("--keep", help="An existing directory for the workspace and the outputs.")
    parser.add_argument("--patient", help="The id that `forget` withdraws.")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(settings.keep or scratch):
        for title, words, function, argument, options in COMMANDS:
            argument = {"DATA": settings.data, "PATIENT": settings.patient}.get(argument, argument)
            if settings.interface == "cli":
                arguments = _build_cli_arguments(words, argument, options)
            else:
                arguments = _build_python_arguments(function, argument, options)
            if title in (settings.titles or [title]):
                print(f"{title}: {_measure_process(arguments)}", flush=True)


if __name__ == "__main__":
    main()
