"""Run by `make test-hosts`, on Linux."""

import ctypes
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import safetensors.torch
import timm
import torch

import drpipe
from drpipe.imaging.synthetic import write_dataset
from drpipe.registry.versions import ModelRegistry
from drpipe.workspace import resolve_workspace

from .cluster import PLACEMENT, Cluster
from .namespaces import enter_private_namespaces
from .watching import BUCKET, DATA_URL, RECIPE, Command, Spy

PR_SET_CHILD_SUBREAPER = 36
BACKBONE = "test_resnet.r160_in1k"
TOLERANCE = 1e-4  # between hosts, of scores and probabilities; grades and referrals must be equal
OUTPUT_COLUMNS = ["status", "grade", "score", "p_referable", "referable"]


def list_descendants():
    running = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, OSError):
            is_local = Path(f"/proc/{process.pid}/ns/net").samefile("/proc/self/ns/net")
            running |= {process} if is_local and process.status() != psutil.STATUS_ZOMBIE else set()
    return running


@pytest.fixture(scope="session", autouse=True)
def adopt_orphans():
    """Orphaned processes stay descendants of this one, so that leaks are detected."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    yield
    kill_all(list_descendants())


@pytest.fixture(scope="session", autouse=True)
def namespace_error():
    """Runs before any test starts a thread, which would stay in the machine's own network."""
    try:
        enter_private_namespaces()
    except PermissionError as error:
        return error


def kill_all(targets):
    for process in targets:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Bench:
    """Starts runs on one data set, and compares their models on other images."""

    def __init__(self, directory, data, recipe):
        (directory / "spy").mkdir()
        self.directory, self.data, self.recipe = directory, data, recipe
        penalties = "classifiers.ridge.space.penalty=[0.03, 0.1, 0.3, 1, 3, 10]"
        self.recipe_options = "--recipe", recipe, "--set", penalties
        self.spy = Spy(directory / "spy")
        write_dataset(directory / "new", patients=10, first=1000)

    def start_command(self, *arguments, name="driver", **settings):
        environment = self.spy.build_environment(name) | {"DRPIPE_WORKERS": "2"} | settings
        return Command(self.directory, environment, *arguments)

    def train(self, workspace, **settings):
        arguments = self.data, *self.recipe_options, "--workspace", workspace
        return self.start_command("train", *arguments, **settings)

    def predict(self, workspace, model="dr:1"):
        table = drpipe.load(model, workspace=workspace).predict([self.directory / "new" / "images"])
        assert table["grade"].nunique() > 1  # a constant model would match trivially
        return table[OUTPUT_COLUMNS]

    def assert_same_predictions(self, workspace, expected, model="dr:1", tolerance=0.0):
        actual = self.predict(workspace, model)
        pd.testing.assert_frame_equal(actual, expected, check_exact=False, rtol=0, atol=tolerance)

    def assert_one_version(self, workspace, expected):
        assert ModelRegistry(resolve_workspace(workspace), "dr").list_numbers() == [1]
        self.assert_same_predictions(workspace, expected, "dr", TOLERANCE)  # the champion

    @staticmethod
    def kill_leaked_processes(timeout=60):
        """Kills and returns the descendants that still run after `timeout` seconds, except for
        those of the cluster's hosts."""
        for _ in range(10 * timeout):
            if not (leaked := list_descendants()):
                return []
            psutil.wait_procs(leaked, timeout=0.1)
        names = [process.as_dict(["pid", "cmdline"]) for process in leaked if process.is_running()]
        kill_all(leaked)
        return names


@pytest.fixture(scope="session")
def bench(tmp_path_factory, synthetic, tiny):
    return Bench(tmp_path_factory.mktemp("bench"), synthetic, tiny)


@pytest.fixture(scope="session")
def reference_workspace(bench):
    """The workspace of an embedded run without injected faults."""
    bench.train(workspace := bench.directory / "reference").wait_for_result()
    return workspace


@pytest.fixture(scope="session")
def make_workspace(reference_workspace):
    def create(directory):
        """Empty but for Prefect's database, which is slow to create."""
        shutil.copytree(
            reference_workspace / "engines" / "prefect", directory / "engines" / "prefect"
        )
        return directory

    return create


@pytest.fixture
def spy(bench):
    bench.spy.reset()
    yield bench.spy
    bench.spy.reset()


@pytest.fixture(scope="session")
def weights_cache(tmp_path_factory):
    """A Hugging Face cache, as after a download of the backbone."""
    directory = tmp_path_factory.mktemp("huggingface")
    repository = directory / "hub" / f"models--timm--{BACKBONE}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    torch.manual_seed(0)
    weights = timm.create_model(BACKBONE).state_dict()
    safetensors.torch.save_file(weights, snapshot / "model.safetensors")
    return directory


@pytest.fixture(scope="session")
def network_predictions(bench, weights_cache):
    """Of recipe.yaml on one host, with local files and embedded engines."""
    workspace = bench.directory / "network-reference"
    arguments = "train", bench.data, "--recipe", RECIPE, "--workspace", workspace
    bench.start_command(*arguments, HF_HOME=str(weights_cache)).wait_for_result()
    return bench.predict(workspace)


@pytest.fixture(scope="session")
def cluster(bench, namespace_error, weights_cache, tmp_path_factory):
    """Only the driver has the backbone's weights, and only S3 has the photographs."""
    if namespace_error:
        pytest.skip(f"cannot create network and mount namespaces: {namespace_error}")
    (shared_directory := bench.directory / "shared").mkdir()
    cluster = Cluster(tmp_path_factory.mktemp("hosts"), bench.spy, shared_directory)
    shutil.copytree(weights_cache, cluster.driver.host.volumes["/workspace"] / "huggingface")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.driver.environment.items():
            if name.startswith("AWS_"):
                patch.setenv(name, value.replace("/run", str(cluster.infra)))
        try:
            cluster.start_hosts(*(name for name in PLACEMENT if name != "worker-gpu"))
            resolve_workspace(BUCKET).fs.put(f"{bench.data}/", f"{DATA_URL}/", recursive=True)
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def start_training(cluster):
    """Trains recipe.yaml from S3, with a Ray Train worker on each of two hosts."""
    runs = []

    def start(workspace):
        arguments = "train", DATA_URL, "--recipe", RECIPE, "--workspace", workspace
        runs.append(cluster.start_command(*arguments, DRPIPE_TRAIN_WORKERS="2"))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
