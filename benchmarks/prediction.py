"""From files to grades with `fast`, beside ONNX Runtime running its backbone on ready tensors."""

from itertools import cycle, islice

import numpy as np

import drpipe
from benchmarks import inputs
from benchmarks.embeddings import SIZE
from benchmarks.harness import CORES, PEERS, Bench, run_in_subprocess

IMAGE_COUNT = 64 * CORES


def run(bench: Bench) -> None:
    predictor = drpipe.load("dr:1", workspace=inputs.get_fast_workspace(bench))
    paths = sorted(inputs.get_dataset(bench, "rahim").glob("images/*"))[:IMAGE_COUNT]
    crops = islice(cycle(inputs.load_crops(bench, SIZE)), len(paths))
    np.save(file := bench.directory / "crops.npy", list(crops))
    predictor.predict(paths[: 2 * CORES])
    backbone = predictor.model.recipe.features["mobilenet"].backbone
    with run_in_subprocess("embeddings.prepare_onnx", backbone, file, python=PEERS) as peer:
        timings = bench.time_alternately({"ours": lambda: predictor.predict(paths), "peer": peer})
    graded_count = (timings["ours"].result["status"] == "graded").sum()
    check = f"{graded_count} graded", graded_count == len(paths)
    bench.report(f"ONNX Runtime, {len(paths)} images", *timings.values(), 1, check)
