"""A workspace on storage that several hosts share: S3 with limited credentials, and NFS."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from pyarrow.fs import FSSpecHandler, PyFileSystem, copy_files
from upath import UPath

from drpipe import workspace as workspaces
from drpipe.cache.store import Store
from drpipe.engines.ray_cluster import get_storage_options
from drpipe.errors import InputError
from drpipe.imaging.synthetic import write_dataset
from drpipe.maintenance.pruning import prune_workspace


@pytest.fixture
def s3_workspace(bucket):
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()
    bucket.restrict_to_prefix("team/")
    return workspaces.resolve_workspace(f"{bucket.url}/team")


def test_prefix_limited_credentials(bucket, s3_workspace, make_stages, tmp_path):
    write_dataset(tmp_path / "d", patients=3)
    stages = make_stages(s3_workspace)
    assert len(stages.ingest(tmp_path / "d", test_fraction=0).used) == 6
    assert prune_workspace(stages.workspace, 30)["photographs"] == 0
    requests = bucket.pop_requests()
    assert {r.operation for r in requests if not r.key.startswith("team/")} <= {"BULK_DELETE"}
    with pytest.raises(InputError, match="Cannot use the workspace"):
        workspaces.resolve_workspace(f"{bucket.url}/other")


def test_ray_storage_never_creates_the_bucket(bucket, s3_workspace, tmp_path):
    directory = s3_workspace / "searches" / "tune"
    with pytest.raises(PermissionError):
        PyFileSystem(FSSpecHandler(directory.fs)).create_dir(directory.path)
    assert bucket.pop_requests()[-1] == ("PUT", "")  # CreateBucket, without drpipe's handler

    filesystem = pickle.loads(pickle.dumps(get_storage_options(directory)["storage_filesystem"]))
    (tmp_path / "trial").mkdir()
    (tmp_path / "trial" / "result.json").write_text("{}")
    filesystem.create_dir(directory.path)
    copy_files(str(tmp_path), directory.path, destination_filesystem=filesystem, use_threads=False)
    assert (directory / "trial" / "result.json").read_text() == "{}"
    assert all(request.key.startswith("team/") for request in bucket.pop_requests())


def test_invalid_workspace_urls(bucket):
    with pytest.raises(InputError, match="no bucket"):
        workspaces.resolve_workspace("s3://absent/workspace")
    with pytest.raises(InputError, match="must not contain credentials"):
        workspaces.resolve_workspace("s3://key:secret@bucket/workspace")


class NfsClient:
    """Simulates the negative lookup cache of Linux's NFS client: a name that was missing stays
    missing until its parent directory is opened, which revalidates that directory."""

    def __init__(self, monkeypatch):
        self.missing_paths, self.stat = set(), os.stat
        for name in "stat", "scandir", "listdir":
            monkeypatch.setattr(os, name, self.wrap_call(getattr(os, name), name != "stat"))

    def wrap_call(self, function, opens_directory):
        def call_function(path, *args, **kwargs):
            for ancestor in reversed([Path(path), *Path(path).parents]):
                try:
                    self.stat(ancestor)
                except FileNotFoundError:
                    self.missing_paths.add(ancestor)
                if ancestor in self.missing_paths:
                    raise FileNotFoundError(2, "No such file or directory", str(path))
            if opens_directory:
                self.missing_paths -= {p for p in self.missing_paths if p.parent == Path(path)}
            return function(path, *args, **kwargs)

        return call_function


def test_directory_that_another_nfs_client_creates(tmp_path, monkeypatch):
    worker_store = Store.from_digest(UPath(tmp_path / "worker"), "crops", "digest")
    worker_store.write(["key"], np.zeros(1))
    (tmp_path / "workspace").mkdir()
    store = Store.from_digest(UPath(tmp_path / "workspace"), "crops", "digest")
    with monkeypatch.context() as patch:
        NfsClient(patch)
        assert store.find_missing(["key"]) == ["key"]
        (tmp_path / "worker/cache").rename(tmp_path / "workspace/cache")
        assert not store.directory.exists()
        assert store.find_missing(["key"]) == []
