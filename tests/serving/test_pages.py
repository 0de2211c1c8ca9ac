"""The service's pages and the work list, in a real browser."""

import shutil

import pytest

import drpipe

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect
VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}
MARKUP_NAME = "<img src=x onerror=alert(1)>" + "x" * 80
DROP_SCRIPT = """(zone, [name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.requested_urls = []
    page.set_default_timeout(60_000)
    page.on("request", lambda request: page.requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    yield page
    page.close()
    assert errors == []


def assert_page_is_legible(page, image_count):
    expect(page.locator("img")).to_have_count(image_count)
    page.evaluate("Promise.all([...document.images].map((image) => image.decode()))")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_a_nurse_retakes_a_photograph_and_starts_the_next_patient(
    page, start_server, photographs, viewport
):
    client, verdict = start_server(), page.locator(".verdict h2")
    page.set_viewport_size(VIEWPORTS[viewport])
    page.goto(f"{client.base_url}/#token={client.token}")
    page.get_by_label("New patient").set_input_files(sorted(photographs.glob("4_*")))
    expect(verdict).to_have_text("Photograph again")
    expect(page.get_by_role("status")).to_contain_text("Right eye: not graded")
    expect(verdict).to_be_in_viewport()
    assert client.token not in page.url

    page.get_by_role("button", name="Remove").last.click()
    retake = [f"{MARKUP_NAME}.jpg", list((photographs / "1_right.jpg").read_bytes())]
    page.locator("#same-patient").evaluate(DROP_SCRIPT, retake)
    page.get_by_role("combobox").last.select_option("left")
    expect(page.get_by_role("status")).to_contain_text("No photograph of the right eye.")
    page.get_by_role("combobox").last.select_option("right")
    expect(verdict).to_have_text("Routine")
    expect(page.get_by_text(MARKUP_NAME)).to_be_visible()
    assert_page_is_legible(page, 4)

    page.get_by_label("New patient").set_input_files(photographs / "2_right_2.jpg")
    expect(verdict).to_have_text("Refer")
    expect(page.locator("footer")).to_contain_text("dr:1")
    assert_page_is_legible(page, 2)
    assert all(url.startswith(str(client.base_url)) for url in page.requested_urls)


def test_the_page_reports_a_wrong_token_and_a_limit_and_shows_several_models(
    page, start_server, photographs
):
    client, status = start_server(["dr", "other"], max_files=1), page.get_by_role("status")
    page.goto(f"{client.base_url}/#token=wrong")
    page.get_by_label("New patient").set_input_files(sorted(photographs.glob("1_*")))
    expect(status).to_contain_text("token is missing or wrong")
    page.get_by_label("Access token").fill(client.token)
    page.keyboard.press("Enter")
    expect(status).to_contain_text("over 1 files")
    page.get_by_role("button", name="Remove").last.click()
    expect(status).to_contain_text("other: <b>G0")
    assert_page_is_legible(page, 3)


def test_the_api_docs_load_nothing_from_another_host(page, start_server):
    client = start_server()
    page.goto(f"{client.base_url}/docs")
    page.get_by_text("/v1/grade", exact=True).click()
    expect(page.get_by_text("each of up to 50 MiB")).to_be_visible()
    assert all(url.startswith(str(client.base_url)) for url in page.requested_urls)


def test_the_work_list_is_one_file_that_fits_screens_and_paper(
    page, workspace, photographs, tmp_path
):
    (directory := tmp_path / "images").mkdir()
    for path in photographs.glob("[13]_*"):
        shutil.copy(path, directory)
    shutil.copy(photographs / "2_right_2.jpg", directory / f"{MARKUP_NAME}_left.jpg")
    paths = {"out": tmp_path / "out.csv", "patients": tmp_path / "list.html"}
    drpipe.predict(directory, model="dr", workspace=workspace, **paths)
    page.goto(paths["patients"].as_uri())
    expect(page.locator("h3")).to_have_text([f"Patient {name}" for name in (MARKUP_NAME, 3, 1)])
    expect(page.locator(".action")).to_have_text(["Refer", "Photograph again", "Routine"])
    expect(page.locator("header")).to_contain_text("dr:1")
    for viewport in VIEWPORTS.values():
        page.set_viewport_size(viewport)
        assert_page_is_legible(page, 8)
    assert page.pdf(format="A4").count(b"/Type /Page\n") == 1
    assert page.requested_urls == [paths["patients"].as_uri()]
