import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import drpipe
from drpipe.classifiers.classifier import Classifier
from drpipe.finetuning.training import train_networks
from drpipe.kinds import list_kinds
from drpipe.recipes.loading import list_builtin_names, load_recipe
from drpipe.registry.versions import ModelRegistry
from drpipe.selection import search


@pytest.fixture(scope="module")
def shared_stages(make_stages, tmp_path_factory):
    return make_stages(tmp_path_factory.mktemp("workspace"))


def check_round_trip(stages, summary):
    evaluated = pd.read_csv(summary["predictions"])
    model = drpipe.load(f"{summary['model']}:{summary['version']}", workspace=stages.workspace)
    np.testing.assert_allclose(
        model.predict(evaluated["image"])["score"], evaluated["score"], atol=1e-3
    )


@pytest.mark.parametrize("kind", sorted({*list_kinds(Classifier)} - {"head"}))
def test_every_classifier_registers_loads_and_predicts(shared_stages, synthetic, kind):
    changes = f"classifiers.ridge.kind={kind}", "search.trials=1", "pca=20"
    summary = shared_stages.train(synthetic, *changes, name=kind)
    assert summary["metrics"]["qwk"] > 0.4
    check_round_trip(shared_stages, summary)


@pytest.mark.parametrize(
    "name", sorted(set(list_builtin_names()) - {"fast", "cnn-only", "frozen-cnn-svm"})
)
@pytest.mark.slow
def test_every_recipe_runs_at_reduced_size(shared_stages, synthetic, name):
    changes = ["search.folds=2", "task=referable-dr", "search.trials=3"]
    for key, spec in load_recipe(name).features.items():
        if any(large in getattr(spec, "backbone", "") for large in ("vgg", "101", "169")):
            changes.append(f"features.{key}=null")
            continue
        if "vit_base" in getattr(spec, "backbone", ""):
            changes.append(f"features.{key}.backbone=vit_small_patch14_dinov2.lvd142m")
        changes += [f"features.{key}.size=56"] * hasattr(spec, "size")
        changes += [f"features.{key}.epochs=1"] * hasattr(spec, "epochs")
    summary = shared_stages.train(synthetic, *changes, recipe=name, name=f"recipe-{name}")
    assert summary["task"] == "referable-dr"
    assert len(summary["metrics"]["confusion"]) == 2
    check_round_trip(shared_stages, summary)


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_sampled_searches_respect_ranges_and_budget(stages, synthetic, method):
    space = "classifiers.ridge.space.gamma={low: 0.01, high: 2.0, log: true}"
    job = stages.job(synthetic, space, f"search={{method: {method}, trials: 12}}")
    gammas = [
        trial["params"]["gamma"] for trial in search.search_and_fit(job, stages.compute).trials
    ]
    assert len(set(gammas)) == 12
    assert 0.01 <= min(gammas) <= max(gammas) <= 2
    search.search_and_fit(job, stages.compute)
    assert len(stages.compute.trials) == 12


def test_a_time_budget_ends_the_search_after_the_running_trial(stages, synthetic):
    job = stages.job(synthetic, "search.seconds=1e-6")
    assert len(search.search_and_fit(job, stages.compute).trials) == 1


def test_a_failed_search_registers_nothing_and_resumes(stages, synthetic, monkeypatch):
    trial = search.run_classifier_trial

    def fail_second(config, problem):
        if len(stages.compute.trials) == 2:
            raise MemoryError
        return trial(config, problem)

    monkeypatch.setattr(search, "run_classifier_trial", fail_second)
    with pytest.raises(MemoryError):
        stages.train(synthetic)
    assert ModelRegistry(stages.workspace, "dr").list_numbers() == []
    assert stages.train(synthetic)["version"] == 1
    first, failed, retried = stages.compute.trials
    assert first != failed == retried


def test_the_model_keeps_only_the_selected_features(shared_stages, synthetic):
    job = shared_stages.job(synthetic, "classifiers.ridge.separately=true")
    fitted = search.search_and_fit(job, shared_stages.compute)
    assert list(fitted.model.recipe.features) == [fitted.trials[0]["inputs"]]
    assert len(fitted.trials) == 4


def test_fit_model_reuses_the_matrices_or_recomputes_them(shared_stages, synthetic, monkeypatch):
    job, prepare, calls = shared_stages.job(synthetic), search._prepare_inputs, []
    monkeypatch.setattr(search, "_prepare_inputs", lambda job: calls.append(job) or prepare(job))
    ranked = json.loads(json.dumps(search.search_classifiers(job, shared_stages.compute)))
    reused = search.fit_model(job, ranked, shared_stages.compute)
    assert (len(calls), len(search._last_inputs)) == (1, 0)
    assert (
        search.fit_model(job, ranked, shared_stages.compute).model.to_files()
        == reused.model.to_files()
    )
    assert len(calls) == 2


def test_a_disk_too_small_is_refused_before_any_work(stages, synthetic, monkeypatch):
    monkeypatch.setattr("drpipe.workspace.RESERVE_BYTES", 10**18)
    with pytest.raises(drpipe.InputError, match=r"needs about .* GB"):
        stages.job(synthetic)
    assert not (stages.workspace / "cache").exists()


def test_the_search_switches_to_landmarks_above_the_exact_size(shared_stages, synthetic):
    changes = "search={exact_rows: 50, landmarks: 30}", "classifiers.svm={kind: svm}"
    fitted = search.search_and_fit(shared_stages.job(synthetic, *changes), shared_stages.compute)
    assert len(fitted.model.members[0].classifier.arrays["basis"]) == 30
    assert min(trial["score"] for trial in fitted.trials) > 0.7


def test_an_average_weights_its_better_member_more(shared_stages, synthetic):
    weak = "classifiers.weak={kind: knn, inputs: colour, space: {neighbours: 60}}"
    members = search.search_and_fit(
        shared_stages.job(synthetic, weak, "search.combine=average"), shared_stages.compute
    ).model.members
    weights = {member.classifier.config.name: member.weight for member in members}
    assert weights["ridge"] > weights["weak"] >= 0.25
    assert sum(weights.values()) == pytest.approx(1)


class ShuffledCompute:
    """Runs up to `worker_count` trials at once, and finishes them in a random order."""

    precision = "float32"

    def __init__(self, worker_count):
        self.worker_count, self.rng = worker_count, np.random.default_rng(worker_count)

    def map(self, function, batches, **resources):
        return map(function, batches)

    def tune(self, trial, shared, proposer, **resources):
        running = []
        while running or not proposer.is_exhausted:
            while len(running) < self.worker_count and (config := proposer.ask()) is not None:
                running.append(config)
            if running:
                config = running.pop(self.rng.integers(len(running)))
                proposer.tell(config, [*trial(config, shared)][-1])


def test_the_model_depends_on_neither_memory_nor_workers(stages, synthetic, monkeypatch):
    job = stages.job(
        synthetic,
        "classifiers.ridge.space.gamma={low: 0.01, high: 2.0, log: true}",
        "search={method: optuna, trials: 18, landmarks: 16, unseen: 0.5}",
        "features.net={kind: dense, input: texture, epochs: 4, width: 8, "
        "space: {learning_rate: [0.01, 0.001], depth: [1, 2]}}",
    )
    results = []
    for worker_count, memory in ((1, 2**16), (16, 2**40)):
        monkeypatch.setattr(psutil, "virtual_memory", lambda m=memory: SimpleNamespace(total=m))
        compute = ShuffledCompute(worker_count)
        fitted = search.search_and_fit(train_networks(job, compute), compute)
        results.append((fitted.model.to_files(), [trial["params"] for trial in fitted.trials]))
        for name in ("searches", "networks"):
            shutil.rmtree(stages.workspace / name)
    assert results[0] == results[1]
