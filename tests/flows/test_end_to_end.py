"""The real command, on real Prefect, Dask, Zarr and Ray Tune."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

import drpipe

MARK = "DRPIPE_TEST_RUN"


class MonitoredRun:
    """A command, and the sockets and processes of everything that it starts."""

    def __init__(self, directory, *arguments):
        self.mark, self.out, self.err = uuid.uuid4().hex, directory / "stdout", directory / "stderr"
        self.listening, self.peers, self.seen = set(), set(), {}
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "drpipe", *map(str, arguments)],
                env=os.environ | {MARK: self.mark},
                stdout=out,
                stderr=err,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def watch(self, until=lambda: False):
        deadline, root = time.monotonic() + 400, psutil.Process(self.process.pid)
        while self.process.poll() is None and not until():
            assert time.monotonic() < deadline
            with suppress(psutil.Error):
                for child in root.children(recursive=True):
                    self.seen[child] = " ".join(child.cmdline()) or self.seen.get(child, "")
                    for connection in child.net_connections():
                        if connection.status == psutil.CONN_LISTEN:
                            self.listening.add(connection.laddr.ip)
                        elif connection.raddr:
                            self.peers.add(connection.raddr.ip)
            time.sleep(0.3)

    def find_processes(self, word):
        return [child for child, command in self.seen.items() if word in command]

    def list_survivors(self):
        processes = psutil.process_iter(["environ", "status"])
        return [
            process
            for process in processes
            if process.info["status"] != psutil.STATUS_ZOMBIE
            and (process in self.seen or (process.info["environ"] or {}).get(MARK) == self.mark)
        ]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def get_anonymous_status(run):
    [server] = run.find_processes("uvicorn")
    url = server.environ()["PREFECT_API_URL"] + "/flow_runs/count"
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(urllib.request.Request(url, method="POST"))
    return refusal.value.code


@pytest.fixture(scope="module")
def trained(synthetic, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    data, workspace = shutil.copytree(synthetic, directory / "data"), directory / "workspace"
    (data / "images" / "7_left.jpeg").write_bytes(b"\xff\xd8\xff not a photograph")
    table = pd.read_csv(data / "labels.csv")
    table.loc[table["patient"] % 15 < 4, "grade"] += table["eye"] == "left"  # errors to show
    table.to_csv(data / "labels.csv", index=False)
    arguments = "train", data, "--recipe", "fast", "--set", "features.mobilenet.size=224"
    arguments += "--workspace", workspace, "--json"
    run = MonitoredRun(directory, *arguments)
    run.watch(until=lambda: run.find_processes("raylet"))
    status = get_anonymous_status(run)
    homes = [Path(process.environ()["HOME"]) for process in run.find_processes("raylet")]
    run.watch()
    assert run.process.returncode == 0, run.err.read_text()
    summary = json.loads(run.out.read_text())
    return SimpleNamespace(**locals())


def test_photographs_in_and_a_champion_out(trained):
    summary = trained.summary
    assert summary["images"] == {"found": 120, "used": 119, "rejected": 1}
    assert summary["computed"] == {"preprocess": 120, "features": 119}
    assert (summary["model"], summary["version"], summary["champion"]) == ("dr", 1, True)
    assert summary["metrics"]["qwk"] > 0.8
    assert "7_left" in Path(summary["rejections"]).read_text()
    assert "data:image/jpeg" in Path(summary["errors"]).read_text()
    assert "data:image/jpeg" not in Path(summary["report"]).read_text()


def test_the_terminal_shows_progress_and_no_engine_noise(trained):
    stages = {line.split(":")[0] for line in trained.run.err.read_text().splitlines()}
    assert stages == {
        "Plan for 120 labelled images",
        "  mobilenet",
        "  classifiers",
        "Estimated time before the classifier search",
        "Hashing",
        "Preprocess",
        "Keypoints",
        "Device",
        "Features",
        "Search",
        "Heat maps",
    }


def test_the_engines_keep_to_loopback_and_want_a_password(trained):
    run = trained.run
    assert all(
        run.find_processes(word) for word in ("uvicorn", "multiprocessing", "gcs_server", "ray::")
    )
    assert run.listening
    assert all(map(is_loopback, run.listening | run.peers))
    assert trained.status == 401
    assert all((home / "ray_bootstrap_config.yaml").exists() for home in trained.homes)
    assert run.list_survivors() == []


def test_a_rerun_computes_nothing_and_the_registry_commands_work(trained, cli):
    again = cli(*trained.arguments).json
    assert again["computed"] == {"preprocess": 0, "features": 0}
    assert again["metrics"] == trained.summary["metrics"]
    assert again["decision"] == "a copy of dr:1"
    assert all("<h1>dr:2</h1>" in Path(again[page]).read_text() for page in ("report", "errors"))

    def models(*arguments, **options):
        return cli("models", *arguments, "--workspace", trained.workspace, "--json", **options).json

    assert [row["aliases"] for row in models("list")["models"]] == [[], ["champion"]]
    assert models("rollback", "dr")["version"] == models("show", "dr")["version"] == 1
    assert models("verify")["intact"]
    next(Path(again["report"]).parent.glob("classifier-*")).write_bytes(b"damaged")
    assert "classifier-0" in models("verify", code=1)["versions"][1]["problem"]
    assert "damaged" in models("promote", "dr:2", code=1)["error"]


def test_predict_and_evaluate_agree_with_training(trained, cli, tmp_path):
    model = "--model", "dr:1", "--workspace", trained.workspace
    cli("predict", trained.data / "images", *model, "--out", tmp_path / "grades.csv")
    predicted = pd.read_csv(tmp_path / "grades.csv").set_index("image")
    held_out = pd.read_csv(trained.summary["predictions"]).set_index("image")
    assert len(predicted) == 120
    assert (predicted["score"] - held_out["score"]).abs().max() < 0.02
    assert predicted.loc[held_out.index, "grade"].tolist() == held_out["grade"].tolist()
    outside = drpipe.evaluate(trained.data, model="dr:1", workspace=trained.workspace)
    assert outside["excluded"] == 120 - len(held_out)
    assert outside["metrics"]["qwk"] == trained.summary["metrics"]["qwk"]


@pytest.mark.slow
def test_compare_searches_a_network_and_outlives_a_failing_recipe(trained, cli, tiny, tmp_path):
    (tmp_path / "broken.yaml").write_text("extends: fast\nfeatures: {mobilenet: {weights: absent}}")
    (tmp_path / "network.yaml").write_text(
        f"extends: {tiny}\nclassifiers: {{ridge: null, head: {{kind: head, inputs: net}}}}\n"
        "features: {net: {kind: dense, input: texture, epochs: 4, batch_size: 8, "
        "space: {learning_rate: [0.01, 1.0e-7], depth: [1, 2]}}, "
        "spots: {kind: detectors, backbone: mobilenetv2_100.ra_in1k, size: 64, epochs: 1}}"
    )
    recipes = f"{tiny},{tmp_path / 'broken.yaml'},{tmp_path / 'network.yaml'}"
    options = "--recipes", recipes, "--folds", 2, "--workspace", trained.workspace, "--json"
    result = cli("compare", trained.data, *options).json
    best, other = result["leaderboard"]
    assert {best["recipe"], other["recipe"]} == {"tiny", "network"}
    assert best["qwk_high"] >= best["qwk"] >= other["qwk"] > 0.3
    assert best["p_vs_best"] is None
    assert 0 < other["p_vs_best"] <= 1
    assert "does not exist" in result["failed"]["broken"]
    assert len(pd.read_csv(Path(result["folder"], "leaderboard.csv"))) == 2
    test_images = set(pd.read_csv(trained.summary["predictions"])["image"])
    validated = set(pd.read_parquet(Path(result["folder"], "predictions.parquet"))["image"])
    assert validated.isdisjoint(test_images)
    assert len(validated | test_images) == 120
    assert result["test"]["metrics"]["images"] == len(test_images)


@pytest.mark.slow
def test_a_sweep_shares_features_and_registers_its_winner(trained, cli, tiny):
    over = "--over", "features.colour.bins=[3, 5]", "--over", "pca=[1, 30, -1]"
    options = "--folds", 3, "--register", "swept", "--workspace", trained.workspace, "--json"
    result = cli("sweep", trained.data, "--recipe", tiny, *over, *options).json
    assert (len(result["leaderboard"]), len(result["failed"])) == (4, 2)
    assert result["computed"] == {"preprocess": 0, "features": 119}
    best = result["leaderboard"][0]["setting"]
    recipe = drpipe.load("swept", workspace=trained.workspace).model.recipe
    assert best == {"features.colour.bins": recipe.features["colour"].bins, "pca": recipe.pca}
    assert result["registered"]["metrics"] == result["test"]["metrics"]
    assert list((trained.workspace / "candidates").iterdir()) == []


def test_embed_returns_the_features_that_prediction_computes(trained):
    recipe = {"extends": "fast", "features": {"mobilenet": {"size": np.int64(224)}}}
    matrix, table = drpipe.embed(trained.data, recipe=recipe, workspace=trained.workspace)
    assert list(table)[:5] == ["image", "patient", "eye", "label", "split"]
    assert (len(table), table.attrs["columns"]) == (119, {"mobilenet": (0, matrix.shape[1])})
    predictor = drpipe.load("dr:1", workspace=trained.workspace)
    scores = [predictor.predict(image)["score"][0] for image in table["image"][::40]]
    answers = predictor.model.predict_outputs({"mobilenet": matrix[::40]})
    np.testing.assert_allclose(answers[:, 0], scores, atol=0.02)


def test_ctrl_c_leaves_no_process_and_no_version(trained, tiny, tmp_path):
    endless_search = "--set", "search={method: random, trials: 5000}"
    endless_search += "--set", "classifiers.ridge.space.gamma={low: 0.1, high: 1.0}"
    options = "--recipe", tiny, "--name", "stopped", "--workspace", trained.workspace
    run = MonitoredRun(tmp_path, "train", trained.data, *options, *endless_search)
    run.watch(until=lambda: run.find_processes("ray::"))
    run.process.send_signal(signal.SIGINT)
    assert run.process.wait(60) == 130
    assert run.list_survivors() == []
    assert "Traceback" not in run.err.read_text()
    assert not (trained.workspace / "models" / "stopped").exists()


def test_ingest_accounts_for_every_image_and_draws_a_contact_sheet(trained, cli, tmp_path):
    options = "--contact-sheet", tmp_path / "sheet.jpg", "--workspace", trained.workspace, "--json"
    summary = cli("ingest", trained.data, *options).json
    assert (summary["patients"], summary["labels_without_image"]) == (60, 0)
    assert sum(summary["grades"].values()) == summary["images"]["used"] == 119
    assert min(Image.open(tmp_path / "sheet.jpg").size) > 500
