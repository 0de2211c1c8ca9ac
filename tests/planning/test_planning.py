import json
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import drpipe
from drpipe.bundle import LINEAGE, REPORT
from drpipe.datasets.ingestion import list_and_hash_images
from drpipe.datasets.options import DataOptions
from drpipe.errors import InputError
from drpipe.networks.spec import Detectors, FineTuned
from drpipe.planning import throughput
from drpipe.planning.budget import DetectorCost, TrainingCost, parse_duration
from drpipe.planning.estimate import plan_run
from drpipe.planning.profile import DataProfile, Sample, resolve_plans
from drpipe.planning.throughput import NetworkRates
from drpipe.progress import listen_for_progress
from drpipe.recipes.loading import load_recipe
from drpipe.registry.reuse import derive_recipe
from drpipe.registry.versions import resolve_version

SMALL = ["features.network.size=56", "features.network.epochs=2", "augment.downscale=null"]


def resolve(recipe, image_count, retina_side=1000, has_gpu=False, overrides=()):
    profile = SimpleNamespace(locations=range(image_count), sample=Sample([], [retina_side], 0))
    return resolve_plans(
        load_recipe(recipe, overrides),
        profile,
        SimpleNamespace(has_gpu=has_gpu),
    )


def load_profile(stages, data):
    return DataProfile(
        list_and_hash_images(stages.workspace, [str(data)], DataOptions(), None).images
    )


@pytest.mark.parametrize(
    ("name", "kind"), [("fast", "detectors"), ("default", "detectors"), ("accurate", "fine-tuned")]
)
def test_small_sets_keep_the_recipe_and_large_ones_train_a_network(name, kind):
    assert resolve(name, 3662, has_gpu=True).features == load_recipe(name).features
    planned = resolve(name, 30_000, overrides=["sensitivity=0.8", "search.folds=3"])
    assert [spec.kind for spec in planned.features.values()] == [kind]
    assert (planned.sensitivity, planned.search.folds) == (0.8, 3)
    assert resolve(planned.model_dump(), 10, 100, has_gpu=True) == planned  # nothing is left open


def test_the_plan_follows_the_hardware_and_the_resolution():
    def describe(**facts):
        network = resolve("default", 30_000, **facts).features["network"]
        return network.backbone.split("_")[0], network.size

    assert describe() == ("vit", 448)
    assert describe(has_gpu=True) == ("convnext", 512)
    assert describe(has_gpu=True, retina_side=380) == ("convnext", 384)
    assert describe(has_gpu=True, retina_side=224) == ("convnext", 320)


def test_a_plan_never_discards_a_change_to_the_method():
    changed = resolve("fast", 30_000, overrides=["features.mobilenet.size=224"])
    assert changed.features["mobilenet"].size == 224
    assert resolve({"extends": "fast", "pca": 20}, 30_000).pca == 20
    with pytest.raises(InputError, match="'quick', which is not built in"):
        load_recipe({"extends": "fast", "plans": [{"recipe": "quick", "min_images": 1}]})


def test_a_listing_and_its_catalog_give_the_same_profile(trained_copy):
    stages, data = trained_copy
    next((data / "images").iterdir()).write_bytes(b"damaged")
    catalog = stages.job(data).catalog
    assert len(catalog.used) == 119
    assert DataProfile(catalog.images).locations == load_profile(stages, data).locations


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("2h", 7200), ("45m", 2700), ("1h30m", 5400), (90, 90), (timedelta(days=1), 86_400)],
)
def test_durations_are_parsed(duration, seconds):
    assert parse_duration(duration) == seconds


@pytest.mark.parametrize("duration", ["120", "", "soon", "-1h", 0, float("nan"), float("inf")])
def test_an_invalid_time_budget_is_refused_before_any_work(duration, tmp_path):
    with pytest.raises(InputError, match="such as 45m"):
        drpipe.train(tmp_path, time_budget=duration, workspace=tmp_path / "workspace")


@pytest.mark.parametrize("seed", range(20))
def test_a_shortened_training_fills_its_budget_and_never_grows(seed):
    rng = np.random.default_rng(seed)
    rate, epochs = rng.uniform(5, 500), int(rng.integers(1, 40))
    cost = TrainingCost(NetworkRates(rate, 3 * rate), int(rng.integers(5000, 50_000)), 500)
    spec = FineTuned(backbone="unused", epochs=epochs, epoch_size=10_000)
    budget = cost.estimate_seconds(spec) * rng.uniform(0.1, 1)
    assert 0.9 * budget < cost.estimate_seconds(cost.shorten_training(spec, budget)) < budget
    assert cost.shorten_training(spec, 2 * cost.estimate_seconds(spec)) == spec
    with pytest.raises(InputError, match="validation alone"):
        cost.shorten_training(spec, cost.validation_seconds)


@pytest.mark.parametrize("seed", range(20))
def test_shortened_detectors_fill_their_budget_and_never_grow(seed):
    rng = np.random.default_rng(seed)
    rate, spec = rng.uniform(2, 500), Detectors(backbone="unused", max_images=12_000)
    cost = DetectorCost(NetworkRates(rate, rate), int(rng.integers(5000, 50_000)), 500)
    budget = cost.estimate_seconds(spec) * rng.uniform(0.1, 1)
    assert 0.9 * budget < cost.estimate_seconds(cost.shorten_training(spec, budget)) < budget
    assert cost.shorten_training(spec, 2 * cost.estimate_seconds(spec)) == spec
    with pytest.raises(InputError, match="too short for 50 training images"):
        cost.shorten_training(spec, cost.validation_seconds)


def test_detectors_are_timed_once(stages, synthetic):
    recipe, profile = load_recipe("detectors", SMALL), load_profile(stages, synthetic)
    first, second = (
        plan_run(stages.workspace, recipe, profile, 0.2, None, stages.compute) for _ in range(2)
    )
    assert first.seconds["network"] == second.seconds["network"] > 0


def test_only_missing_work_is_estimated(stages, synthetic, tiny):
    def plan(time_budget=None):
        profile = load_profile(stages, synthetic)
        return plan_run(
            stages.workspace, load_recipe(tiny), profile, 0.2, time_budget, stages.compute
        )

    assert plan().seconds.keys() == {"preprocess", *load_recipe(tiny).features}
    with pytest.raises(InputError, match="cannot be shortened"):
        plan(1e-6)
    stages.job(synthetic)
    assert plan().seconds == {}


def test_a_resumed_run_gets_the_same_budgeted_plan(stages, synthetic, monkeypatch):
    monkeypatch.setattr(throughput, "TRAINING_SECONDS", 0.1)
    recipe = load_recipe("fine-tuned", [*SMALL, "features.network.epochs=100000"])
    arguments = stages.workspace, recipe, load_profile(stages, synthetic), 0.2, 60, stages.compute
    first, second = plan_run(*arguments), plan_run(*arguments)
    assert first.recipe == second.recipe != recipe
    assert 40 < first.seconds["network"] < 70
    assert len(stages.compute.trials) == 1


@pytest.mark.parametrize("recipe", ["fine-tuned", "detectors"])
def test_a_large_set_reserves_and_embeds_only_what_calibration_needs(stages, synthetic, recipe):
    roles = stages.job(synthetic, "search.max_unseen=50", recipe=recipe, test_fraction=0).roles
    assert np.mean(roles == "unseen") == pytest.approx(0.2, abs=0.04)
    changes = [*SMALL, "search={max_unseen: 50, unseen: 0.5, folds: 2}", "task=referable-dr"]
    updates = []
    with listen_for_progress(updates.append):
        summary = stages.train(synthetic, *changes, recipe=recipe, test_fraction=0)
    assert 45 <= summary["metrics"]["graded"] <= 55
    assert [u.total for u in updates if u.stage == "Features: network"][-1] == summary["metrics"][
        "graded"
    ]
    last = [update for update in updates if update.stage == "Network: network"][-1]
    assert (last.done, last.unit) == (last.total, "images")
    files = resolve_version(stages.workspace, "dr:1").read_files()
    [_, point] = json.loads(files[LINEAGE])["learning_curves"]["network"]
    assert last.detail == f"validation QWK {point['validation_qwk']:.3f}"
    assert point["images"] == last.total * (2 if recipe == "detectors" else 1)  # 2 epochs
    assert b'aria-label="Learning curve"' in files[REPORT]
    # `--from` finds the network among the plans of the named recipe.
    derived = derive_recipe(stages.workspace, "dr:1", load_recipe("fast"))
    assert derived["features"]["network"]["kind"] == "registered"
    # The unseen images are cached, and the seen ones are not embedded.
    refit = load_recipe(derive_recipe(stages.workspace, "dr:1", None))
    profile = load_profile(stages, synthetic)
    assert plan_run(stages.workspace, refit, profile, 0, None, stages.compute).seconds == {}
