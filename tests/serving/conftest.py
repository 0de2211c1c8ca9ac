"""Two small models, and real servers on loopback."""

import shutil
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import pytest
import uvicorn
from PIL import Image

import drpipe
from drpipe.grading.calibration import NEVER
from drpipe.registry.versions import ModelRegistry, resolve_version
from drpipe.serving.app import create_app
from drpipe.serving.server import open_listener
from drpipe.serving.tracking import AliasTracker
from drpipe.serving.uploads import Limits
from drpipe.workspace import resolve_workspace

TOKEN = "test-token"
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def original_workspace(trained_original, tmp_path_factory):
    """`dr:1` is trained. `dr:2` and `other:1` have its features, and refer every eye under grade
    names of their own."""
    workspace = resolve_workspace(tmp_path_factory.mktemp("serving"))
    shutil.copytree(f"{trained_original[0]}/models", f"{workspace}/models")
    model, version = drpipe.load("dr", workspace=workspace).model, resolve_version(workspace, "dr")
    grader = model.grader
    target = grader.target.model_copy(update={"grades": tuple(f"<b>G{n}" for n in range(5))})
    changes = {
        "policy": grader.policy.model_copy(update={"target": target}),
        "lone": grader.lone.model_copy(update={"refer_from": -NEVER}),
    }
    files = (
        version.read_files() | replace(model, grader=grader.model_copy(update=changes)).to_files()
    )
    for name in ("dr", "other"):
        ModelRegistry(workspace, name).register(lambda _: files, {"task": target.name})
    ModelRegistry(workspace, "other").promote(1, "test")
    return workspace


@pytest.fixture
def workspace(original_workspace, tmp_path):
    return resolve_workspace(shutil.copytree(original_workspace.path, tmp_path / "workspace"))


@pytest.fixture(scope="session")
def photographs(synthetic, tmp_path_factory):
    """Patient 1 is healthy, 2 has disease in one of three views, 3 has a truncated file, 4 has a
    blank one, and one image has no patient."""
    directory = tmp_path_factory.mktemp("photographs")
    sources = {"1_left": "0_left", "1_right": "0_right", "2_left": "5_left", "2_right_1": "5_right"}
    sources |= {"2_right_2": "4_right", "3_left": "10_left", "4_left": "15_left", "lone": "0_left"}
    for name, source in sources.items():
        shutil.copy(synthetic / "images" / f"{source}.jpeg", directory / f"{name}.jpg")
    (directory / "3_right.jpg").write_bytes((directory / "1_left.jpg").read_bytes()[:5000])
    Image.new("RGB", (300, 300)).save(directory / "4_right.png")
    return directory


@contextmanager
def run_server(workspace, models, limits):
    app = create_app(AliasTracker(workspace, models), TOKEN, limits)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with open_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        headers = {"Authorization": f"Bearer {TOKEN}"}
        try:
            options = {"timeout": 120, "trust_env": False, "verify": False}  # no TLS: skip the CAs
            with httpx.Client(base_url=url, headers=headers, **options) as client:
                client.token = TOKEN
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def start_server(workspace):
    """Returns a client that has the token."""
    with ExitStack() as stack:
        yield lambda models="dr", **limits: stack.enter_context(
            run_server(workspace, models, Limits(**limits))
        )


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS
        )
