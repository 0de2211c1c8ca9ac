import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

from drpipe.extraction.pipeline import Extraction
from drpipe.finetuning import training
from drpipe.sweeps import cross_validation
from drpipe.sweeps.cross_validation import CrossValidation
from drpipe.sweeps.holdout import infer_test_fraction
from drpipe.sweeps.leaderboard import save_leaderboard
from drpipe.sweeps.settings import expand_settings

USELESS = "{kind: kernel-ridge, space: {gamma: 1000.0, penalty: 1}}"


@pytest.fixture
def run_sweep(stages, synthetic, tiny):
    catalog_uri = stages.job(synthetic).catalog_uri

    def run(*over, overrides=(), fold_count=3):
        settings, _ = expand_settings([tiny], overrides, over)
        validation = CrossValidation(fold_count, stages.compute, stages.create_directory)
        for setting in settings:
            validation.add_setting(setting.name, setting.recipe, stages.workspace, catalog_uri)
        validation.run(stop_early=True)
        return validation, settings

    return run


def test_a_poor_setting_stops_and_no_test_patient_takes_part(run_sweep, stages, synthetic):
    validation, settings = run_sweep(f"classifiers.ridge=[{USELESS}, {{kind: svm}}]")
    summary = save_leaderboard(validation, settings, {"<b>x</b>": "broken"})
    best, worst = summary["leaderboard"]
    assert (best["folds"], best["stopped"], worst["folds"], worst["stopped"]) == (3, False, 2, True)
    assert (
        worst["qwk_difference_low"] <= worst["qwk_difference"] <= worst["qwk_difference_high"] < 0
    )
    assert best["seconds_per_image"] > 0
    table = pd.read_parquet(Path(summary["folder"], "predictions.parquet"))
    table = table[table["recipe"] == best["recipe"]]
    assert sorted(table["image"]) == sorted(stages.job(synthetic).training["image"])
    expected = cohen_kappa_score(table["label"], table["grade"].astype(int), weights="quadratic")
    assert best["qwk"] == pytest.approx(expected)
    page = Path(summary["page"]).read_text()
    assert "Effect of each key" in page
    assert "&lt;b&gt;x" in page


def test_one_fold_validates_on_training_patients(run_sweep, stages, synthetic):
    [outcomes] = run_sweep("seed=[1]", fold_count=1)[0].get_pooled_outcomes().values()
    assert set(outcomes["image"]) < set(stages.job(synthetic).training["image"])


def test_each_feature_is_computed_once(run_sweep, stages, monkeypatch):
    shutil.rmtree(stages.workspace / "cache/v1/features")
    computed, run = [], Extraction.run

    def record(extraction, crops, keys=()):
        computed.extend((extraction.digest, key) for key in keys)
        return run(extraction, crops, keys)

    monkeypatch.setattr(Extraction, "run", record)
    run_sweep("features.colour.bins=[3, 4]", "pca=[10, 20]", fold_count=2)
    assert len(computed) == len(set(computed)) == 3 * 120


def test_a_failure_stops_no_other_setting_and_a_rerun_repeats_only_it(run_sweep, monkeypatch):
    calls, validate = [], cross_validation._validate_fold

    def fail_first_call(job):
        calls.append((job.recipe.seed, job.fold))
        if len(calls) == 1:
            raise MemoryError("no memory")
        return validate(job)

    monkeypatch.setattr(cross_validation, "_validate_fold", fail_first_call)
    validation, _ = run_sweep("seed=[1, 2]", fold_count=2)
    assert (list(validation.errors), list(validation.outcomes)) == (["seed=1"], ["seed=2"])
    assert not run_sweep("seed=[1, 2]", fold_count=2)[0].errors
    assert sorted(calls) == [(1, (0, 2)), (1, (0, 2)), (1, (1, 2)), (2, (0, 2)), (2, (1, 2))]


def test_settings_share_a_network_that_their_keys_do_not_change(run_sweep, monkeypatch):
    calls, trial = [], training.run_network_trial
    monkeypatch.setattr(training, "run_network_trial", lambda *a: calls.append(a) or trial(*a))
    network = "features.net={kind: dense, input: texture, epochs: 2, width: 8}", "search.unseen=0.5"
    over = "features.net.learning_rate=[0.01, 0.001]", "pca=[5, 10]"
    validation, settings = run_sweep(*over, overrides=network, fold_count=1)
    assert len(save_leaderboard(validation, settings, {})["leaderboard"]) == 4
    assert len(calls) == 2


def test_a_sweep_holds_out_the_test_patients_of_a_larger_fraction(stages, synthetic):
    stages.train(synthetic)
    assert infer_test_fraction(stages.workspace) is None
    stages.train(synthetic, name="other", test_fraction=0.4)
    inferred = stages.job(synthetic, test_fraction=infer_test_fraction(stages.workspace))
    assert inferred.held_out.equals(stages.job(synthetic, test_fraction=0.4).held_out)


def test_a_report_says_if_its_test_images_took_part_in_a_sweep(run_sweep, stages, synthetic):
    save_leaderboard(*run_sweep("seed=[1]", fold_count=1), {})
    assert "choosing" not in str(stages.train(synthetic)["warnings"])
    added_count = len(stages.job(synthetic, test_fraction=0.4).held_out) - len(
        stages.job(synthetic).held_out
    )
    warning = stages.train(synthetic, test_fraction=0.4)["warnings"][0]
    assert warning.startswith(f"{added_count} of the test images took part in choosing")
