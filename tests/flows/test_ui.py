"""The Prefect UI, in real Chromium that can reach no host but this one."""

import re
import shutil

import httpx
import psutil
import pytest

from drpipe.imaging.synthetic import write_dataset

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)
CHROMIUM = shutil.which("chromium")
CONFINED = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Each task run, with those whose results it takes.
EDGES = {
    "discover": set(),
    "preprocess": {"discover"},
    "catalog": {"discover", "preprocess"},
    "fine-tune": set(),
    "extract texture": {"fine-tune"},
    "extract colour": {"fine-tune"},
    "search": {"fine-tune", "extract texture", "extract colour"},
    "fit": {"fine-tune", "search"},
    "evaluate": {"fine-tune", "fit"},
    "challenge": {"fine-tune", "fit", "evaluate"},
    "register": {"fine-tune", "fit", "evaluate", "challenge"},
}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@pytest.fixture(scope="module")
def viewer(home, start, make_stages, synthetic, tiny):
    """The UI of a workspace in which one command has succeeded and one has failed."""
    data = shutil.copytree(synthetic, home / "data")
    (data / "images" / "7_left.jpeg").write_bytes(b"\xff\xd8\xff not a photograph")
    make_stages(home / "drpipe-workspace").train(data)  # so that these two need no Dask or Ray
    earlier = start("train", data, "--recipe", tiny), start("ingest", data, "--max-rejected", 0)
    assert [command.process.wait(400) for command in earlier] == [0, 2]
    return start("ui", "--port", 0)


@pytest.fixture(scope="module")
def prefect(viewer):
    return viewer.prefect()


@pytest.fixture(scope="module")
def page(prefect):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=CONFINED)
        page = browser.new_page(base_url=prefect.url, viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(90_000)
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.goto("/")
        page.locator("input[type=password]").fill(prefect.password)
        page.keyboard.press("Enter")
        page.wait_for_url("**/dashboard*")
        yield page
        browser.close()


def open_run(page, name, tab):
    page.goto("/v2/runs")
    page.get_by_role("link", name=name, exact=True).last.click()
    page.get_by_role("tab", name=tab).click()


def test_an_earlier_run_shows_its_stages_logs_and_artifacts(page):
    open_run(page, "train dr", "Logs")
    expect(page.get_by_text("found: 120, used: 119, rejected: 1")).to_be_visible()
    page.get_by_role("tab", name="Task Runs").click()
    for stage in EDGES:
        expect(page.get_by_role("link", name=stage, exact=True)).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    for key in "data-summary", "rejections", "trials", "metrics", "promotion":
        expect(page.get_by_text(key, exact=True)).to_be_visible()
    page.get_by_text("promotion", exact=True).click()
    expect(page.get_by_role("cell", name="no worse than dr:1")).to_be_visible()


def test_the_graph_has_an_edge_for_every_reference(prefect):
    [run] = prefect.list_runs(name={"any_": ["train dr"]})
    nodes = dict(prefect.get(f"/flow_runs/{run['id']}/graph-v2").json()["nodes"])
    names = {key: node["label"] for key, node in nodes.items()}
    edges = {node["label"]: {names[p["id"]] for p in node["parents"]} for node in nodes.values()}
    assert "catalog" in edges["fine-tune"]
    # Each later task reads the catalog through its job, which Prefect may draw as an edge too.
    assert {name: parents - {"catalog"} for name, parents in edges.items()} == EDGES


def test_a_failed_run_says_why(page, prefect):
    [run] = prefect.list_runs(state={"type": {"any_": ["FAILED"]}})
    page.goto(f"/v2/runs/flow-run/{run['id']}?tab=Details")
    expect(page.get_by_text("raise the limit with --max-rejected").first).to_be_visible()


def test_a_users_text_stays_text_in_a_table(page, prefect):
    text = "a_b *c* [d](e) <b>f</b>"
    artifact = prefect.post_json("/artifacts/", type="table", data=f'[{{"reason": "{text}"}}]')
    page.goto(f"/v2/artifacts/artifact/{artifact['id']}")
    expect(page.get_by_role("cell")).to_have_text(text)


def test_a_command_shows_live_and_cancel_stops_dask_and_ray(
    page, prefect, start, home, tiny, endless_search, wait_for_exit
):
    write_dataset(home / "more", 5, first=100)
    overrides = [word for override in endless_search for word in ("--set", override)]
    command = start("train", "data", "more", "--recipe", tiny, "--name", "live", *overrides)
    engines = command.wait_for_trial()
    open_run(page, "train live", "Artifacts")
    expect(page.get_by_text(re.compile(r"Search: \d+/5,000 trials"))).to_be_visible()
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Cancel").click()
    page.get_by_role("button", name="Cancel Flow Run").click()
    assert command.process.wait(120) == 1
    assert "cancelled in Prefect" in command.read_output()["error"]
    wait_for_exit(engines)
    [run] = prefect.list_runs(name={"any_": ["train live"]})
    assert run["state"]["type"] == "CANCELLED"


def test_the_form_starts_a_deployment_with_typed_parameters(page, prefect, start, tiny, wait_until):
    rows = start("schedule", "data", "--recipe", tiny, "--no-serve").read_output()["deployments"]
    [retrain] = [row["id"] for row in rows if row["flow"] == "retrain"]
    page.goto(f"/v2/deployments/deployment/{retrain}/run")
    expect(page.get_by_text("even if nothing changed.")).to_be_visible()
    page.get_by_role("switch").first.click()
    page.get_by_role("button", name="Submit").click()
    [run] = wait_until(lambda: prefect.list_runs(deployment_id={"any_": [retrain]}))
    assert (run["parameters"]["force"], run["parameters"]["recipe"]) == (True, tiny)


def test_editing_a_schedules_time_keeps_its_parameters(
    page, prefect, start, home, tiny, wait_until
):
    arguments = "--labels", home / "data/labels.csv", "--set", "seed=1", "--test-fraction", 0.3
    arguments += "--recipe", tiny, "--name", "edited", "--cron", "0 2 1 1 *", "--no-serve"
    rows = start("schedule", "data", *arguments).read_output()["deployments"]
    [deployment] = [row for row in rows if (row["name"], row["flow"]) == ("edited", "retrain")]
    assert {"options", "overrides", "test_fraction"} <= deployment["parameters"].keys()
    page.goto(f"/v2/deployments/deployment/{deployment['id']}")
    page.get_by_role("complementary").get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Edit").click()
    expect(page.get_by_text("Parameter Overrides")).to_be_visible()
    page.get_by_role("textbox", name="Value").fill("0 3 1 1 *")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Deployment schedule updated")).to_be_visible()
    prefect.post_json(f"/deployments/{deployment['id']}/schedule", end_time="2100-01-01T00:00:00Z")
    runs = wait_until(lambda: prefect.list_runs(deployment_id={"any_": [deployment["id"]]}))
    edited_runs = [run for run in runs if "T03:00" in run["expected_start_time"]]
    assert edited_runs[0]["parameters"] == deployment["parameters"]


def test_everything_stays_on_loopback_behind_a_password(page, prefect, viewer):
    assert httpx.post(f"{prefect.url}/api/flow_runs/count", trust_env=False).status_code == 401
    assert "default-src 'self'" in page.goto("/v2/dashboard").headers["content-security-policy"]
    assert not [url for url in page.asked if not url.startswith((prefect.url, "data:", "blob:"))]
    assert prefect.get("/admin/settings").json()["server"]["analytics_enabled"] is False
    assert "prefect" in prefect.get("/collections/views/aggregate-worker-metadata").json()
    [server] = viewer.list_processes("uvicorn")
    sockets = server.net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert {s.raddr.ip for s in sockets if s.raddr} == {"127.0.0.1"}
    assert viewer.stop() == 0
    assert viewer.list_processes() == []
