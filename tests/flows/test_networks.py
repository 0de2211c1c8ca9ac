"""Networks are planned and reused through the real schedule and the real command."""

import pytest

from drpipe.imaging.synthetic import write_dataset

pytestmark = pytest.mark.slow
NETWORK = (
    "features.net={kind: dense, input: texture, epochs: 8, batch_size: 8, learning_rate: 0.01}",
    "classifiers.ridge.inputs=[net, texture, colour]",
    "search.unseen=0.4",
)


def test_a_schedule_and_another_clinic_reuse_the_champions_network(
    home, start, cli, make_stages, tiny
):
    write_dataset(data := home / "data", 60)
    workspace = home / "drpipe-workspace"
    assert make_stages(workspace).train(data, *NETWORK)["champion"]
    networks = sorted(workspace.glob("networks/*"))

    def get_lineage(model):
        return cli("models", "show", model, "--workspace", workspace, "--json").json["lineage"]

    write_dataset(data, 62)
    options = [f"--set={override}" for override in NETWORK]
    command = start("schedule", data, "--recipe", tiny, *options, "--port", 0)
    prefect = command.prefect()
    [retrain] = (row for row in command.read_output()["deployments"] if row["flow"] == "retrain")
    run = prefect.post_json(f"/deployments/{retrain['id']}/create_flow_run")
    assert prefect.wait_for_state(run)["name"] == "Completed"
    first, second = get_lineage("dr:1"), get_lineage("dr:2")
    assert (second["reused"], second["weights"]) == ({"net": "dr:1"}, first["weights"])
    assert second["network_training_images"] == first["training_images"] < second["training_images"]

    write_dataset(clinic := home / "clinic", 30, seed=3)
    cli("train", clinic, "--from", "dr:2", "--name", "clinic", "--workspace", workspace)
    assert get_lineage("clinic:1")["weights"] == first["weights"]
    assert sorted(workspace.glob("networks/*")) == networks


def test_a_dry_run_shows_the_plan_that_a_time_budget_then_follows(home, cli, synthetic):
    overrides = "[features.network.size=64, features.network.epochs=5000]"
    plan = f"{{recipe: fine-tuned, min_images: 100, overrides: {overrides}}}"
    options = "--workspace", home / "workspace", "--recipe", "fast", f"--set=plans=[{plan}]"
    options += "--set=task=referable-dr", "--set=search.folds=2", "--time-budget", "8s", "--json"
    planned = cli("train", synthetic, *options, "--dry-run").json["recipe"]["features"]["network"]
    assert planned["epochs"] < 5000
    assert not [
        *home.glob("workspace/catalogs/*-rejections.csv"),
        *home.glob("workspace/cache/*/*"),
    ]

    output = cli("train", synthetic, *options).stderr
    assert "Estimated time" in output
    assert "validation QWK" in output
    lineage = cli("models", "show", "dr:1", *options[:2], "--json").json["lineage"]
    assert lineage["recipe"]["features"]["network"].items() >= planned.items()
