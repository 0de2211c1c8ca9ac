"""Whole processes that have little to compute, beside `import torch`."""

import subprocess
import sys
from functools import partial

from benchmarks import inputs
from benchmarks.harness import Bench, run_drpipe


def _run_python(*arguments: object) -> int:
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True).returncode


def run(bench: Bench) -> None:
    workspace = "--workspace", inputs.get_fast_workspace(bench)
    train = "train", inputs.get_dataset(bench, "rahim"), "--recipe", "fast", *workspace
    image, out = inputs.list_originals(bench)[0], bench.directory / "one.csv"
    predict = "predict", image, "--model", "dr:1", "--out", out, *workspace
    commands = {  # with their exit codes
        "--help": (["--help"], 0),
        "--version": (["--version"], 0),
        "models list": (["models", "list", *workspace], 0),
        "a mistyped option": (["train", ".", "--recipie", "fast"], 2),
        "a mistyped path": (["train", "missing"], 2),
        "predict, one original": (predict, 0),
        "train, unchanged": (train, 0),
    }
    run_drpipe(*predict)  # caches the graph

    def report_times(titles: list[str], suffix: str = "") -> None:
        sides = {t: partial(_run_python, "-m", "drpipe", *commands[t][0]) for t in titles}
        timings = bench.time_alternately(sides | {"": partial(_run_python, "-c", "import torch")})
        for title in titles:
            seconds, reference = timings[title].median, timings[""].median
            bench.mismatch_count += timings[title].result != commands[title][1]
            print(f"  {title}{suffix}: {seconds:.2f} s, {seconds / reference:.2f}x import torch")

    report_times(list(commands))
    ui = [sys.executable, "-m", "drpipe", "ui", "--port", "0", *workspace]
    with subprocess.Popen(ui, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()  # its address, once the server is up
        report_times(["train, unchanged"], ", with a server running")
        process.terminate()
