"""Fixtures for tests above the level of one module."""

import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from drpipe.cache.crops import CropCache
from drpipe.compute import InlineCompute
from drpipe.datasets import ingestion
from drpipe.datasets.options import DataOptions
from drpipe.datasets.snapshot import Snapshot
from drpipe.finetuning.training import train_networks
from drpipe.imaging.synthetic import write_dataset
from drpipe.jobs import cached_features
from drpipe.recipes.loading import load_recipe
from drpipe.registry import promotion, release
from drpipe.registry.candidate import Candidate
from drpipe.registry.reuse import resolve_job
from drpipe.registry.versions import ModelRegistry
from drpipe.selection.search import search_and_fit
from drpipe.workspace import create_workspace, resolve_workspace

TINY = str(Path(__file__).with_name("tiny.yaml"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and the flows' engines would crowd each other."""
    for item in items:
        group = "flows" if item.path.parent.name == "flows" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


class Inline(InlineCompute):
    """Does the engines' work in this process, for tests of the stages' own logic."""

    def __init__(self):
        self.trials = []

    @property
    def precision(self):
        from drpipe.networks.devices import get_precision

        return get_precision()

    def tune(self, trial, shared, proposer, **resources):
        def record_trial(config, shared):
            self.trials.append(config)
            return trial(config, shared)

        super().tune(record_trial, shared, proposer)


class Stages:
    """The train flow's stages, without its engines."""

    def __init__(self, workspace):
        self.workspace, self.compute = resolve_workspace(workspace), Inline()
        create_workspace(self.workspace)

    def create_directory(self):
        return self.workspace / "candidates" / uuid.uuid4().hex

    def ingest(self, data, crop_size=512, task=None, test_fraction=None, **options):
        crops = CropCache(self.workspace, crop_size)
        source = self.workspace, [str(data)], DataOptions(**options), task
        snapshot = Snapshot.from_paths(*source)
        catalog = snapshot.load_catalog(crops.digest, test_fraction)
        listing = catalog or ingestion.list_and_hash_images(*source)
        self.preprocessed = ingestion.fill_crops(listing.images, crops, 0, self.compute)
        return catalog or ingestion.write_catalog(
            listing, crops, snapshot, test_fraction, self.compute
        )

    def job(self, data, *overrides, recipe=TINY, **options):
        settings = load_recipe(recipe, overrides)
        catalog = self.ingest(data, settings.crop_size, settings.task, **options)
        job = resolve_job(
            self.workspace, catalog.uri, settings, self.compute, self.create_directory
        )
        self.extracted = len(cached_features.fill_all_caches(job, self.compute))
        return job

    def train(self, data, *overrides, name="dr", **options):
        started = self.job(data, *overrides, **options)
        job, history = train_networks(started, self.compute), ModelRegistry(self.workspace, name)
        cached_features.fill_all_caches(job, self.compute)
        candidate = Candidate.save(self.create_directory(), job, search_and_fit(job, self.compute))
        assessment = release.evaluate_candidate(job, candidate, self.compute, synthetic=True)
        decision = promotion.evaluate_promotion(
            job, assessment, candidate.out_of_fold, history, self.compute
        )
        lineage = release.build_lineage(started, job, {"recipe_name": "test"})
        return release.register_candidate(job, history, candidate, assessment, decision, lineage)


@pytest.fixture(scope="session")
def tiny():
    """The path of a recipe that needs no network."""
    return TINY


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """120 images of 60 patients. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("data") / "synthetic"
    write_dataset(directory, patients=60)
    return directory


@pytest.fixture(scope="session")
def make_stages():
    return Stages


@pytest.fixture
def stages(tmp_path):
    return Stages(tmp_path / "workspace")


@pytest.fixture(scope="session")
def trained_original(synthetic, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    data = shutil.copytree(synthetic, directory / "data")
    (stages := Stages(directory / "workspace")).train(data)
    shutil.rmtree(stages.workspace / "candidates")  # as the flow does
    return stages.workspace.path, data


@pytest.fixture
def trained_copy(trained_original, synthetic, tmp_path):
    """A copy of a workspace with one version, and its data restored at the original path."""
    workspace, data = trained_original
    stages = Stages(shutil.copytree(workspace, tmp_path / "workspace"))
    shutil.rmtree(data, ignore_errors=True)
    return stages, shutil.copytree(synthetic, data)


@pytest.fixture(scope="session")
def cli():
    """Runs the real command. `result.json` is its output, if it was asked for JSON."""

    def run(*arguments, code=0, **options):
        command = [sys.executable, "-m", "drpipe", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        result.json = json.loads(result.stdout) if "--json" in command else None
        return result

    return run


@pytest.fixture(scope="session")
def apply_filter():
    """Applies a contrast filter to an RGB array, as repacked data sets do."""
    import cv2

    def filter_image(image, kind):
        if kind == "gaussian":
            return cv2.addWeighted(image, 4, cv2.GaussianBlur(image, (0, 0), 10), -4, 128)
        functions = {"clahe": cv2.createCLAHE(3, (8, 8)).apply, "equalized": cv2.equalizeHist}
        return image if kind == "none" else cv2.merge([*map(functions[kind], cv2.split(image))])

    return filter_image
