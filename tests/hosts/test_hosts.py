"""Several hosts, with the photographs and the workspace in S3, make the model of one host."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from drpipe.errors import InputError
from drpipe.storage import Journal, write_atomic
from drpipe.workspace import create_workspace, resolve_workspace

from .cluster import WORKERS
from .namespaces import SUBNET
from .watching import BUCKET, CROPS, DATA_URL, FEATURES, MANIFEST, NETWORK, RECIPE, WORKER_STAGES

S3_DOWNTIME_SECONDS = 3


def run_doctor(cluster, *arguments, code=0, **settings):
    run = cluster.start_command("doctor", *arguments, "--recipe", RECIPE, **settings)
    checks = run.wait_for_result(code)["checks"]
    return {check["name"]: f"{check['status']}: {check['detail']}" for check in checks}


@contextmanager
def install_other_version(service):
    metadata = service.host.get_path(f"/overrides/{service.name}/drpipe-0.0.1.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: drpipe\nVersion: 0.0.1\n")
    try:
        yield
    finally:
        shutil.rmtree(metadata.parent)


def test_hosts_have_no_route_out_and_private_files(cluster):
    def run_shell(service, script):
        command = [*service.build_prefix(), "sh", "-ec", script]
        return subprocess.check_output(command, text=True, env=service.environment).strip()

    paths = "/tmp/private $HOME/private /workspace/private /dev/shm/private"
    run_shell(cluster.driver, f"touch {paths}")
    for name in WORKERS:
        worker = cluster.services[name, "dask-worker"]
        assert run_shell(worker, f"for path in {paths}; do test ! -e $path; done; hostname") == name
        [route] = run_shell(worker, "ip route").splitlines()
        assert route.startswith(f"{SUBNET}.0/24 dev eth0")
    [route] = subprocess.check_output(["ip", "route"], text=True).splitlines()
    assert route.startswith(f"{SUBNET}.0/24")


def test_doctor_checks_every_service_and_worker(cluster):
    checks = run_doctor(cluster, DATA_URL)
    assert all(text.startswith("ok") and "embedded:" not in text for text in checks.values())
    assert checks["Dask scheduler"] == "ok: same versions"
    for prefix in ("Dask worker", "Ray node"):
        details = [text for name, text in checks.items() if name.startswith(prefix)]
        assert details == ["ok: same versions; sees the workspace and the data"] * 2
    for service in cluster.services["worker-1", "ray-worker"], cluster.driver:
        assert "instead of /dev/shm" not in service.read_log()


def test_doctor_names_the_setting_for_each_wrong_credential(cluster):
    wrong = {"PREFECT_API_AUTH_STRING": "a:b", "RAY_AUTH_TOKEN": "wrong", "DRPIPE_DASK_TLS": ""}
    checks = run_doctor(cluster, code=1, **wrong)
    for service, setting in zip(("Prefect", "Ray", "Dask"), wrong, strict=True):
        assert checks[service].startswith("failed") and setting in checks[service]
    run = cluster.start_command("doctor", AWS_SECRET_ACCESS_KEY="wrong")
    assert "AWS_SECRET_ACCESS_KEY" in run.wait_for_result(code=2)["error"]
    with pytest.raises(InputError, match="no bucket"):
        resolve_workspace("s3://absent/workspace")


def test_incompatible_workers_are_named_before_any_work(cluster, spy, synthetic, tiny):
    def read_refusal(data):
        run = cluster.start_command("train", data, "--recipe", tiny)
        return run.wait_for_result(code=1)["error"].splitlines()

    for name in ("driver", "worker-2"):
        shutil.copytree(synthetic, cluster.hosts[name].volumes["/data"], dirs_exist_ok=True)
    with (
        install_other_version(cluster.services["control", "dask-scheduler"]),
        install_other_version(cluster.services["worker-2", "dask-worker"]),
    ):
        scheduler, first, second = sorted(read_refusal("/data"))
    assert scheduler.startswith("Dask scheduler on control has drpipe 0.0.1")
    assert "on worker-1 does not see /data" in first
    assert "on worker-2 has drpipe 0.0.1" in second
    with install_other_version(cluster.services["worker-1", "ray-worker"]):
        [node] = read_refusal(DATA_URL)
    assert node.startswith("Ray node") and "on worker-1 has drpipe 0.0.1" in node
    assert not spy.list_writes("/cache/|/catalogs/")


def test_writers_on_s3_never_share_a_number(cluster):
    create_workspace(workspace := resolve_workspace(f"{BUCKET}/journal"))
    journal = Journal(workspace / "entries")
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: journal.append(lambda _: b"%d" % n), range(24)))
    entries = journal.list_entries()
    assert [int(entries[number - 1].read_bytes()) for number in numbers] == list(range(24))
    assert len(entries) == 24
    with pytest.raises(FileExistsError):
        write_atomic(entries[0], b"late", overwrite=False)
    write_atomic(entries[0], entries[0].read_bytes(), overwrite=False)  # as a retried request


def test_train_shares_the_work_and_survives_a_restart_of_s3_in_each_stage(
    bench, cluster, spy, network_predictions, start_training
):
    def has_other_writer(trap):
        return spy.list_writers(trap.pattern) - {trap.get_caught_write().writer}

    s3, workspace = cluster.services["storage", "s3"], f"{BUCKET}/team/workspace"
    run = start_training(workspace)
    for trap in spy.block_each_stage(run, (*WORKER_STAGES, MANIFEST)):
        if trap.pattern == NETWORK:
            for name in WORKERS:
                titles = cluster.services[name, "ray-worker"].list_process_titles()
                assert any(title.startswith("ray::RayTrainWorker") for title in titles)
        elif trap.pattern != MANIFEST:
            run.wait_until(partial(has_other_writer, trap), "a second host to write")
        s3.kill()
        trap.release()
        time.sleep(S3_DOWNTIME_SECONDS)
        s3.start()
    assert run.wait_for_result()["report"].startswith(workspace)
    for name in WORKERS:  # so their weights came from the workspace
        assert not list(cluster.hosts[name].directory.rglob("*.safetensors"))
    bench.assert_one_version(workspace, network_predictions)

    cluster.start_command("cache", "prune", "--workspace", workspace).wait_for_result()
    segments = list(resolve_workspace(workspace).glob("cache/*/crops/*/*.json"))
    assert len(segments) == len(spy.list_writes(CROPS)) > 1


def test_sweep_ranks_and_registers_as_on_one_host(bench, cluster, spy, tmp_path):
    options = "--recipe", bench.recipe, "--over", "classifiers.ridge.space.gamma=[0.1,1]"
    options += "--folds", 2, "--register", "swept", "--workspace"
    workspaces = tmp_path / "one", f"{BUCKET}/sweep"
    expected = bench.start_command("sweep", bench.data, *options, workspaces[0]).wait_for_result()
    actual = cluster.start_command("sweep", DATA_URL, *options, workspaces[1]).wait_for_result()
    rankings = [
        [(row["recipe"], row["qwk"]) for row in result["leaderboard"]]
        for result in (actual, expected)
    ]
    assert rankings[0] == rankings[1] and len(rankings[0]) == 2
    bench.assert_same_predictions(workspaces[1], bench.predict(workspaces[0], "swept"), "swept")


def test_networks_go_to_the_host_that_declares_a_gpu(
    bench, cluster, spy, network_predictions, start_training
):
    """No real GPU takes part. The workspace is a directory that every host mounts."""
    cluster.services["worker-gpu", "ray-worker"].command.append("--num-gpus=1")
    cluster.start_hosts("worker-gpu")
    try:
        start_training(workspace := bench.directory / "shared" / "workspace").wait_for_result()
    finally:
        cluster.stop_services("worker-gpu")
    assert spy.list_writers(NETWORK) == {"worker-gpu"}
    network_cache = spy.list_writes(FEATURES)[-1].path.rsplit("/", 1)[0]
    assert len(spy.list_writes(network_cache)) > 1
    assert spy.list_writers(network_cache) == {"worker-gpu"}
    bench.assert_one_version(workspace, network_predictions)
