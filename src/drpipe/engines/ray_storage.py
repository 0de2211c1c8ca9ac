"""The workspace's object store, as the PyArrow file system that Ray Tune and Ray Train write to."""

from pyarrow.fs import FSSpecHandler


class ObjectStoreHandler(FSSpecHandler):
    def create_dir(self, path: str, recursive: bool) -> None:
        """An object store has no directories. s3fs would query the bucket and then try to create
        it, and credentials that are limited to a prefix may do neither."""
