"""Whole processes on full-size originals: a cold training run, and prediction."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import drpipe as api
from benchmarks import inputs
from benchmarks.harness import ROOT, Bench, check_minimum, run_drpipe
from benchmarks.searching import PLAIN
from drpipe.imaging.synthetic import write_dataset
from drpipe.networks.devices import get_precision

TRAINING_COUNT, PREDICTION_COUNT = 2000, 300
TARGET = 8 if get_precision() == "bfloat16" else 5


def _run_plain_script(*arguments: object) -> np.ndarray:
    command = [sys.executable, "-m", "benchmarks.plain_script", *map(str, arguments)]
    return np.array(subprocess.check_output(command, cwd=ROOT).split(), float)


def _time_default_recipe(bench: Bench, images: Path) -> None:
    """It needs no peer: its targets are rates."""
    write_dataset(data := bench.directory / "few", patients=20)
    run_drpipe("train", data, "--workspace", workspace := bench.directory / "default")
    model, originals = api.load("dr:1", workspace=workspace), inputs.list_originals(bench)
    model.predict(originals[0])
    timings = bench.time_alternately(
        {str(path): lambda path=path: model.predict(path) for path in originals}
    )
    seconds = [timing.median for timing in timings.values()]
    print(f"  default, one original: {np.median(seconds):.3f} s, at most {max(seconds):.3f} s")
    sample = sorted(images.glob("*.jpeg"))[:64]
    [timing] = bench.time_alternately({"": lambda: model.predict(sample)}).values()
    print(f"  default, {len(sample)} originals: {len(sample) / timing.median:.1f} a second")


def run(bench: Bench) -> None:
    data = inputs.get_augmented_originals(bench, TRAINING_COUNT, seed=0)
    new = inputs.get_augmented_originals(bench, PREDICTION_COUNT, seed=1)
    model_path, out = bench.directory / "plain.joblib", bench.directory / "grades.csv"
    workspaces = []

    def train() -> dict:
        workspaces.append(tempfile.mkdtemp(dir=bench.directory))
        return run_drpipe("train", data, "--recipe", PLAIN, "--workspace", workspaces[-1])

    def predict() -> np.ndarray:
        run_drpipe("predict", new, "--model", "dr:1", "--out", out, "--workspace", workspaces[-1])
        return pd.read_csv(out)["grade"].to_numpy()

    ours, peer = bench.time_alternately(
        {"ours": train, "": lambda: _run_plain_script("train", data, model_path)}
    ).values()
    accuracies, used = (ours.result["metrics"]["accuracy"], peer.result[0]), ours.result["images"]
    check = "accuracy {:.3f} against {:.3f}".format(*accuracies), np.ptp(accuracies) < 0.05
    bench.report(f"train, {used['used']:,} of {TRAINING_COUNT:,} used", ours, peer, TARGET, check)
    ours, peer = bench.time_alternately(
        {"ours": predict, "": lambda: _run_plain_script("predict", new, model_path)}
    ).values()
    check = check_minimum("share of equal grades", np.mean(ours.result == peer.result), 0.95)
    bench.report(f"predict, {PREDICTION_COUNT}", ours, peer, TARGET, check)
    _time_default_recipe(bench, new)
