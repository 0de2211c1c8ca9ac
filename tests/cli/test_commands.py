import shutil
import subprocess
import sys

import pytest
import yaml

from drpipe.cli.output import print_note
from drpipe.progress import ProgressMeter, ProgressUpdate


def test_help_imports_no_large_package():
    probe = "import sys, drpipe.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert not {"numpy", "pandas", "pydantic", "torch", "prefect", "ray"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nowhere"], "nowhere"),
        (["train", "data", "--set", "serch.folds=3"], "did you mean search?"),
        (["train", "data", "--recipe", "fats"], "one of: "),
        (["train", "data", "--name", "../up"], "cannot name a model"),
        (["train", "few"], "grade 4 (Proliferative) has 1 patient"),
        (["compare", "data", "--recipes", "fast,cad-hr"], "different tasks"),
        (["predict", "data", "--model", "dr", "--out", "o.csv"], "No model is named 'dr'"),
    ],
)
def test_bad_input_exits_2_with_the_cause_before_any_work(
    cli, synthetic, tmp_path, arguments, message
):
    (tmp_path / "data").symlink_to(synthetic)
    few = shutil.copytree(synthetic, tmp_path / "few")
    for patient in range(9, 60, 5):
        for image in (few / "images").glob(f"{patient}_*"):
            image.unlink()
    result = cli(*arguments, "--json", code=2, cwd=tmp_path)
    assert message in result.stderr
    assert message in result.json["error"]
    assert not (tmp_path / "drpipe-workspace").exists()


def test_a_shown_recipe_is_complete_yaml(cli):
    recipe = yaml.safe_load(cli("recipes", "show", "fast", "--set", "seed=7").stdout)
    assert (recipe["seed"], recipe["search"]["folds"]) == (7, 5)
    assert "penalty" in recipe["classifiers"]["ridge"]["space"]


def test_progress_gives_the_rate_since_resuming_and_the_time_left(monkeypatch):
    meter, clock = ProgressMeter(), iter([0, 5, 15])
    monkeypatch.setattr("drpipe.progress.monotonic", lambda: next(clock))
    meter.describe(ProgressUpdate("Network", 0, 90_000, "images"))
    meter.describe(ProgressUpdate("Network", 30_000, 90_000, "images"))
    described = meter.describe(ProgressUpdate("Network", 45_000, 90_000, "images", "QWK 0.5"))
    assert described == "45,000/90,000 images, 1,500/s, 0:00:30 left, QWK 0.5"


def test_control_characters_are_escaped(capsys):
    print_note("eye\x1b[2J.jpg")
    assert capsys.readouterr().err == "eye\\x1b[2J.jpg\n"
