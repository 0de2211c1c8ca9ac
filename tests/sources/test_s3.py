"""Data in S3 gives the same results as on disk, with few requests."""

import io
import os
import random
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

import drpipe
from drpipe.cache.crops import CropCache
from drpipe.datasets.discovery import discover_images, list_images
from drpipe.datasets.hashing import hash_images, read_hash_index
from drpipe.datasets.ingestion import list_and_hash_images
from drpipe.datasets.options import DataOptions
from drpipe.datasets.walk import list_files
from drpipe.engines.peers import has_data
from drpipe.errors import InputError, StorageError
from drpipe.imaging.synthetic import write_dataset
from drpipe.maintenance.pruning import prune_workspace
from drpipe.sources import files, s3
from drpipe.sources.files import make_location, read_image, share_metadata, split_location

IMAGES = {f"{n}_{eye}.jpg": f"{n} {eye}".encode() * 99 for n in (1, 2) for eye in ("left", "right")}
LABELS = "image,level\n1_left,0\n1_right,1\n2_left,2\n2_right,3\n"


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def split_into_parts(name, data):
    size = len(data) // 3 + 1
    return {f"{name}.{n + 1:03d}": data[n * size : (n + 1) * size] for n in range(3)}


def build_shard(images):
    column = [{"bytes": data, "path": name} for name, data in images.items()]
    table = pa.table({"image": column, "label": range(len(column))})
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()


LAYOUTS = {
    "table": {**IMAGES, "labels.csv": LABELS.encode()},
    "class directories": {f"{n}/{name}": data for n, (name, data) in enumerate(IMAGES.items())},
    "zip": {"train.zip": build_zip(IMAGES), "labels.csv.zip": build_zip({"labels.csv": LABELS})},
    "multi-part zip": split_into_parts("train.zip", build_zip({**IMAGES, "labels.csv": LABELS})),
    "shard": {"train-00000-of-00001.parquet": build_shard(IMAGES)},
    "DICOM without an extension": {
        **{f"{n}/IM{n}": bytes(128) + b"DICM" + bytes([n]) for n in range(4)},
        "0/LICENSE": bytes(200),
        "0/EMPTY": b"",
    },
}


def put_layout(bucket, layout, prefix="d"):
    bucket.put_objects({f"{prefix}/{name}": data for name, data in LAYOUTS[layout].items()})
    return f"{bucket.url}/{prefix}"


def hash_data(workspace, *paths, **options):
    return list_and_hash_images(UPath(workspace), paths, DataOptions(**options), None).images


def count_operations(bucket):
    return Counter(request.operation for request in bucket.pop_requests())


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_listing_equals_the_local_one(bucket, tmp_path, layout):
    for name, data in LAYOUTS[layout].items():
        (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    url = put_layout(bucket, layout)
    bucket.put_objects({"d/": b"", "d/.DS_Store": b"x", "d2/9_left.jpg": b"another prefix"})
    bucket.restrict_to_prefix("d/")
    expected = hash_data(tmp_path / "workspace", str(tmp_path / "d"))
    for column in "image", "location":
        expected[column] = expected[column].str.replace(str(tmp_path), bucket.url)
    assert expected["status"].tolist() == ["used"] * 4
    pd.testing.assert_frame_equal(hash_data(tmp_path / "workspace", f"{url}/"), expected)
    assert list_images([url], DataOptions())["location"].tolist() == expected["location"].tolist()


def test_objects_and_labels_are_named_directly(bucket, tmp_path):
    parts = split_into_parts("train.zip", build_zip(IMAGES))
    bucket.put_objects({**parts, "labels.csv": LABELS, "one/7_left.jpg": "x"})
    (tmp_path / "labels.csv").write_text(LABELS)
    for labels in f"s3a://{bucket.name}/labels.csv", str(tmp_path / "labels.csv"):
        images = hash_data(tmp_path, f"{bucket.url}/train.zip.002", labels=labels)
        assert images["grade"].tolist() == [0, 1, 2, 3]
    listing = list_images([f"{bucket.url}/one/7_left.jpg"], DataOptions())
    assert listing[["patient", "eye"]].to_numpy().tolist() == [["7", "left"]]
    assert len(list_images([bucket.url], DataOptions())) == 5
    bucket.delete_object("train.zip.002")
    with pytest.raises(InputError, match=r"train\.zip\.002 is missing"):
        list_files(f"{bucket.url}/train.zip.001")


def test_special_characters_in_keys(bucket):
    names = ["a b", "œil 眼", "a?b=c", "a#b", "a[1]", "a*", "a%20b", "a+b", "a::b", "a&<b>", "x//y"]
    prefix = "scans #1 [é]?"
    contents = {f"{prefix}/{name}.jpg": name.encode() for name in names}
    bucket.put_objects(contents | {f"{prefix}/x//z.zip": build_zip({"a//b.jpg": "member"})})
    actual = {f.display_path: read_image(f.location) for f in list_files(f"{bucket.url}/{prefix}")}
    contents[f"{prefix}/x//z.zip/a//b.jpg"] = b"member"
    assert actual == {f"{bucket.url}/{key}": data for key, data in contents.items()}


def test_locations_round_trip():
    generator = random.Random(0)
    for _ in range(2000):
        key, member = ("".join(generator.choices("//a%:2Fé", k=6)) for _ in range(2))
        for path in f"s3://bucket/{key}.zip", os.path.normpath(f"/data/{key}.zip"):
            assert split_location(make_location(path, member)) == (path, member)
            assert split_location(make_location(path)) == (path, "")


def test_listing_takes_one_request_for_each_thousand_keys(bucket):
    bucket.put_objects({f"d/{n % 5}/patient{n}/{n}_left.jpg": b"x" for n in range(1050)})
    images = discover_images([f"{bucket.url}/d"], DataOptions()).images
    assert images["grade"].value_counts().tolist() == [210] * 5
    assert count_operations(bucket) == {"LIST": 2}
    bucket.inject_fault("ExpiredToken", skip_count=1)  # a partial listing is never used
    with pytest.raises(StorageError, match="ExpiredToken"):
        discover_images([f"{bucket.url}/d"], DataOptions())


def test_zip_member_takes_one_request(bucket):
    locations = [file.location for file in list_files(put_layout(bucket, "multi-part zip"))]
    read = share_metadata(read_image)
    read(locations[0])
    bucket.pop_requests()
    assert read(locations[0]) == IMAGES["1_left.jpg"]
    assert set(count_operations(bucket)) == {"GET"}


def test_size_limit(bucket, monkeypatch):
    monkeypatch.setattr(files, "_FIRST_READ_BYTES", 4)
    bucket.put_objects({str(size): bytes(range(size)) for size in (0, 4, 10, 11)})
    for size in 0, 4, 10:
        assert files.read_file(f"{bucket.url}/{size}", 10) == bytes(range(size))
    with pytest.raises(OSError, match="limit"):
        files.read_file(f"{bucket.url}/11", 10)


def test_rerun_downloads_only_replaced_objects(bucket, stages, tmp_path):
    write_dataset(tmp_path / "d", patients=4)
    url = bucket.upload_directory(tmp_path / "d", "d")
    first = stages.ingest(url, test_fraction=0)
    assert {request.operation for request in bucket.pop_requests()} == {"LIST", "GET"}
    assert stages.ingest(url, test_fraction=0).uri == first.uri
    assert count_operations(bucket) == {"LIST": 1}

    write_dataset(tmp_path / "other", patients=1, seed=1)
    key = first.images["location"][0].removeprefix(f"{bucket.url}/")
    bucket.put_objects({key: next((tmp_path / "other/images").iterdir()).read_bytes()})
    second = stages.ingest(url, test_fraction=0)
    assert (second.images["sha256"] != first.images["sha256"]).tolist() == [True] + [False] * 7
    assert {r.key for r in bucket.pop_requests() if r.key.startswith("d/images/")} == {key}

    bucket.delete_object(key)
    assert prune_workspace(stages.workspace, 30, dry_run=True)["photographs"] == 2
    bucket.inject_fault("ExpiredToken")
    with pytest.raises(StorageError, match="ExpiredToken"):
        prune_workspace(stages.workspace, 30)
    bucket.inject_fault(None)
    for location in first.images["location"]:
        bucket.delete_object(location.removeprefix(f"{bucket.url}/"))
    result = prune_workspace(stages.workspace, 30, dry_run=True)
    assert result["unreachable_paths"] == [f"{url}/images"]
    assert prune_workspace(stages.workspace, 30, True, [f"{url}/"])["photographs"] == 9


def test_replaced_archive(bucket):
    (location, *_) = [f.location for f in list_files(f"{put_layout(bucket, 'zip')}/train.zip")]
    (read := share_metadata(read_image))(location)
    bucket.put_objects({"d/train.zip": build_zip({"0.jpg": "other", "1_left.jpg": "new"})})
    with pytest.raises(StorageError, match="changed during the run"):
        read(location)
    assert read_image(location) == b"new"


def test_deleted_object_is_rejected(bucket, tmp_path):
    images = discover_images([put_layout(bucket, "table")], DataOptions()).images
    bucket.delete_object("d/1_left.jpg")
    reasons = hash_images(images, UPath(tmp_path))["reason"].tolist()
    assert reasons == ["unreadable: no such object", "", "", ""]


@pytest.mark.parametrize("fault", ["SlowDown", "truncate", "disconnect"])
def test_transient_faults_are_retried(bucket, tmp_path, fault):
    url = put_layout(bucket, "table")
    bucket.inject_fault(fault, count=1)  # the listing
    expected = hash_data(tmp_path / "first", url)
    bucket.inject_fault(fault, ".jpg", count=4)
    bucket.pop_requests()
    pd.testing.assert_frame_equal(hash_data(tmp_path / "second", url), expected)
    assert sum(request.key.endswith(".jpg") for request in bucket.pop_requests()) == 8


@pytest.mark.parametrize("fault", ["SlowDown", "ExpiredToken", "InternalError", "truncate"])
def test_failed_download_stops_the_run(bucket, tmp_path, no_retries, fault):
    url = put_layout(bucket, "table")
    bucket.inject_fault(fault, "2_left.jpg")
    with pytest.raises(StorageError, match=rf"Cannot read {url}/2_left\.jpg .*AWS_ACCESS_KEY_ID"):
        hash_data(tmp_path, url)
    assert f"{url}/2_left.jpg" not in read_hash_index(UPath(tmp_path))
    bucket.inject_fault(None)
    assert hash_data(tmp_path, url)["status"].tolist() == ["used"] * 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_credentials_may_expire_at_any_request(bucket, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(s3._create_client, "cache_clear", lambda: None)  # a client takes 0.1 s
    for skip_count in range(100):
        url = put_layout(bucket, layout, f"d{skip_count}")
        bucket.inject_fault("ExpiredToken", count=1, skip_count=skip_count)
        bucket.pop_requests()
        try:
            images = hash_data(tmp_path, url)
        except StorageError:
            continue
        assert len(bucket.pop_requests()) == skip_count  # no request failed
        assert images["status"].tolist() == ["used"] * 4
        return
    pytest.fail("Ingestion never finished.")


def test_failed_download_is_not_cached_or_predicted(bucket, trained_copy, tmp_path):
    stages, data = trained_copy
    names = sorted(path.name for path in (data / "images").iterdir())[:2]
    (tmp_path / "d").mkdir()
    for name in names:
        shutil.copy(data / "images" / name, tmp_path / "d")
    url = bucket.upload_directory(tmp_path / "d", "d")
    predictor = drpipe.load("dr", workspace=stages.workspace)
    expected = predictor.predict(tmp_path / "d").drop(columns="image")
    pd.testing.assert_frame_equal(predictor.predict(url).drop(columns="image"), expected)

    bucket.inject_fault("ExpiredToken", names[1])
    with pytest.raises(StorageError, match="ExpiredToken"):
        drpipe.predict(url, model="dr", out=tmp_path / "out.csv", workspace=stages.workspace)
    assert not (tmp_path / "out.csv").exists()
    crops = CropCache(UPath(tmp_path / "empty"), 64)
    with pytest.raises(StorageError, match="ExpiredToken"):
        crops.compute({"0" * 64: f"{url}/{names[1]}"})
    assert not crops.store.list_segments()


def test_invalid_urls(bucket, monkeypatch):
    for url, message in [
        (f"{bucket.url}/absent", "does not exist"),
        (bucket.url, "holds no images"),
        ("s3://", "names no bucket"),
        ("s3://key:hunter2/x@bucket/d", "must not contain credentials"),
        ("https://127.0.0.1/d.zip?signature=hunter2", "s3:// URL"),
    ]:
        with pytest.raises(InputError, match=message) as caught:
            discover_images([url], DataOptions())
        assert "hunter2" not in str(caught.value)
    with pytest.raises(StorageError, match="no bucket"):
        discover_images(["s3://absent/d"], DataOptions())
    monkeypatch.setattr("drpipe.storage.find_spec", lambda name: None)
    with pytest.raises(InputError, match="`s3` extra"):
        discover_images([bucket.url], DataOptions())


def test_data_probe_of_workers(bucket):
    url = put_layout(bucket, "table")
    bucket.put_objects({"denied/1_left.jpg": "x"})
    bucket.restrict_to_prefix("d/")
    paths = url, f"{url}/labels.csv", f"{url}/absent", f"{bucket.url}/denied"
    assert [*map(has_data, paths)] == [True, True, False, False]


def test_workspace_below_the_data_is_skipped(bucket):
    url = put_layout(bucket, "table")
    bucket.put_objects({"d/runs/catalogs/hashes.parquet": "x", "d/runs/reports/1_left.jpg": "x"})
    assert len(list_files(url)) == 5


@pytest.mark.slow
def test_ingest_on_dask_workers(bucket, cli, tmp_path):
    write_dataset(tmp_path / "d", patients=6)
    url, workspace = bucket.upload_directory(tmp_path / "d", "team/d"), tmp_path / "workspace"
    bucket.restrict_to_prefix("team/")
    arguments = "ingest", url, "--workspace", workspace, "--json"
    first = cli(*arguments).json
    assert (first["images"]["used"], first["computed"]["preprocess"]) == (12, 12)
    assert sum(request.key.startswith("team/d/images/") for request in bucket.pop_requests()) == 24
    assert cli(*arguments).json["catalog"] == first["catalog"]
    assert set(count_operations(bucket)) == {"LIST"}
    bucket.inject_fault("ExpiredToken")
    assert "ExpiredToken" in cli("ingest", url, "--workspace", workspace, code=1).stderr
    secrets = [os.environb[name] for name in (b"AWS_ACCESS_KEY_ID", b"AWS_SECRET_ACCESS_KEY")]
    paths = [*filter(Path.is_file, workspace.rglob("*"))]
    assert any(path.name == "prefect.db" for path in paths)
    assert not [path for path in paths if any(map(path.read_bytes().__contains__, secrets))]
