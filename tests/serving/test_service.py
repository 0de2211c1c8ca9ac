import base64
import io
import itertools
import json
import logging
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pydicom
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import drpipe
from drpipe.grading.tables import list_rows
from drpipe.registry.archive import export_archive
from drpipe.registry.versions import ModelRegistry, resolve_version
from drpipe.serving import tracking, uploads

PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a.jpg"\r\n\r\n'
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}


def post_files(client, files, **fields):
    """`files` are paths, or (name, content) pairs."""
    pairs = [(f.name, f.read_bytes()) if isinstance(f, Path) else f for f in files]
    return client.post("/v1/grade", files=[("images", pair) for pair in pairs], data=fields)


def encode_dicom(path, patient_id, laterality):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(np.asarray(Image.open(path)), "RGB", 8)
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    with warnings.catch_warnings(action="ignore"):  # `patient_id` may be invalid
        dataset.PatientID, dataset.ImageLaterality = patient_id, laterality
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return "image.dcm", buffer.getvalue()


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if (s.name, s.labels) == (f"drpipe_{name}", labels))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_upload(client, content_length, body=b""):
    """Sends only `body` of the declared length. Yields a function that reads the status code."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(
            f"POST /v1/grade HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {client.token}\r\n"
            f"Content-Type: {MULTIPART['Content-Type']}\r\n"
            f"Content-Length: {content_length}\r\n\r\n".encode()
            + body
        )
        yield lambda: int(connection.recv(64).split()[1])


@pytest.mark.parametrize("models", [["dr"], ["dr", "other"]])
def test_the_rows_are_those_of_predict(start_server, workspace, photographs, models):
    predictor = drpipe.load(models, workspace=workspace)
    table = predictor.predict(photographs)
    paths = [*map(Path, table["image"])]
    table["image"] = [path.name for path in paths]
    result = post_files(start_server(models), paths).json()
    assert result["model"] == predictor.title
    assert result["images"] == list_rows(table)
    assert result["patients"] == list_rows(predictor.build_work_list(table))
    assert {row["status"] for row in result["images"]} == {"graded", "ungradable", "unreadable"}


def test_patients_and_eyes_come_from_fields_or_else_names(start_server, photographs):
    client = start_server()
    contents = [(photographs / f"1_{eye}.jpg").read_bytes() for eye in ("left", "right")]

    def list_actions(*names, **fields):
        result = post_files(client, zip(names, contents, strict=True), **fields).json()
        assert [row["image"] for row in result["images"]] == list(names)
        return [row["action"] for row in result["patients"]], len(result["warnings"])

    assert list_actions("A1_left.jpg", "a1_right.jpg") == (["routine"], 0)
    assert list_actions("a/1_left.jpg", "b/1_right.jpg") == (["photograph again"] * 2, 0)
    assert list_actions("é.jpg", "é.jpg") == (["photograph again"] * 2, 0)
    assert list_actions("é.jpg", "é.jpg", patient="x", eyes="left,right") == (["routine"], 0)
    assert list_actions("a", "b", patient="x", eyes=["left", "left"]) == (["photograph again"], 0)
    assert list_actions("1_left.jpg", "2_right.jpg", patient="x") == (["routine"], 1)


def test_dicom_files_of_two_people_never_make_one_patient(start_server, photographs):
    client = start_server()
    for second_id, actions in (("A", ["routine"]), ("B", ["photograph again"] * 2)):
        files = [
            encode_dicom(photographs / "1_left.jpg", "A", "L"),
            encode_dicom(photographs / "1_right.jpg", second_id, "R"),
        ]
        result = post_files(client, files, patient="x").json()
        assert [row["action"] for row in result["patients"]] == actions


def test_explain_adds_the_pictures_that_each_image_can_have(start_server, photographs):
    names = "1_left.jpg", "4_right.png", "3_right.jpg"
    response = post_files(start_server(), [photographs / name for name in names], explain="true")
    rows = response.json()["images"]
    has_pictures = [(bool(row["thumbnail"]), bool(row["heat_map"])) for row in rows]
    assert has_pictures == [(True, True), (True, False), (False, False)]
    assert Image.open(io.BytesIO(base64.b64decode(rows[0]["heat_map"].split(",")[1]))).width > 200
    assert response.headers["Cache-Control"] == "no-store"


def test_grading_and_metrics_need_the_token(start_server, photographs):
    client = start_server()
    for value in (b"", b"Bearer", b"Bearer wrong", b"Bearer \xe9", b"Basic test-token"):
        headers = {b"Authorization": value}
        assert client.post("/v1/grade", headers=headers).status_code == 401
        assert client.get("/metrics", headers=headers).status_code == 401
    assert client.get("/health", headers=headers).json() == {"status": "ok", "model": "dr:1"}
    post_files(client, photographs.glob("3_*"))
    assert read_metric(client, "requests_total", code="401") == 5
    assert read_metric(client, "request_seconds_count") == 1
    assert read_metric(client, "images_total", model="dr:1", status="unreadable") == 1
    assert read_metric(client, "patients_total", model="dr:1", action="photograph again") == 1


def test_a_malformed_request_is_refused_with_its_cause(start_server):
    client, files = start_server(), [("a.jpg", b"x")]
    truncated_body = PART_HEADER + b"x\r\n" + PART_HEADER + b"truncated"
    responses = [
        (client.post("/v1/grade", json={}), 415, "multipart"),
        (client.post("/v1/grade", content=b"text", headers=MULTIPART), 400, "Invalid"),
        (client.post("/v1/grade", content=truncated_body, headers=MULTIPART), 400, "ends"),
        (client.post("/v1/grade", files={"image": files[0]}), 422, "'image' is unknown"),
        (client.post("/v1/grade", files={"images": (None, b"x")}), 422, "one or more files"),
        (post_files(client, files, eyes="left,right"), 422, "`eyes`"),
        (post_files(client, files, eyes="OD"), 422, "`eyes`"),
        (post_files(client, files, patient=["a", "b"]), 422, "`patient`"),
        (post_files(client, files, explain="perhaps"), 422, "`explain`"),
    ]
    for response, code, cause in responses:
        assert (response.status_code, cause in response.json()["detail"]) == (code, True), cause


def test_size_limits_hold_before_the_body_is_complete(start_server):
    client = start_server(max_files=3, max_file_mb=1, max_request_mb=2)
    assert post_files(client, [("a", bytes(2**20)), ("b", b""), ("c", b"")]).status_code == 200
    for content_length, body in [
        (2 * 2**20 + 1, b""),
        (2 * 2**20, PART_HEADER + bytes(2**20 + 1)),
        (2 * 2**20, (PART_HEADER + b"x\r\n") * 5),
    ]:
        with start_upload(client, content_length, body) as read_status:
            assert read_status() == 413
    chunks = (PART_HEADER + bytes(800_000) + b"\r\n" for _ in range(3))  # no Content-Length
    response = client.post("/v1/grade", content=chunks, headers=MULTIPART)
    assert (response.status_code, response.json()["detail"]) == (413, "The request is over 2 MiB.")


def test_an_image_over_the_pixel_limit_fails_alone(start_server, photographs):
    Image.new("1", (9000, 9000)).save(buffer := io.BytesIO(), "PNG")
    files = [("large.png", buffer.getvalue()), photographs / "1_left.jpg"]
    rows = post_files(start_server(), files).json()["images"]
    assert [row["reason"] for row in rows] == ["too large: over 80,000,000 pixels", ""]


def test_a_full_queue_answers_429_until_an_upload_ends(start_server, photographs, monkeypatch):
    client, files = start_server(max_queue=1), [photographs / "1_left.jpg"]
    with start_upload(client, 1000):
        wait_until(lambda: read_metric(client, "queue_length") == 1)
        response = post_files(client, files)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: read_metric(client, "queue_length") == 0)
    assert post_files(client, files).status_code == 200
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with start_upload(client, 1000) as read_status:
        assert read_status() == 408
    assert read_metric(client, "queue_length") == 0


def test_no_upload_reaches_a_file_or_a_log(
    start_server, photographs, tmp_path, monkeypatch, caplog
):
    client, paths_before = start_server(), set(tmp_path.rglob("*"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # so that any use fails
    content = (photographs / "1_left.jpg").read_bytes() + bytes(3 * 2**20)
    with caplog.at_level(logging.INFO):
        files = [("Smith7_left.jpg", content), ("Smith8.jpg", b"damaged")]
        assert post_files(client, files, explain="1").json()["images"][0]["status"] == "graded"
    assert "Smith" not in caplog.text + client.get("/metrics").text
    assert set(tmp_path.rglob("*")) == paths_before


def test_requests_follow_a_promotion_and_never_fail_or_mix_versions(
    start_server, workspace, photographs
):
    client, files = start_server(), sorted(photographs.glob("1_*"))
    is_finished, results = threading.Event(), []

    def post_until_finished():
        while not is_finished.is_set():
            results.append(post_files(client, files).raise_for_status().json())

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(post_until_finished) for _ in range(3)]
        try:
            wait_until(lambda: results)
            for number in (2, 1, 2):
                ModelRegistry(workspace, "dr").promote(number, "test")
                results.append(result := post_files(client, files).json())
                assert result["model"] == f"dr:{number}"
        finally:
            is_finished.set()
    assert [future.exception() for future in futures] == [None] * 3
    outcomes = {(r["model"], image["referable"]) for r in results for image in r["images"]}
    assert outcomes == {("dr:1", False), ("dr:2", True)}


def test_a_version_that_cannot_load_leaves_the_previous_one_serving(
    start_server, workspace, photographs, monkeypatch, caplog
):
    monkeypatch.setattr(tracking, "RETRY_SECONDS", 0)
    client = start_server()
    ModelRegistry(workspace, "dr").promote(2, "test")
    path = resolve_version(workspace, "dr").directory / "model.json"
    content = path.read_bytes()
    path.unlink()
    assert post_files(client, [photographs / "1_left.jpg"]).json()["model"] == "dr:1"
    assert client.get("/health").json() == {"status": "stale", "model": "dr:1"}
    assert read_metric(client, "model_stale") == 1
    assert caplog.text.count("Still serving dr:1") == 1
    path.write_bytes(content)
    assert client.get("/health").json() == {"status": "ok", "model": "dr:2"}


def test_bad_settings_are_refused_with_their_cause(workspace):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for options, message in [
            ({"port": occupied.getsockname()[1]}, "Cannot listen"),
            ({"model": "absent"}, "No model is named"),
            ({"token": "two words"}, "no spaces"),
            ({"max_files": 0}, "max_files"),
            ({"tls_cert": "absent.pem"}, "Cannot load --tls-cert"),
        ]:
            with pytest.raises(drpipe.InputError, match=message):
                drpipe.serve(**{"model": "dr", "port": 0, "workspace": workspace} | options)


def test_the_command_serves_an_exported_model_over_tls_on_loopback_with_a_generated_token(
    workspace, photographs, tmp_path
):
    export_archive(resolve_version(workspace, "dr"), tmp_path / "dr.drpipe")
    openssl = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    openssl += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(openssl.split(), cwd=tmp_path, check=True, capture_output=True)
    arguments = "serve --model dr.drpipe --port 0 --tls-cert cert.pem --tls-key key.pem --json"
    with subprocess.Popen(
        [sys.executable, "-m", "drpipe", *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"DRPIPE_SERVE_TOKEN": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = json.loads("".join(itertools.takewhile("}\n".__ne__, process.stdout)) + "}")
            assert address["url"].startswith("https://127.0.0.1:")
            context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
            with httpx.Client(
                base_url=address["url"], verify=context, trust_env=False, timeout=120
            ) as client:
                assert post_files(client, photographs.glob("2_*")).status_code == 401
                client.headers["Authorization"] = f"Bearer {address['token']}"
                # pydicom logs this id as too long.
                files = [encode_dicom(photographs / "2_right_2.jpg", "Smith" * 20, "R")] * 4
                result = post_files(client, files).json()
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
    assert (result["model"], result["patients"][0]["action"]) == ("dr:1", "refer")
