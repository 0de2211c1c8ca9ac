"""Checks of infra/ that need no container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml
from typer.main import get_command

from drpipe.cli import app
from drpipe.engines import ray_cluster

ROOT = Path(__file__).parents[2]
# Parses each command's options, and runs none of them.
PARSE_SCRIPT = """
import json, sys
from distributed.cli import dask_scheduler, dask_worker
from ray.scripts.scripts import start
parsers = {"scheduler": dask_scheduler.main, "worker": dask_worker.main, "start": start}
for _, name, *options in json.load(sys.stdin):
    parsed = parsers[name].make_context(name, options).params
    assert not parsed.get("preload_argv"), parsed["preload_argv"]  # Dask's name for the unknown
"""


def run_tool(name, *arguments, **options):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([name, *arguments], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def infra(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment") / "infra"
    shutil.copytree(ROOT / "infra", directory, ignore=shutil.ignore_patterns("secrets"))
    subprocess.run([directory / "make-secrets.sh"], check=True, capture_output=True)
    return directory


def run_compose(infra, *options):
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    environment = {"PATH": os.environ["PATH"], "DRPIPE_DATA": str(infra)}
    return run_tool("docker-compose", *files, *options, "config", cwd=infra, env=environment)


@pytest.fixture(scope="module")
def services(infra):
    result = run_compose(infra, "--env-file", "secrets/env", "--profile", "serve")
    assert (result.returncode, result.stderr) == (0, "")
    return yaml.safe_load(result.stdout)["services"]


@pytest.fixture(scope="module")
def resources(infra):
    result = run_tool("kustomize", "build", infra)
    assert (result.returncode, result.stderr) == (0, "")
    return list(yaml.safe_load_all(result.stdout))


def find_mappings(key, value):
    """Every mapping within `value` that has this key."""
    if isinstance(value, dict):
        yield from [value] if key in value else []
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from find_mappings(key, item)


def test_secrets_are_private_new_each_time_and_never_replaced(infra, tmp_path):
    script, before = infra / "make-secrets.sh", (infra / "secrets" / "env").read_text()
    assert (infra / "secrets").stat().st_mode & 0o077 == 0
    assert subprocess.run([script], capture_output=True).returncode
    assert (infra / "secrets" / "env").read_text() == before
    subprocess.run([script, tmp_path / "other"], check=True, capture_output=True)
    for file in (infra / "secrets").iterdir():
        assert file.read_bytes() != (tmp_path / "other" / file.name).read_bytes()


def test_the_image_is_not_root_and_disables_ray_telemetry():
    text = (ROOT / "infra" / "Dockerfile").read_text()
    assert re.findall(r"^USER (\d+)", text, re.MULTILINE) == ["10001"]
    home = re.search(r"ENV HOME=(\S+)", text)[1]
    assert f"> {home}/ray_bootstrap_config.yaml" in text
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in text
    for name, value in ray_cluster.BASE_ENVIRONMENT.items():
        assert "USAGE" not in name or f"{name}={value}" in text


def test_the_build_context_is_an_allowlist():
    lines = (ROOT / "infra" / "Dockerfile.dockerignore").read_text().splitlines()
    assert next(line for line in lines if not line.startswith("#")) == "*"
    assert all((ROOT / line[1:]).exists() for line in lines if line.startswith("!"))


def test_compose_has_no_default_secret(infra):
    result = run_compose(infra)
    assert result.returncode and "make-secrets.sh" in result.stderr


def test_compose_publishes_only_the_ui_and_the_service_and_only_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    addresses = sorted((port["host_ip"], port["target"]) for port in ports)
    assert addresses == [("127.0.0.1", 4200), ("127.0.0.1", 8000)]


def test_the_service_has_a_token_a_read_only_workspace_and_a_valid_command(services, resources):
    assert len(services["serve"]["environment"]["DRPIPE_SERVE_TOKEN"]) == 64
    assert [volume["read_only"] for volume in services["serve"]["volumes"]] == [True]
    (container,) = (c for c in find_mappings("args", resources) if c["name"] == "serve")
    assert [mount["readOnly"] for mount in container["volumeMounts"]] == [True]
    for _, name, *options in (services["serve"]["command"], container["args"]):
        parsed = get_command(app).commands[name].make_context(name, options).params
        assert (list(parsed["model"]), parsed["port"]) == (["dr"], 8000)


def test_compose_workers_share_their_paths_and_declare_their_devices(services):
    workers = {name: service for name, service in services.items() if name.endswith("worker")}
    assert len(workers) == 4
    for name, worker in workers.items():
        assert worker["image"] == f"drpipe:{version('drpipe')}"
        assert worker["volumes"] == workers["prefect-worker"]["volumes"]
        if name.startswith("dask"):
            device = any(find_mappings("devices", worker))
            assert ("--resources=GPU=1" in worker["command"]) == device == ("gpu" in name)


def test_kubernetes_resources_fit_the_schemas(resources):
    """tests/hosts checks these, and the RayCluster, on a real API server."""
    for resource in resources:
        if resource["kind"] == "RayCluster":
            assert resource["spec"]["rayVersion"] == version("ray")
        else:
            kubernetes_validate.validate(resource, "1.34", strict=True)


def test_dask_workers_never_pause_for_memory(services, resources):
    commands = [service.get("command") or [] for service in services.values()]
    commands += [container["args"] for container in find_mappings("args", resources)]
    workers = [command for command in commands if command[:2] == ["dask", "worker"]]
    assert len(workers) == 4 and all("--memory-limit=0" in command for command in workers)


def test_the_ray_object_store_fits_in_shared_memory(services):
    for name in ("ray-head", "ray-worker", "prefect-worker"):
        limit = services[name]["environment"]["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"]
        assert int(limit) < int(services[name]["shm_size"])


def test_every_service_that_uses_the_workspace_gets_the_s3_settings(infra):
    options = "-f", "compose.s3.yaml", "--env-file", "secrets/env", "--profile", "serve"
    services = yaml.safe_load(run_compose(infra, *options).stdout)["services"]
    users = [s for s in services.values() if "/workspace" in str(s.get("volumes"))]
    assert len(users) == 6
    for service in users:
        assert service["environment"]["DRPIPE_WORKSPACE"].startswith("s3://")
        assert "s3.crt" in [secret["source"] for secret in service["secrets"]]
    assert [port["host_ip"] for port in services["s3"]["ports"]] == ["127.0.0.1"]
    assert "-master.telemetry=false" in services["s3"]["command"]


def test_kubernetes_pods_are_unprivileged_closed_and_find_what_they_mount(resources):
    names = {resource["metadata"]["name"] for resource in resources}
    for key in ("secretName", "claimName"):
        assert {owner[key] for owner in find_mappings(key, resources)} <= names
    assert not any(find_mappings("hostPort", resources)) and not any(
        find_mappings("hostNetwork", resources)
    )
    assert not re.search("NodePort|LoadBalancer", json.dumps(resources))
    assert next(find_mappings("authOptions", resources))["authOptions"]["mode"] == "token"
    for pod in find_mappings("containers", resources):
        (container,) = pod["containers"]
        assert container["image"].endswith(f"/drpipe:{version('drpipe')}")
        assert pod["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        mounted = [mount["name"] for mount in container["volumeMounts"]]
        assert mounted == [volume["name"] for volume in pod["volumes"]]


def test_dask_and_ray_accept_every_command_line(infra, services, resources):
    commands = [service.get("command") or [""] for service in services.values()]
    commands += [container["args"] for container in find_mappings("args", resources)]
    commands += [
        ["ray", "start", *(f"--{key}={value}" for key, value in group["rayStartParams"].items())]
        for group in find_mappings("rayStartParams", resources)
    ]
    text = json.dumps([command for command in commands if command[0] in ("dask", "ray")])
    text = text.replace("=/tls/", f"={infra}/secrets/")
    assert len(json.loads(text)) == 11
    result = subprocess.run(
        [sys.executable, "-c", PARSE_SCRIPT], input=text, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("exiting", "running"), [("ray", "prefect"), ("prefect", "ray")])
def test_the_driver_ends_with_either_of_its_programs(tmp_path, exiting, running):
    """Both programs are stubs."""
    scripts = {
        running: "echo $$ > pid; exec sleep 600",
        exiting: "until [ -s pid ]; do sleep 0.02; done; exit 3",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "DRPIPE_RAY_ADDRESS": "head:6379"}
    result = subprocess.run(ROOT / "infra" / "driver.sh", env=environment, cwd=tmp_path, timeout=60)
    assert result.returncode == 3
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_the_docs_list_every_setting():
    sources = [
        file
        for directory in ("src", "flows", "tasks")
        for file in ROOT.glob(f"{directory}/**/*.py")
    ]
    used = {
        name for file in sources for name in re.findall(r'get\("(DRPIPE_\w+)', file.read_text())
    }
    assert used <= set(re.findall(r"DRPIPE_\w+", (ROOT / "docs" / "clusters.md").read_text()))
