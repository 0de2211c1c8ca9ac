import errno
import json
import os
import socket

import pytest
from typer.testing import CliRunner
from upath import UPath

from drpipe import workspace
from drpipe.cli import app
from drpipe.engines import peers
from drpipe.engines.settings import Settings
from drpipe.errors import DrpipeError, InputError, format_error
from drpipe.maintenance import doctor


def run_doctor(*arguments, code=0):
    result = CliRunner().invoke(app, ["doctor", "--json", *map(str, arguments)])
    assert result.exit_code == code, result.exception
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_the_default_setup_passes_and_no_file_remains(tmp_path, tiny):
    checks = run_doctor("--workspace", tmp_path / "new", "--recipe", tiny)
    assert list(checks) == ["devices", "workspace", "disk", "weights", "Prefect", "Dask", "Ray"]
    assert all("embedded" in checks[name]["detail"] for name in ("Prefect", "Dask", "Ray"))
    assert not list(tmp_path.iterdir())


def test_every_failure_is_listed_with_its_fix(tmp_path):
    (file := tmp_path / "file").touch()
    (recipe := tmp_path / "recipe.yaml").write_text(
        "features:\n"
        "  lost: {kind: embedding, backbone: resnet18, weights: lost.safetensors}\n"
        "classifiers: {ridge: {kind: kernel-ridge}}"
    )
    checks = run_doctor("--workspace", file, "--recipe", recipe, code=1)
    assert checks["workspace"]["status"] == checks["weights"]["status"] == "failed"
    assert "Choose another --workspace" in checks["workspace"]["detail"]
    assert "lost.safetensors does not exist" in checks["weights"]["detail"]


def test_an_unreachable_ray_head_fails_immediately(tmp_path, tiny, cli):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        environment = os.environ | {"DRPIPE_RAY_ADDRESS": f"127.0.0.1:{bound.getsockname()[1]}"}
        result = cli("doctor", "--json", "--recipe", tiny, code=1, env=environment, cwd=tmp_path)
    assert "Check DRPIPE_RAY_ADDRESS" in result.json["checks"][-1]["detail"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DRPIPE_RAY_ADDRESS": "local"}, "HOST:PORT"),
        ({"DRPIPE_RAY_ADDRESS": "ray://head:10001"}, "HOST:PORT"),
        ({"DRPIPE_DASK_ADDRESS": "tcp://dask:8786", "DRPIPE_DASK_TLS": "."}, "start with tls://"),
        ({"DRPIPE_DASK_ADDRESS": "tls://dask:8786", "DRPIPE_DASK_TLS": "no"}, "Cannot read ca.crt"),
    ],
)
def test_wrong_settings_are_refused(monkeypatch, settings, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda description: description["versions"].update(numpy="1.0"),
            r"far on \S+ has numpy 1.0 \(here: 2",
        ),
        (
            lambda description: description.update(shares_workspace=False),
            r"far on \S+ does not see the workspace",
        ),
    ],
)
def test_an_incompatible_worker_stops_a_run(tmp_path, change, message):
    def inspect_peers(probe):
        change(far := peers.describe_host(probe, 0))
        return [peers.Peer("near", 0, peers.describe_host(probe, 0)), peers.Peer("far", 0, far)]

    with pytest.raises(DrpipeError, match=f"^{message}"):
        peers.require_compatible(inspect_peers, UPath(tmp_path))


def test_a_worker_with_an_empty_data_directory_is_named(tmp_path):
    (data := tmp_path / "data").mkdir()
    (image := data / "1_left.jpeg").touch()

    def inspect_peers(probe):
        assert probe.data == [str(data)]  # without the path that the driver lacks too
        image.unlink()
        return [peers.Peer("far", 0, peers.describe_host(probe, 0))]

    with pytest.raises(DrpipeError, match=f"^far on {socket.gethostname()} does not see {data}"):
        peers.require_compatible(inspect_peers, UPath(tmp_path), [str(data), str(data / "absent")])


def test_a_worker_that_has_left_does_not_stop_a_run(tmp_path):
    responses = [[peers.Peer("crashed", 0, OSError("timed out"))], []]
    peers.require_compatible(lambda _: responses.pop(0), UPath(tmp_path))
    assert not responses


def test_a_worker_that_joins_later_with_another_version_computes_nothing(monkeypatch):
    monkeypatch.setattr(peers, "is_s3_in_use", lambda: False)  # its retries would outlive the test
    function = peers.wrap_task(abs)
    assert function(-1) == 1
    versions = peers.get_package_versions() | {"drpipe": "0.0.1"}
    monkeypatch.setattr(peers, "_get_initial_versions", lambda: versions)
    with pytest.raises(DrpipeError, match=f"on {socket.gethostname()} has drpipe 0.0.1"):
        function(-1)


def test_missing_data_fails(tmp_path, tiny):
    checks = run_doctor(tmp_path / "absent", "--workspace", tmp_path, "--recipe", tiny, code=1)
    assert checks["data"]["status"] == "failed"


def test_a_dask_worker_with_a_small_memory_limit_gets_a_warning():
    workers = {limit: {"name": limit, "memory_limit": limit} for limit in (0, 2**30, 2**32)}
    [check] = doctor._check_memory_limits(workers)
    assert check.name == f"Dask worker {2**30}" and "--memory-limit=0" in check.detail


def test_a_disk_without_hard_links_still_writes_exclusively(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", link)
    workspace.require_exclusive_writes(UPath(tmp_path))


def test_an_engine_error_is_attributed_to_a_full_disk(tmp_path, monkeypatch):
    error, directory = RuntimeError("500 Internal Server Error"), UPath(tmp_path)
    assert workspace.find_root_cause(error, directory) is error
    monkeypatch.setattr(workspace, "DISK_FULL_BYTES", float("inf"))
    assert "The disk is full" in format_error(workspace.find_root_cause(error, directory))


def test_a_store_that_ignores_conditional_writes_is_refused(monkeypatch):
    root = UPath("memory://careless")
    pipe = type(root.fs).pipe_file
    monkeypatch.setattr(type(root.fs), "pipe_file", lambda *arguments, mode: pipe(*arguments))
    with pytest.raises(InputError, match="ignores conditional writes"):
        workspace.create_workspace(root)
